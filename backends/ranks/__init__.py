"""A context-parallel kernel: its tokens are shared out among processes, and their results are joined."""
