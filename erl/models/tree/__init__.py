"""A model on a prefix tree, in which each distinct token is computed once."""
