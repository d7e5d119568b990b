"""Frozen types, attribute names, errors, and the JSON Schemas and SQL of the format."""
