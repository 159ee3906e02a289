"""Tells attn-conformance how to call the kernel beside this file."""

from blockwise import attention
from torch import Tensor

from attn_conformance import kernel


@kernel(name="blockwise", device="cpu", layout="bhsd")
def attend(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor]:
    return attention(q, k, v, scale, causal, window)
