"""Providers' wire formats, read into one neutral message model, with usage and prices."""
