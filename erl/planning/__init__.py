"""What is read, checked and estimated before a model loads. Imports no torch."""
