"""Judges a user's own tensors: those of a test, of a file or of a running model."""
