"""Calls kernels in supervised workers and turns a list of cases into a results file."""
