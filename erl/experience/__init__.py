"""The ERL loop: attempt, reflection, retry, memory."""
