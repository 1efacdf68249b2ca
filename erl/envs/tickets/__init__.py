"""Route a customer's message to its queue, and hear where it belonged."""
