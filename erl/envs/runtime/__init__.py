"""Runs environments inline, on threads or in worker processes, and checks what they return."""
