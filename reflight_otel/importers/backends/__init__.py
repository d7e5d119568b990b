"""Tracing backends that a run can be pulled from, one file each."""
