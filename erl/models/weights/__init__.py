"""A model's tensors, to and from files."""
