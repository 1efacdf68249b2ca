"""An agent and a sampler make an attempt. The only user of the chat template."""
