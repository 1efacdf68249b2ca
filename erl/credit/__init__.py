"""Episodes and scores become weighted samples. Pure functions."""
