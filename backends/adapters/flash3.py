"""FlashAttention 3."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import hardware
from attn_conformance.backends.adapters.flash import flash_row, head_dim_limit
from attn_conformance.backends.adapters.translations import (
    Scale,
    all_or_no_fp8,
    descales,
    flash_window,
    rotary_in_sixteens,
)
from attn_conformance.backends.base import Library
from attn_conformance.cases.case import Case, Window


def _is_built_for_this_gpu() -> None:
    found = hardware.gpu(torch.device("cuda"))
    if found and found.arch.startswith("sm8") and not _left_out_of_build().isdisjoint(("SM8x", "SM80")):
        raise hardware.Absent(f"this build has no kernels for {found.arch}")


FLASH_3 = Library(
    "flash-attn 3",
    "flash_attn_interface",
    ("flash_attn_3", "fa3-fwd"),
    "build hopper/ in flash-attention",
    check=_is_built_for_this_gpu,
    prebuilt=("flash_attn_3",),
)


def dense_3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    splits: int | None,
    q_scale: Scale,
    k_scale: Scale,
    v_scale: Scale,
) -> Any:
    from flash_attn_interface import flash_attn_func

    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        attention_chunk=chunk or 0,
        softcap=softcap or 0.0,
        num_splits=splits or 1,
        return_attn_probs=True,
        **descales(q, len(q), k.shape[2], q=q_scale, k=k_scale, v=v_scale),
    )


def varlen_3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    splits: int | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    q_scale: Scale,
    k_scale: Scale,
    v_scale: Scale,
) -> Any:
    from flash_attn_interface import flash_attn_varlen_func

    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        attention_chunk=chunk or 0,
        softcap=softcap or 0.0,
        num_splits=splits or 1,
        return_attn_probs=True,
        **descales(q, len(cu_seqlens_q) - 1, k.shape[1], q=q_scale, k=k_scale, v=v_scale),
    )


def kvcache_3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    splits: int | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    kv_lens: Tensor,
    block_table: Tensor | None,
    cache_leftpad: Tensor | None,
    k_new: Tensor | None,
    v_new: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool | None,
    q_scale: Scale,
    k_scale: Scale,
    v_scale: Scale,
) -> Any:
    from flash_attn_interface import flash_attn_with_kvcache

    return flash_attn_with_kvcache(
        q,
        k,
        v,
        k_new,
        v_new,
        cache_seqlens=kv_lens,
        page_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        cu_seqlens_k_new=None if k_new is None else cu_seqlens_q,
        cache_leftpad=cache_leftpad,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=bool(rotary_interleaved),
        softmax_scale=scale,
        causal=causal,
        window_size=flash_window(window),
        attention_chunk=chunk or 0,
        softcap=softcap or 0.0,
        num_splits=splits or 0,
        return_softmax_lse=True,
        **descales(q, len(kv_lens), k.shape[2], q=q_scale, k=k_scale, v=v_scale),
    )[:2]


def _left_out_of_build() -> set[str]:
    """flash-attn 3 can be built without some features, and records which."""
    for module in ("flash_attn_config", "fa3_fwd_config"):
        try:
            flags = importlib.import_module(module).CONFIG["build_flags"]
        except ImportError:
            continue
        return {flag.partition("_DISABLE_")[2] for flag, on in flags.items() if on and "_DISABLE_" in flag}
    return set()


def _limits(case: Case, paged: bool = False) -> str | None:
    left_out = _left_out_of_build()
    needs: dict[str, object] = {
        "FP16": case.dtype == "fp16",
        "LOCAL": case.window or case.chunk,
        "SOFTCAP": case.softcap,
        "SPLIT": case.splits,
        "PAGEDKV": paged,
        "FP8": case.fp8,
        "APPENDKV": case.append,
        "HDIMDIFF64": case.d <= 64 < case.dv,
        "HDIMDIFF192": case.dv <= 128 < case.d,
    }
    # A head dim is served by the narrowest kernel that holds it.
    holding = [f"HDIM{width}" for width in (64, 96, 128, 192, 256) if case.d <= width]
    needs |= dict.fromkeys(holding, left_out.issuperset(holding))
    omitted = [feature for feature, needed in needs.items() if needed and feature in left_out]
    if omitted:
        return f"this build was made with DISABLE_{omitted[0]}"
    if case.fp8 and (case.d % 16 or case.dv % 16):
        return "takes fp8 at head dims in steps of 16"
    return all_or_no_fp8(case) or rotary_in_sixteens(case) or head_dim_limit(case)


def _differentiates(case: Case) -> bool:
    return not (case.chunk or "BACKWARD" in _left_out_of_build())


_row = partial(flash_row, FLASH_3, declines=_limits, head_scales=True, backward=_differentiates)
_row(dense_3, "3", "flash_attn_func", "bshd")
_row(varlen_3, "3-varlen", "flash_attn_varlen_func", "varlen")
_row(partial(kvcache_3, block_table=None), "3-kvcache", "flash_attn_with_kvcache", "cache", backward=False)
_row(
    partial(kvcache_3, cache_leftpad=None),
    "3-paged",
    "flash_attn_with_kvcache(page_table=)",
    "paged",
    backward=False,
    declines=partial(_limits, paged=True),
)
