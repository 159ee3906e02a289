"""Tells attn-conformance how to call the Triton kernel beside this file."""

import os

from tiled_attention import attention
from torch import Tensor

from attn_conformance import Unsupported, kernel

# Triton's interpreter runs on the CPU, and has no bf16 arithmetic.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@kernel(
    name="tiled-triton",
    device="cpu" if INTERPRETED else "cuda",
    dtypes=("fp16",) if INTERPRETED else ("bf16", "fp16"),
    head_dims=(64, 128),
)
def attend(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor]:
    if v.shape[-1] != q.shape[-1]:
        raise Unsupported("V must have Q's head dim")
    return attention(q, k, v, scale, causal, window)
