"""Runs, span emission, the value codec and the policy protocol."""
