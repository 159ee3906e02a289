"""Decides whether a kernel's answer keeps the contract, and names the fault when it does not."""
