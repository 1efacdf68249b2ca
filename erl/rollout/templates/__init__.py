"""What a chat template does with messages, and how a reply in its format is read."""
