"""What a run's records say: its figures, its findings, and how runs compare."""
