"""A user's own agent as a program: a function or a command."""
