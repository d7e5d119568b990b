"""Pure functions over runs."""
