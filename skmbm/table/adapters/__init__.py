"""One adapter for each table library."""
