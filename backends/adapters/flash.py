"""What the rows of FlashAttention 2, 3 and 4 share."""

import inspect
from typing import Any

from attn_conformance.backends.adapters.translations import HALF
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case


def head_dim_limit(case: Case) -> str | None:
    return "takes no head dim over 256" if case.d > 256 else None


def flash_row(library: Library, function: Any, name: str, entry_point: str, layout: str, **options: Any) -> None:
    packed = "cu_seqlens_q" in inspect.signature(function).parameters
    about = About(library, entry_point, lse_layout="[H, T]" if packed else "[B, H, Sq]")
    kernel(function, name=f"flash-attn-{name}", device="cuda", dtypes=HALF, layout=layout, about=about, **options)
