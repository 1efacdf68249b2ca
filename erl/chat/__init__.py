"""Messages to ids and back, through a model's chat template."""
