"""Scoring a model by first attempts, and measuring whether reflection helps it."""
