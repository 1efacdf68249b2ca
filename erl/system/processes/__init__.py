"""The processes of a run: starting them, agreeing among them, and ending them."""
