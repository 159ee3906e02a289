"""Slips planted at random in a real library's Triton kernels."""
