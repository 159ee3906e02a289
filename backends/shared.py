"""Translations that several libraries have in common. Repro scripts copy them, so they stand alone."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from attn_conformance.cases.case import Case, Window

HALF = ("bf16", "fp16")
TORCH_FLASH = "PyTorch's copy of flash-attn 2"


def flash_window(window: Window | None) -> tuple[int, ...]:
    """(L, R) with -1 for an unbounded side."""
    return tuple(-1 if side is None else side for side in window or (None, None))


def aligned_bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A full [B, H, Sq, Sk] bias for BSHD inputs, with rows on 16-byte boundaries, as the CUTLASS kernel asks."""
    full = bias.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return torch.nn.functional.pad(full, (0, -k.shape[1] % 8))[..., : k.shape[1]]


def saying(*patterns: str) -> Callable[[Exception], bool]:
    """For `refuses`: the libraries' argument checks have no class of their own, only their words."""
    return lambda error: any(re.search(pattern, str(error)) for pattern in patterns)


def every_score(case: Case) -> int:
    """For `scratch_bytes` of an unfused kernel: fp32 copies of the scores, and of K and V for each query head."""
    return 24 * case.scores + 16 * sum(case.kv) * case.heads * case.d


def uneven(lengths: tuple[int, ...], what: str) -> str | None:
    return f"takes the same number of {what} for every sequence" if len(set(lengths)) > 1 else None


def more_queries_than_keys(case: Case) -> bool:
    return any(q > kv for q, kv in zip(case.q, case.kv, strict=True))
