"""xformers: each op pinned, with the bias class that expresses the case."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor

from attn_conformance.backends.adapters.translations import (
    HALF,
    TORCH_FLASH,
    aligned_bias,
    more_queries_than_keys,
    saying,
)
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.backends.layouts.caches import uneven
from attn_conformance.cases.case import Case, Window


def _has_kernels() -> None:
    import xformers.ops

    xformers.ops.memory_efficient_attention  # noqa: B018 - from 0.0.36 this raises, with advice, unless mslk works


XFORMERS = Library("xformers", "xformers", install="pip install xformers==0.0.35", check=_has_kernels)


def attend(q: Tensor, k: Tensor, v: Tensor, attn_bias: Any, scale: float, op: str) -> tuple[Tensor, Tensor]:
    """BSHD in; out and an LSE of [B, H, Sq or more] out. No one public function returns both LSE and gradients."""
    from xformers.ops import fmha

    if q.shape[2] != k.shape[2]:
        q = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
        k, v = (x[:, :, :, None].expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
    ops = getattr(fmha, op)
    detached = (x.detach() if isinstance(x, Tensor) else x for x in (q, k, v, attn_bias))
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*detached, scale=scale, op=ops.FwOp)
    if q.requires_grad:
        out = fmha.memory_efficient_attention(q, k, v, attn_bias, scale=scale, op=(ops.FwOp, ops.BwOp))
    return out.flatten(2, -2), lse.flatten(1, -2)


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    bias: Tensor | None,
    op: str,
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    attn_bias: Any = None if bias is None else aligned_bias(bias, q, k)
    if bias is not None and q.shape[2] != k.shape[2]:
        attn_bias = attn_bias.unflatten(1, (k.shape[2], -1))
    if window is not None and not causal:
        attn_bias = masks.LocalAttentionFromBottomRightMask(*window)
    elif window is not None and window[0] is not None:
        attn_bias = masks.LowerTriangularFromBottomRightLocalAttentionMask(window[0] + 1)
    elif causal and bias is not None:
        attn_bias = masks.LowerTriangularMaskWithTensorBias(attn_bias)
    elif causal:
        attn_bias = masks.LowerTriangularMask() if align == "tl" else masks.LowerTriangularFromBottomRightMask()
    out, lse = attend(q, k, v, attn_bias, scale, op)
    return out, lse[..., : q.shape[1]]


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    align: str,
    window: Window | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    op: str,
) -> Any:
    import torch
    from xformers.ops.fmha import attn_bias as masks

    lengths = cu_seqlens_q.diff().tolist()
    blocks = masks.BlockDiagonalMask.from_seqlens(lengths, cu_seqlens_k.diff().tolist(), device=q.device)
    if window is not None and window[0] is not None:
        local = blocks.make_local_attention if align == "tl" else blocks.make_local_attention_from_bottomright
        blocks = local(window[0] + 1)
    elif causal:
        blocks = blocks.make_causal() if align == "tl" else blocks.make_causal_from_bottomright()
    out, lse = attend(q[None], k[None], v[None], blocks, scale, op)
    if op == "cutlass":  # one padded row for each sequence
        return out[0], torch.cat([lse[n, :, :length] for n, length in enumerate(lengths)], 1)
    return out[0], lse[0]


def padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    op: str,
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    lengths = cu_seqlens_q.diff().tolist(), k.shape[1], kv_lens.tolist()
    if window is not None and not causal:
        blocks = masks.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*lengths, *window)
    elif window is not None and window[0] is not None:
        blocks = masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*lengths, window[0] + 1)
    elif causal:
        blocks = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*lengths)
    else:
        blocks = masks.BlockDiagonalPaddedKeysMask.from_seqlens(*lengths)
    out, lse = attend(q[None], k.flatten(0, 1)[None], v.flatten(0, 1)[None], blocks, scale, op)
    return out[0], lse[0]


def gappy(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    op: str,
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    kind = masks.BlockDiagonalCausalWithOffsetGappyKeysMask if causal else masks.BlockDiagonalGappyKeysMask
    used = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    blocks = kind.from_seqlens(cu_seqlens_q.diff().tolist(), cu_seqlens_k.tolist(), used.tolist(), device=q.device)
    out, lse = attend(q[None], k[None], v[None], blocks, scale, op)
    return out[0], lse[0]


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    op: str,
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    kind = masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask if causal else masks.PagedBlockDiagonalPaddedKeysMask
    blocks = kind.from_seqlens(cu_seqlens_q.diff().tolist(), kv_lens.tolist(), block_table, k.shape[1])
    out, lse = attend(q[None], k.flatten(0, 1)[None], v.flatten(0, 1)[None], blocks, scale, op)
    return out[0], lse[0]


def merge_attentions(outs: Tensor, lses: Tensor) -> Any:
    from xformers.ops import fmha

    out, lse = fmha.merge_attentions(outs[:, None], lses.mT[:, None].contiguous())
    return out[0], lse[0]


def _open_window(case: Case) -> str | None:
    return "takes a non-causal window only with both sides" if not case.causal and None in (case.window or ()) else None


def _varlen_limits(case: Case) -> str | None:
    if case.causal and case.align == "br" and more_queries_than_keys(case):
        return "its docs exclude bottom-right causal blocks with more queries than keys"
    return None


def _split_k_limits(case: Case) -> str | None:
    if not (case.causal or case.window):
        return None
    if max(case.q) > 16:
        return "takes at most 16 queries with a causal or local mask"
    return uneven(case.q, "queries") or _open_window(case)


def _triton_variant(case: Case) -> Hashable:
    """Coarser than Triton's own key, which also holds each stride's alignment, but enough to spread the compiling."""
    lengths = [(n == 1, n % 16 == 0, n > 64) for n in (max(case.q), max(case.kv))]
    options = case.features & {"causal", "window", "bias", "batch", "ragged"}
    return case.dtype, case.d, case.heads, case.kv_heads, case.page, *lengths, options


def _ungrouped(case: Case) -> bool:
    return "gqa" not in case.features


def _cutlass_differentiates(case: Case, dense: bool) -> bool:
    """`cutlass.BwOp` takes fewer bias classes than `FwOp` does."""
    local = case.window is not None and case.window[0] is not None
    if local and (dense or case.align == "br"):
        return False
    if case.causal and case.bias:
        return False
    return _ungrouped(case)


def _flash_underneath() -> str:
    from xformers.ops.fmha import flash

    return TORCH_FLASH if flash.FwOp.NAME.endswith("-pt") else f"flash-attn {flash.FwOp.VERSION}"


def _row(op: str, underneath: Any, function: Any, name: str, masks: str, lse_layout: str, **options: Any) -> None:
    entry_point = f"fmha.{op} with {masks}" if masks else f"fmha.{op}"
    kernel(
        partial(function, op=op),
        name=f"xformers-{name}",
        device="cuda",
        mask_ranks=False,
        refuses=_is_argument_check,
        about=About(XFORMERS, entry_point, underneath, lse_layout=lse_layout),
        **options,
    )


_is_argument_check = saying("does not support inputs", "No keys are attended")
_HEAD_DIMS = (16, 32, 64, 128, 256, 512)
_CAUSAL_WINDOW = ("window", "noncausal")
_VARLEN: dict[str, Any] = {"layout": "varlen", "conflicts": (_CAUSAL_WINDOW,), "declines": _varlen_limits}
_PADDED = "BlockDiagonalPaddedKeysMask"
_PAGED = "PagedBlockDiagonalPaddedKeysMask"
_cutlass = partial(_row, "cutlass", "PyTorch's memory-efficient kernel")
_flash = partial(
    _row, "flash", _flash_underneath, dtypes=HALF, backward=_ungrouped, lacks=["tl", "bias", "learned", "dv"]
)
_split_k = partial(_row, "triton_splitk", "", dtypes=HALF, head_dims=_HEAD_DIMS, variant=_triton_variant)
_split_k_cache = partial(_split_k, lacks=["dv", "views"], declines=_split_k_limits)

_cutlass(
    dense,
    "cutlass",
    "",
    "[B, H, Sq], padded to 32",
    backward=partial(_cutlass_differentiates, dense=True),
    conflicts=(_CAUSAL_WINDOW, ("window", "tl"), ("window", "bias")),
    declines=lambda c: "takes a bias with top-left causal masking only" if c.bias and "br" in c.features else None,
)
_cutlass(
    varlen,
    "cutlass-varlen",
    "BlockDiagonalMask",
    "[B, H, max Sq], padded to 32",
    backward=partial(_cutlass_differentiates, dense=False),
    **_VARLEN,
)
_flash(dense, "flash", "", "[B, H, Sq]", declines=_open_window)
_flash(varlen, "flash-varlen", "BlockDiagonalMask", "[1, H, T]", **_VARLEN)
_flash(
    padded,
    "flash-padded",
    _PADDED,
    "[1, H, T]",
    layout="cache",
    backward=False,
    lacks=["dv", "views"],
    conflicts=(_CAUSAL_WINDOW,),
)
_flash(gappy, "flash-gappy", "BlockDiagonalGappyKeysMask", "[1, H, T]", layout="varlen", backward=False)
_split_k(dense, "splitk", "", "[B, H, Sq]", lacks=["causal", "window", "dv"])
_split_k_cache(padded, "splitk-padded", _PADDED, "[1, H, T]", layout="cache")
_split_k_cache(paged, "splitk-paged", _PAGED, "[1, H, T]", layout="paged", page_sizes=(64, 128, 256))
kernel(
    merge_attentions,
    name="xformers-merge-attentions",
    device="cuda",
    layout="states",
    head_dims=_HEAD_DIMS,
    refuses=_is_argument_check,
    about=About(XFORMERS, "fmha.merge_attentions", lse_layout="[B, H, Sq]"),
)
