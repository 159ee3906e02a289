"""FlashAttention 2, 3 and 4."""

import importlib
import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends import hardware
from attn_conformance.backends.adapters.cute_mods import cute_arguments
from attn_conformance.backends.adapters.translations import (
    HALF,
    Scale,
    all_or_no_fp8,
    descales,
    first_of,
    flash_window,
    rotary_in_sixteens,
    with_pages,
    without_pages,
)
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window


def _is_built_for_this_gpu() -> None:
    found = hardware.gpu(torch.device("cuda"))
    if found and found.arch.startswith("sm8") and not _left_out_of_3().isdisjoint(("SM8x", "SM80")):
        raise hardware.Absent(f"this build has no kernels for {found.arch}")


FLASH_2 = Library(
    "flash-attn 2", "flash_attn.flash_attn_interface", install="pip install flash-attn", prebuilt=("flash_attn_2_cuda",)
)
FLASH_3 = Library(
    "flash-attn 3",
    "flash_attn_interface",
    ("flash_attn_3", "fa3-fwd"),
    "build hopper/ in flash-attention",
    check=_is_built_for_this_gpu,
    prebuilt=("flash_attn_3",),
)
FLASH_4 = Library(
    "flash-attn 4",
    "flash_attn.cute",
    ("flash-attn-4",),
    "pip install flash-attn-4",
    # Its disk cache is what lets variants be compiled side by side.
    environment=(("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1"),),
    gate_variants=48,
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


def _left_out_of_3() -> set[str]:
    """flash-attn 3 can be built without some features, and records which."""
    for module in ("flash_attn_config", "fa3_fwd_config"):
        try:
            flags = importlib.import_module(module).CONFIG["build_flags"]
        except ImportError:
            continue
        return {flag.partition("_DISABLE_")[2] for flag, on in flags.items() if on and "_DISABLE_" in flag}
    return set()


def _limits_3(case: Case, paged: bool = False) -> str | None:
    left_out = _left_out_of_3()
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
    return all_or_no_fp8(case) or rotary_in_sixteens(case) or _head_dim_limit(case)


def _differentiates_3(case: Case) -> bool:
    return not (case.chunk or "BACKWARD" in _left_out_of_3())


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


def _variant_4(case: Case) -> Hashable:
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


def _head_dim_limit(case: Case) -> str | None:
    return "takes no head dim over 256" if case.d > 256 else None


def _row(library: Library, function: Any, name: str, entry_point: str, layout: str, **options: Any) -> None:
    packed = "cu_seqlens_q" in inspect.signature(function).parameters
    about = About(library, entry_point, lse_layout="[H, T]" if packed else "[B, H, Sq]")
    kernel(function, name=f"flash-attn-{name}", device="cuda", dtypes=HALF, layout=layout, about=about, **options)


_limits_2 = first_of(_head_dim_limit, rotary_in_sixteens)
_v2 = partial(_row, FLASH_2, declines=_limits_2, lacks=["dv"], conflicts=(("dropout", "softcap"),), graph=True)
_v3 = partial(_row, FLASH_3, declines=_limits_3, head_scales=True, backward=_differentiates_3)
_v4 = partial(_row, FLASH_4, declines=_head_dim_limit, backward=True, variant=_variant_4)
_paged_2 = partial(_v2, layout="paged", page_sizes=range(256, 4097, 256))

_v2(dense_2, "2", "flash_attn_func", "bshd", backward=True)
_v2(
    partial(dense_2, deterministic=True),
    "2-deterministic",
    "flash_attn_func(deterministic=True)",
    "bshd",
    backward=True,
    deterministic=True,
)
_v2(without_pages(varlen_2), "2-varlen", "flash_attn_varlen_func", "varlen", backward=True)
_paged_2(with_pages(varlen_2), "2-varlen-paged", "flash_attn_varlen_func(block_table=)", lacks=["dv", "dropout"])
_v2(partial(kvcache_2, block_table=None), "2-kvcache", "flash_attn_with_kvcache", "cache")
_paged_2(partial(kvcache_2, cache_leftpad=None), "2-paged", "flash_attn_with_kvcache(block_table=)")
_v3(dense_3, "3", "flash_attn_func", "bshd")
_v3(varlen_3, "3-varlen", "flash_attn_varlen_func", "varlen")
_v3(partial(kvcache_3, block_table=None), "3-kvcache", "flash_attn_with_kvcache", "cache", backward=False)
_v3(
    partial(kvcache_3, cache_leftpad=None),
    "3-paged",
    "flash_attn_with_kvcache(page_table=)",
    "paged",
    backward=False,
    declines=partial(_limits_3, paged=True),
)
_v4(dense_4, "4", "flash_attn_func", "bshd", conflicts=(("softcap", "score_mod"),))
_v4(without_pages(varlen_4), "4-varlen", "flash_attn_varlen_func", "varlen")
_v4(
    with_pages(partial(varlen_4, seqused_q=None, seqused_k=None)),
    "4-paged",
    "flash_attn_varlen_func(page_table=)",
    "paged",
    backward=False,
)
