"""Environments: text in, text out, no tokens and no torch."""
