"""Translations that several libraries have in common. Repro scripts copy them, so they stand alone."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases.case import Case, Window
from attn_conformance.cases.patterns import FOR_EACH_HEAD

Scale = float | Tensor | None  # of an fp8 tensor: one number, or one for each KV head

HALF = ("bf16", "fp16")
TORCH_FLASH = "PyTorch's copy of flash-attn 2"


def flash_window(window: Window | None) -> tuple[int, ...]:
    """(L, R) with -1 for an unbounded side."""
    return tuple(-1 if side is None else side for side in window or (None, None))


def aligned_bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A full [B, H, Sq, Sk] bias for BSHD inputs, with rows on 16-byte boundaries, as the CUTLASS kernel asks."""
    full = bias.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return torch.nn.functional.pad(full, (0, -k.shape[1] % 8))[..., : k.shape[1]]


def flat_mask(mask: Tensor, q_lens: Tensor, kv_lens: Tensor) -> Tensor:
    """Each request's [Sq, Sk] mask, flattened and laid end to end."""
    full = mask.expand(len(q_lens), 1, int(q_lens.max()), -1)
    each = []
    for planes, queries, keys in zip(full, q_lens, kv_lens, strict=True):
        each.append(planes[0, :queries, :keys].flatten())
    return torch.cat(each)


def descales(like: Tensor, /, batch: int, kv_heads: int, **scales: Scale) -> dict[str, Tensor]:
    """flash-attn 3's `q_descale` and its like, as [B, Hkv]."""
    ones = like.new_ones(batch, kv_heads, dtype=torch.float32)
    return {f"{name}_descale": ones * scale for name, scale in scales.items() if scale is not None}


def with_pages(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """For an adapter that takes the keywords of both the `paged` and the `varlen` layout."""
    return partial(adapter, cu_seqlens_k=None)


def without_pages(adapter: Callable[..., Any]) -> Callable[..., Any]:
    return partial(adapter, block_table=None, kv_lens=None)


def saying(*patterns: str) -> Callable[[Exception], bool]:
    """For `refuses`: the libraries' argument checks have no class of their own, only their words."""
    return lambda error: any(re.search(pattern, str(error)) for pattern in patterns)


def every_score(case: Case) -> int:
    """For `scratch_bytes` of an unfused kernel: fp32 copies of the scores, and of K and V for each query head."""
    return 24 * case.scores + 16 * sum(case.kv) * case.heads * case.d


def more_queries_than_keys(case: Case) -> bool:
    return any(q > kv for q, kv in zip(case.q, case.kv, strict=True))


def first_of(*limits: Callable[[Case], str | None]) -> Callable[[Case], str | None]:
    """For `declines`."""

    def declines(case: Case) -> str | None:
        for limit in limits:
            if reason := limit(case):
                return reason
        return None

    return declines


def mla_shape(case: Case) -> str | None:
    """`heads` cannot say "any number of query heads"."""
    return None if (case.kv_heads, case.d, case.dv) == (1, 576, 512) else "takes one KV head of 512 + 64"


def one_mask_for_all_heads(case: Case) -> str | None:
    return "takes one mask for all heads" if case.mask in FOR_EACH_HEAD and case.heads > 1 else None


def custom_mask_limits(case: Case) -> str | None:
    """For kernels that take a `flat_mask`."""
    if case.mask and case.window and case.window[1] == 0:
        return "a custom mask replaces causal masking"
    return one_mask_for_all_heads(case)


def whole_rows(case: Case) -> str | None:
    return "takes no last stride other than 1" if "inner" in case.views[:3] else None


def all_or_no_fp8(case: Case) -> str | None:
    return "takes fp8 K and V only with an fp8 Q" if case.fp8 and "fp8-q" not in case.features else None


def rotary_in_sixteens(case: Case) -> str | None:
    return "turns a multiple of 16 columns" if (case.rotary or 0) % 16 else None
