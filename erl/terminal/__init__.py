"""What a command shows in a terminal."""
