"""One-turn tasks from a table, and their rewards."""
