"""What a job will need of memory and disk. Imports no torch."""
