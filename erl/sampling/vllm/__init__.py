"""Sampling through vLLM, in this process or on a server."""
