"""Questions on a SQLite database, each answered by a query."""
