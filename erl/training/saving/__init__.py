"""What a run saves as it goes."""
