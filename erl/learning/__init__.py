"""Samples become updates. Knows nothing of ERL or of environments."""
