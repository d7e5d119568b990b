"""Collects case files in an ordinary pytest run."""
