"""Collects case files in an ordinary pytest run."""

from reflight_otel.pytest_plugin.hooks import (
    assert_golden_trace,
    pytest_addoption,
    pytest_collect_file,
    pytest_collection,
    pytest_configure,
    pytest_runtest_call,
    pytest_terminal_summary,
)

__all__ = [
    "assert_golden_trace",
    "pytest_addoption",
    "pytest_collect_file",
    "pytest_collection",
    "pytest_configure",
    "pytest_runtest_call",
    "pytest_terminal_summary",
]
