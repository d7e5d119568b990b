"""Runs a case's agent in a sandbox, and brings back what it did."""
