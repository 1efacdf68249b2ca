"""Episodes become rows, and scored rows become weighted samples. `terms.py` has the stages."""
