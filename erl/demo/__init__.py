"""A tiny model, taught to reflect, that needs no download."""
