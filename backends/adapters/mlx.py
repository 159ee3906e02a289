"""MLX's `fast.scaled_dot_product_attention` on the CPU, where it is made of MLX's own operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attn_conformance.backends.adapters.engines import causal_and_left, one_window_size
from attn_conformance.backends.adapters.translations import every_score, saying
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window

MLX = Library("mlx", "mlx.core", ("mlx",), "pip install 'mlx[cpu]'", written_for=("0.32",))


def to_mlx(x: Tensor | None) -> Any:
    """NumPy has no bf16, so that goes as its bits."""
    import mlx.core as mx

    if x is None:
        return None
    if x.dtype == torch.bfloat16:
        return mx.array(x.view(torch.int16).numpy()).view(mx.bfloat16)
    return mx.array(x.numpy())


def from_mlx(x: Any) -> Tensor:
    import mlx.core as mx

    if x.dtype == mx.bfloat16:
        return torch.from_numpy(np.array(x.view(mx.int16))).view(torch.bfloat16)
    return torch.from_numpy(np.array(x))


def mlx_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    import mlx.core as mx

    causal, left = causal_and_left(causal, window)
    if sinks is not None and sinks.dtype == torch.float32:  # it takes none that are wider than Q
        sinks = sinks.to(q.dtype)
    with mx.stream(mx.cpu):
        out = mx.fast.scaled_dot_product_attention(
            *map(to_mlx, (q, k, v)),
            scale=scale,
            window_size=left if left < 0 else left + 1,
            mask="causal" if causal else to_mlx(bias if mask is None else mask),
            sinks=to_mlx(sinks),
        )
        return from_mlx(out)


def _one_mask(case: Case) -> str | None:
    if (case.mask or case.bias) and causal_and_left(case.causal, case.window)[0]:
        return "takes causal masking in place of a mask or a bias"
    return one_window_size(case)


kernel(
    mlx_attend,
    name="mlx-sdpa",
    device="cpu",
    layout="bhsd",
    precision="scores16",  # Q is scaled, and the scores are held, in the dtype of the inputs
    kv_format=(None, "bf16", "fp16"),
    lacks=["views"],
    conflicts=(("mask", "bias"), ("mask", "causal"), ("bias", "causal")),
    declines=_one_mask,
    refuses=saying(r"^\[scaled_dot_product_attention\]"),
    scratch_bytes=every_score,
    about=About(MLX, "mx.fast.scaled_dot_product_attention"),
)
