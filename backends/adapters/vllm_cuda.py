"""vLLM's compiled kernels, with the arguments that its FLASH_ATTN, FLASH_ATTN_MLA and FLASHMLA backends give them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.engines import engine_table, latent_cache, padded_with_pages
from attn_conformance.backends.adapters.translations import (
    HALF,
    Scale,
    all_or_no_fp8,
    descales,
    first_of,
    flash_window,
    mla_shape,
    saying,
)
from attn_conformance.backends.adapters.vllm_triton import merge_in_pairs, vllm_module, whole_pages
from attn_conformance.backends.base import About, Library
from attn_conformance.backends.function import kernel
from attn_conformance.backends.layouts.caches import uneven
from attn_conformance.cases.case import Case, Window


def _has_fa3() -> None:
    from vllm.vllm_flash_attn import fa_version_unsupported_reason, is_fa_version_supported

    if not is_fa_version_supported(3):
        raise RuntimeError(fa_version_unsupported_reason(3))


def _has_flashmla(kind: str) -> None:
    from vllm.v1.attention.ops import flashmla

    supported, why_not = getattr(flashmla, f"is_flashmla_{kind}_supported")()
    if not supported:
        raise RuntimeError(why_not)


def _has_merge() -> None:
    if not hasattr(torch.ops._C, "merge_attn_states"):
        raise RuntimeError("its compiled ops did not load")


FA3 = vllm_module("vllm_flash_attn", check=_has_fa3)
FLASHMLA = vllm_module("v1.attention.ops.flashmla", check=partial(_has_flashmla, "dense"))
FLASHMLA_SPARSE = vllm_module("v1.attention.ops.flashmla", check=partial(_has_flashmla, "sparse"))
OPS = vllm_module("_custom_ops", check=_has_merge)


def fa3_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    splits: int | None,
    q_scale: Scale,
    k_scale: Scale,
    v_scale: Scale,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    usual_splits: int = 0,
    mla: bool = False,
) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    latent_q = None
    if mla:  # the kernel adds the logits of Q's last 64 columns with K's, and of the others with V
        cache = latent_cache(k, v)
        width = v.shape[3]
        latent_q = q[..., :width]
        q = q[..., width:]
        k = cache[..., width:]
        v = cache[..., :width]
    shared = {
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "causal": causal,
        "window_size": flash_window(window),
        "num_splits": splits or usual_splits,
    }
    # The engine does not tell the scheduler of a softcap.
    schedule = get_scheduler_metadata(
        batch_size=len(kv_lens),
        num_heads_q=q.shape[1],
        num_heads_kv=k.shape[2],
        headdim=q.shape[2],
        headdim_v=v.shape[3],
        cache_seqlens=kv_lens,
        qkv_dtype=k.dtype,
        page_size=k.shape[1],
        **shared,
    )
    return flash_attn_varlen_func(
        q,
        k,
        v,
        q_v=latent_q,
        seqused_k=kv_lens,
        block_table=engine_table(block_table, k.shape[1]),
        softmax_scale=scale,
        softcap=softcap or 0,
        s_aux=None if sinks is None else sinks.to(q.dtype if q_scale is None else torch.bfloat16),
        scheduler_metadata=schedule,
        fa_version=3,
        return_softmax_lse=True,
        **descales(q, len(kv_lens), k.shape[2], q=q_scale, k=k_scale, v=v_scale),
        **shared,
    )


def fa3_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    lengths = max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k
    options = {"softmax_scale": scale, "causal": causal, "window_size": flash_window(window), "softcap": softcap or 0}
    return flash_attn_varlen_func(q, k, v, *lengths, fa_version=3, return_softmax_lse=True, **options)


def flashmla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    q_scale: float | None,
    k_scale: float | None,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
) -> Any:
    from vllm.v1.attention.ops import flashmla as ops

    table = engine_table(block_table, k.shape[1])
    queries = q.unflatten(0, (len(kv_lens), max_seqlen_q))
    given = queries, latent_cache(k, v), table, kv_lens, v.shape[3]
    if q_scale and k_scale:
        schedule = ops.get_mla_metadata_dense_fp8(kv_lens, max_seqlen_q * q.shape[1], 1)
        scales = (q.new_full((1,), x, dtype=torch.float32) for x in (q_scale, k_scale))
        out, lse = ops.flash_mla_with_kvcache_fp8(*given, *schedule, scale, causal, *scales)
    else:
        out, lse = ops.flash_mla_with_kvcache(*given, ops.get_mla_metadata()[0], softmax_scale=scale, causal=causal)
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


def flashmla_sparse(q: Tensor, k: Tensor, v: Tensor, *, scale: float, indices: Tensor) -> Any:
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    # It has no batch, so a list points into all the sequences' keys. It reads lists in steps of 128.
    starts = k.shape[1] * torch.arange(len(k), dtype=torch.int32, device=k.device)[:, None, None]
    lists = indices.where(indices < 0, indices + starts)
    lists = torch.nn.functional.pad(lists, (0, -indices.shape[2] % 128), value=-1)
    cache = latent_cache(k, v).flatten(0, 1)
    out, _, lse = flash_mla_sparse_fwd(q.flatten(0, 1), cache, lists.flatten(0, 1)[:, None], scale)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def cuda_merge(outs: Tensor, lses: Tensor) -> Any:
    from vllm._custom_ops import merge_attn_states

    return merge_in_pairs(merge_attn_states, outs, lses)


def _fa3_head_dims(case: Case) -> str | None:
    step = 16 if case.fp8 else 8
    return f"takes head dims up to 256, in steps of {step}" if case.d > 256 or case.d % step else None


def _fits_a_graph(case: Case) -> str | None:
    return "the engine captures no batch of over 512 queries" if sum(case.q) > 512 else None


def _row(function: Any, name: str, library: Library, entry_point: str, *limits: Any, **options: Any) -> None:
    about = About(library, entry_point, lse_layout=options.pop("lse_layout", "[H, T]"))
    options = {"device": "cuda", "dtypes": HALF, "layout": "paged"} | options
    kernel(
        function,
        name=f"vllm-{name}",
        about=about,
        declines=first_of(all_or_no_fp8, padded_with_pages, *limits),
        **options,
    )


_checks = saying("only support|does not support|must have contiguous last dimension|should be a multiple of")
_fa3 = partial(_row, refuses=_checks, graph=True)
_MLA: dict[str, Any] = {
    "latent": True,
    "head_dims": (576, 512),
    "lacks": ["views", "window", "lookahead", "softcap", "sinks", "splits"],
}

_fa3(
    fa3_paged,
    "fa3-paged",
    FA3,
    "flash_attn_varlen_func(block_table=)",
    _fa3_head_dims,
    whole_pages,
    lacks=["dv"],
    head_scales=True,
)
_fa3(
    partial(fa3_paged, usual_splits=32),
    "fa3-paged-graph",
    FA3,
    "flash_attn_varlen_func(block_table=, num_splits=32)",
    _fa3_head_dims,
    whole_pages,
    _fits_a_graph,
    lacks=["dv", "splits"],
    head_scales=True,
)
_fa3(fa3_varlen, "fa3-varlen", FA3, "flash_attn_varlen_func", _fa3_head_dims, layout="varlen")
_fa3(
    partial(fa3_paged, mla=True),
    "fa3-mla",
    FA3,
    "flash_attn_varlen_func(q_v=)",
    mla_shape,
    whole_pages,
    graph=False,
    **_MLA | {"lacks": [*_MLA["lacks"], "fp8", "fp8-q"]},
)
_row(
    flashmla,
    "flashmla",
    FLASHMLA,
    "flash_mla_with_kvcache",
    mla_shape,
    lambda case: uneven(case.q, "queries"),
    lse_layout="[B, H, Sq]",
    page_sizes=[64],
    **_MLA,
)
_row(
    flashmla_sparse,
    "flashmla-sparse",
    FLASHMLA_SPARSE,
    "flash_mla_sparse_fwd",
    mla_shape,
    heads=[(heads, 1) for heads in (8, 16, 32, 64, 128)],
    only_with=("topk",),
    lse_layout="[T, H]",
    layout="bshd",
    dtypes="bf16",
    **_MLA,
)
_row(
    cuda_merge,
    "cuda-merge",
    OPS,
    "_custom_ops.merge_attn_states",
    lambda case: "takes head dims in steps of 8" if case.dv % 8 else None,
    layout="states",
)
