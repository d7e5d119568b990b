"""Stored runs as the pages show them."""
