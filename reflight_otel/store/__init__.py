"""The DuckDB store: writes, migrations and queries. Nothing else imports duckdb."""
