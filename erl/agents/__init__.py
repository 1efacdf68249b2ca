"""What plays an attempt: the agent that drives an `Env`, or a program of the user's."""
