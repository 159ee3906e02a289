"""FlashAttention 2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.flash import flash_row, head_dim_limit
from attn_conformance.backends.adapters.translations import (
    first_of,
    flash_window,
    rotary_in_sixteens,
    with_pages,
    without_pages,
)
from attn_conformance.backends.base import Library
from attn_conformance.cases.case import Window

FLASH_2 = Library(
    "flash-attn 2", "flash_attn.flash_attn_interface", install="pip install flash-attn", prebuilt=("flash_attn_2_cuda",)
)


def can_ask_for_lse(dropout_p: float | None, heads: int, queries: int, keys: int) -> bool:
    """The LSE comes only with an option for testing, which under dropout also fills a matrix of every score.

    That matrix is padded to multiples of 128, and faults past 2^31 elements. No model asks for it.
    """
    return not dropout_p or heads * (queries + -queries % 128) * (keys + -keys % 128) < 2**31


def dense_2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    dropout_p: float | None,
    deterministic: bool = False,
) -> Any:
    from flash_attn import flash_attn_func

    with_lse = can_ask_for_lse(dropout_p, len(q) * q.shape[2], q.shape[1], k.shape[1])
    returned = flash_attn_func(
        q,
        k,
        v,
        dropout_p=dropout_p or 0.0,
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        softcap=softcap or 0.0,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=with_lse,
    )
    return returned[:2] if with_lse else returned


def varlen_2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    dropout_p: float | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
    kv_lens: Tensor | None,
) -> Any:
    from flash_attn import flash_attn_varlen_func

    if kv_lens is not None:  # with a block table it still reads the lengths as offsets
        cu_seqlens_k = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)).int()
    with_lse = can_ask_for_lse(dropout_p, (len(cu_seqlens_q) - 1) * q.shape[1], max_seqlen_q, max_seqlen_k)
    returned = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=dropout_p or 0.0,
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        softcap=softcap or 0.0,
        alibi_slopes=alibi_slopes,
        block_table=block_table,
        return_attn_probs=with_lse,
    )
    return returned[:2] if with_lse else returned


def kvcache_2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    splits: int | None,
    kv_lens: Tensor,
    max_seqlen_q: int,
    block_table: Tensor | None,
    cache_leftpad: Tensor | None,
    k_new: Tensor | None,
    v_new: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool | None,
) -> Any:
    from flash_attn import flash_attn_with_kvcache

    def batched(x: Tensor | None) -> Tensor | None:
        return None if x is None else x.unflatten(0, (len(kv_lens), max_seqlen_q))

    out, lse = flash_attn_with_kvcache(
        batched(q),
        k,
        v,
        batched(k_new),
        batched(v_new),
        cache_seqlens=kv_lens,
        block_table=block_table,
        cache_leftpad=cache_leftpad,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=bool(rotary_interleaved),
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        softcap=softcap or 0.0,
        alibi_slopes=alibi_slopes,
        num_splits=splits or 0,
        return_softmax_lse=True,
    )
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


_limits = first_of(head_dim_limit, rotary_in_sixteens)
_row = partial(flash_row, FLASH_2, declines=_limits, lacks=["dv"], conflicts=(("dropout", "softcap"),), graph=True)
_paged = partial(_row, layout="paged", page_sizes=range(256, 4097, 256))

_row(dense_2, "2", "flash_attn_func", "bshd", backward=True)
_row(
    partial(dense_2, deterministic=True),
    "2-deterministic",
    "flash_attn_func(deterministic=True)",
    "bshd",
    backward=True,
    deterministic=True,
)
_row(without_pages(varlen_2), "2-varlen", "flash_attn_varlen_func", "varlen", backward=True)
_paged(with_pages(varlen_2), "2-varlen-paged", "flash_attn_varlen_func(block_table=)", lacks=["dv", "dropout"])
_row(partial(kvcache_2, block_table=None), "2-kvcache", "flash_attn_with_kvcache", "cache")
_paged(partial(kvcache_2, cache_leftpad=None), "2-paged", "flash_attn_with_kvcache(block_table=)")
