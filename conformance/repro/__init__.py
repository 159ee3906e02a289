"""Standalone scripts that show one fault with nothing but the library and torch."""

from attn_conformance.repro.writer import script

__all__ = ["script"]
