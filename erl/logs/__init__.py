"""Logs of an agent that has shipped: reading them, in the formats that people have."""
