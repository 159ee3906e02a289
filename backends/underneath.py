"""The release of the library that does a backend's work, where that is released apart from the one that is called."""

from importlib import import_module

import torch


def release_of(underneath: str, library: str) -> str:
    """Such as "cuDNN 9.19.0", from a backend's `About.underneath`. Empty if its own version says it all."""
    if underneath == "cuDNN":
        # A process loads one cuDNN, and torch is imported first, so this is the frontend's and JAX's too.
        number = torch.backends.cudnn.version() or 0
        major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
        return f"cuDNN {major}.{rest // 100}.{rest % 100}"
    if underneath == "Triton":
        return f"Triton {import_module('triton').__version__}"
    if underneath.startswith("PyTorch's") and library != "torch":
        return f"torch {torch.__version__}"
    return ""
