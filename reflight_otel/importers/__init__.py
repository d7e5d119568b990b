"""Other formats and backends, read into spans."""
