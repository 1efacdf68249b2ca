"""What any program needs of its machine: hardware, processes, files, text, seeds and a user's code."""
