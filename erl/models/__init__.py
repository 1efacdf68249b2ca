"""What samplers and the learner share: finding, loading, running and writing Hugging Face models."""
