"""Reading task files, and downloading data sets."""
