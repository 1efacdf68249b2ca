"""The two grid games of the ERL paper."""
