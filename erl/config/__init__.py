"""The typed schema, and loading and checking it."""
