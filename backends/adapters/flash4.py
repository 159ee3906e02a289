"""FlashAttention 4."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor

from attn_conformance.backends.adapters.cute_mods import cute_arguments
from attn_conformance.backends.adapters.flash import flash_row, head_dim_limit
from attn_conformance.backends.adapters.translations import with_pages, without_pages
from attn_conformance.backends.base import Library
from attn_conformance.cases.case import Case, Window

FLASH_4 = Library(
    "flash-attn 4",
    "flash_attn.cute",
    ("flash-attn-4",),
    "pip install flash-attn-4",
    # Its disk cache is what lets variants be compiled side by side.
    environment=(("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1"),),
    gate_variants=48,
)


def dense_4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    mask_mod: Any,
    score_mod: Any,
) -> Any:
    from flash_attn.cute import flash_attn_func

    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=scale,
        causal=causal,
        window_size=window or (None, None),
        softcap=softcap or 0.0,
        learnable_sink=sinks,
        return_lse=True,
        **cute_arguments(mask_mod, score_mod),
    )


def varlen_4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
    kv_lens: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
) -> Any:
    from flash_attn.cute import flash_attn_varlen_func

    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        page_table=block_table,
        seqused_q=seqused_q,
        seqused_k=seqused_k if kv_lens is None else kv_lens,
        softmax_scale=scale,
        causal=causal,
        window_size=window or (None, None),
        softcap=softcap or 0.0,
        learnable_sink=sinks,
        return_lse=True,
    )


def _variant(case: Case) -> Hashable:
    left, right = case.window or (None, None)
    bounded = (left is not None, case.causal or right is not None)
    band = "causal" if left is None and (case.causal or right == 0) else bounded
    gapped = bool(case.gaps), bool(case.qgaps)
    broadcast = tuple(view == "broadcast" for view in case.views)
    return (
        case.dtype,
        case.d,
        case.dv,
        case.heads // case.kv_heads,
        band,
        case.softcap,
        case.sinks,
        case.page,
        gapped,
        broadcast,
    )


_row = partial(flash_row, FLASH_4, declines=head_dim_limit, backward=True, variant=_variant)
_row(dense_4, "4", "flash_attn_func", "bshd", conflicts=(("softcap", "score_mod"),))
_row(without_pages(varlen_4), "4-varlen", "flash_attn_varlen_func", "varlen")
_row(
    with_pages(partial(varlen_4, seqused_q=None, seqused_k=None)),
    "4-paged",
    "flash_attn_varlen_func(page_table=)",
    "paged",
    backward=False,
)
