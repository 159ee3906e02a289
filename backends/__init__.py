"""Whom to ask: the adapter interface, `@kernel`, and one module of adapters for each library."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attn_conformance.backends.base import Backend, Unsupported
    from attn_conformance.backends.extension import Extension
    from attn_conformance.backends.formats import KVFormat
    from attn_conformance.backends.function import kernel

__all__ = ["Backend", "Extension", "KVFormat", "Unsupported", "kernel"]


def __getattr__(name: str) -> object:
    # Lazy, so that the known deviations can be read without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"kernel": "function", "Extension": "extension", "KVFormat": "formats"}.get(name, "base")
    return getattr(import_module(f"{__name__}.{home}"), name)
