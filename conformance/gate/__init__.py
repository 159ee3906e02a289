"""Compares a run with what its owner has accepted."""
