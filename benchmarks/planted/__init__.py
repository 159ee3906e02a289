"""Kernels that measure the suite itself: one tiled kernel in several correct styles, and faults planted in it."""
