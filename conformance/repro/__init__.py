"""Standalone scripts that show one fault with nothing but the library, torch and NumPy."""

from attn_conformance.repro.writer import Fault, script

__all__ = ["Fault", "script"]
