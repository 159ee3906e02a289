"""Layouts: how a problem's packed [T, H, D] tensors are placed in memory for a kernel, and how results are read back.

Each method gives assignments, so that a call and its repro script do the same.
"""

from attn_conformance.backends.layouts.caches import Cache, Paged
from attn_conformance.backends.layouts.dense import Bhsd, Bshd
from attn_conformance.backends.layouts.packed import Layout
from attn_conformance.backends.layouts.states import States
from attn_conformance.backends.layouts.varlen import Varlen

__all__ = ["LAYOUTS", "Layout"]

LAYOUTS: dict[str, Layout] = {each.name: each for each in (Bshd(), Bhsd(), Varlen(), Paged(), Cache(), States())}
