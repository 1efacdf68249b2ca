"""One training step: collect, score, assign credit, update."""
