"""Text games: ALFWorld, TextWorld and Paint."""
