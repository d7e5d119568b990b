"""Every assertion of a case file. Add one to `table.py`, the JSON Schema and docs/cases.md."""
