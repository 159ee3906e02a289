"""PyTorch's FlexAttention, compiled."""

import importlib
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window


def _flex_returns_aux() -> None:
    if not hasattr(importlib.import_module(FLEX.module), "AuxRequest"):
        raise RuntimeError("this adapter needs torch 2.9")


FLEX = Library(
    "torch", "torch.nn.attention.flex_attention", install="needs torch 2.9", check=_flex_returns_aux, gate_variants=48
)


@cache
def compiled_flex() -> Any:
    import torch._dynamo.config as dynamo
    import torch._inductor.config as inductor
    import torch.fx.experimental._config as shapes
    from torch.nn.attention.flex_attention import flex_attention

    # Past its recompile limit, torch.compile would fall back to the dense reference without a word.
    dynamo.recompile_limit = 2**20
    dynamo.accumulated_recompile_limit = 2**20
    dynamo.fail_on_recompile_limit_hit = True
    dynamo.specialize_float = True
    shapes.use_duck_shape = False
    inductor.compile_threads = 1  # variants already compile side by side, and each worker would start a pool
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    mask_mod: Any,
    score_mod: Any,
) -> Any:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

    # The band is held in tensors, so that one compilation serves every window and both alignments.
    left, right = (2**30 if side is None else side for side in window or (None, None))
    if causal:
        right = 0

    def scalar(value: int) -> Tensor:
        return torch.full((), value, dtype=torch.int32, device=q.device)

    shift = scalar(k.shape[2] - q.shape[2] if align == "br" else 0)
    low = scalar(-left)
    high = scalar(right)
    size = scalar(chunk or 1)
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2]).contiguous()
    if bias is not None:
        bias = bias.expand(*q.shape[:3], k.shape[2]).contiguous()

    chunked = chunk is not None

    def keep(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        inside = (j - i - shift >= low) & (j - i - shift <= high)
        if chunked:  # a position before the first key is in no chunk
            inside = inside & (i + shift >= 0) & (j // size == (i + shift) // size)
        if mask_mod is not None:
            inside = inside & mask_mod(b, h, i, j)
        return inside if mask is None else inside & mask[b, h, i, j]

    def modify(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[b, h, i, j]
        if alibi_slopes is not None:
            score = score - alibi_slopes[h] * (j - i - shift).abs()
        return score if score_mod is None else score_mod(score, b, h, i, j)

    heads = None if mask is None and mask_mod is None else q.shape[1]
    sizes = q.shape[0], heads, q.shape[2], k.shape[2]
    blocks = None if 0 in sizes else create_block_mask(keep, *sizes, q.device)
    # On wide fp32 heads the decoding kernel, which short queries would get, takes minutes to compile.
    pin = {"FORCE_USE_FLEX_ATTENTION": True} if q.dtype == torch.float32 and q.shape[3] >= 128 else None
    gqa = q.shape[1] != k.shape[1]
    lse = AuxRequest(lse=True)
    out, aux = compiled_flex()(q, k, v, modify, blocks, scale, gqa, kernel_options=pin, return_aux=lse)
    return out, aux.lse


def _flex_variant(case: Case) -> Hashable:
    # torch.compile specialises on sizes of 1, which a length has up to one block of 128.
    sizes = [min(n, 2) + (n > 128) for n in (case.q[0], case.kv[0])]
    sizes.append(any(1 < part <= 128 < case.kv[0] for part in case.parts or ()))  # each part is a call too
    # Under 128 queries it takes its decoding kernel, whose tile holds the queries of a whole group.
    sizes += [case.q[0] < 128, case.q[0] < 128 < case.q[0] * case.heads // case.kv_heads]
    options = (case.scale, case.softcap, case.alibi, bool(case.mask), bool(case.bias), bool(case.chunk), case.views)
    of_bias = (case.learned, case.bias_dtype)
    return case.dtype, case.d, case.dv, case.heads, case.kv_heads, case.batch > 1, *of_bias, *sizes, *options


kernel(
    flex,
    name="torch-flex",
    device="cuda",
    backward=True,
    mask_ranks=False,
    layout="bhsd",
    variant=_flex_variant,
    scratch_bytes=lambda case: (24 + 10 * case.batch) * case.q[0] * case.kv[0],  # `create_block_mask` tries each pair
    declines=lambda case: "compiles no head dim under 16" if min(case.d, case.dv) < 16 else None,
    about=About(FLEX, "torch.compile(flex_attention, dynamic=True)", "Triton", lse_layout="[B, H, Sq]"),
)
