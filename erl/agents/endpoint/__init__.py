"""An OpenAI-compatible endpoint that records: how an agent that was written for no trainer reaches the policy."""
