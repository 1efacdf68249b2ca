"""A step's episodes: which tasks are drawn, and how their groups are run and gathered."""
