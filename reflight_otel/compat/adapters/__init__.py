"""Puts a session under a framework."""

from reflight_otel.compat.adapters import langchain

__all__ = ["langchain"]
