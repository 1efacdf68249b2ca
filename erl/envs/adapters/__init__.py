"""Environments that others wrote: a user's class, and other libraries' tasks."""
