"""FlashInfer. Every entry point is forward only. Those with an LSE return it in base 2, as [T, H]."""

import inspect
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.engines import engine_table
from attn_conformance.backends.adapters.flashinfer_limits import (
    GATE_MODULES,
    fa2_variant,
    fa3_limits,
    is_argument_check,
    module_variant,
    prefill_limits,
    xqa_limits,
    xqa_variant,
)
from attn_conformance.backends.adapters.translations import HALF, flash_window, flat_mask, mla_shape
from attn_conformance.backends.base import About, Library, Unsupported
from attn_conformance.backends.function import kernel
from attn_conformance.cases.case import Case, Window

FLASHINFER = Library(
    "flashinfer",
    "flashinfer",
    ("flashinfer-python",),
    "pip install flashinfer-python",
    prebuilt=("flashinfer_jit_cache", "flashinfer_cubin"),
)


@cache
def workspace() -> Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def page_list(block_table: Tensor, kv_lens: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """indptr, indices and last_page_len. A request with no keys has no pages, and a last page of length 0."""
    pages = (kv_lens + page - 1) // page
    indices = block_table[torch.arange(block_table.shape[1], device=pages.device) < pages[:, None]]
    indptr = torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int()
    last_page_len = kv_lens - (pages - 1).clamp(min=0) * page
    return indptr, indices, last_page_len


def options(scale: float, causal: bool, window: Window | None, softcap: float | None) -> dict[str, Any]:
    """A window has only a left side here; a right side of 0 is what `causal` means."""
    return {
        "sm_scale": scale,
        "causal": causal or (window is not None and window[1] == 0),
        "window_left": -1 if window is None or window[0] is None else window[0],
        "logits_soft_cap": softcap,
    }


def wrapper_of(kind: Any, graph: dict[str, Any] | None, buffers: dict[str, Tensor], **options: Any) -> Any:
    """The calls of one CUDA graph share a wrapper, which `graph` keeps, and each plans into the same buffers."""
    if graph is None:
        return kind(workspace(), **options)
    if not graph:
        buffers = {name: torch.zeros_like(x) for name, x in buffers.items()}
        graph["wrapper"] = kind(workspace(), use_cuda_graph=True, **buffers, **options)
    return graph["wrapper"]


def paged_buffers(cu_seqlens_q: Tensor, block_table: Tensor, kv_lens: Tensor) -> dict[str, Tensor]:
    offsets = {"qo_indptr_buf": cu_seqlens_q, "paged_kv_indptr_buf": cu_seqlens_q}
    return offsets | {"paged_kv_indices_buf": block_table.flatten(), "paged_kv_last_page_len_buf": kv_lens}


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    k_scale: float | None,
    v_scale: float | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    backend: str,
    keys_per_part: int | None = None,
    kv_layout: str = "NHD",
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    buffers = paged_buffers(cu_seqlens_q, block_table, kv_lens)
    wrapper = wrapper_of(kind, graph, buffers, kv_layout=kv_layout, backend=backend)
    if not torch.cuda.is_current_stream_capturing():
        wrapper.plan(
            cu_seqlens_q,
            *page_list(block_table, kv_lens, k.shape[1]),
            q.shape[1],
            k.shape[2],
            q.shape[2],
            k.shape[1],
            head_dim_vo=v.shape[3],
            custom_mask=None if mask is None else flat_mask(mask, cu_seqlens_q.diff(), kv_lens),
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
            **({"fixed_split_size": -(-keys_per_part // k.shape[1])} if keys_per_part else {}),
            **options(scale, causal, window, softcap),
        )
    if kv_layout == "HND":
        k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
    out, lse = wrapper.run(q, (k, v), k_scale=k_scale, v_scale=v_scale, sinks=sinks, return_lse=True)
    return out, lse.T


def ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    mask: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    backend: str,
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    buffers = {"qo_indptr_buf": cu_seqlens_q, "kv_indptr_buf": cu_seqlens_k}
    wrapper = wrapper_of(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, graph, buffers, backend=backend)
    if not torch.cuda.is_current_stream_capturing():
        wrapper.plan(
            cu_seqlens_q,
            cu_seqlens_k,
            q.shape[1],
            k.shape[1],
            q.shape[2],
            head_dim_vo=v.shape[2],
            custom_mask=None if mask is None else flat_mask(mask, cu_seqlens_q.diff(), cu_seqlens_k.diff()),
            q_data_type=q.dtype,
            **options(scale, causal, window, softcap),
        )
    out, lse = wrapper.run(q, k, v, return_lse=True)
    return out, lse.T


def single(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    mask: Tensor | None,
) -> Any:
    import flashinfer

    out, lse = flashinfer.single_prefill_with_kv_cache(
        q[0],
        k[0],
        v[0],
        custom_mask=None if mask is None else mask[0, 0].expand(q.shape[1], -1),
        backend="fa2",
        return_lse=True,
        **options(scale, causal, window, softcap),
    )
    return out[None], lse.T[None]


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,  # a lone query sits on the last key, where this and the window's right side hide nothing
    window: Window | None,
    softcap: float | None,
    k_scale: float | None,
    v_scale: float | None,
    block_table: Tensor,
    kv_lens: Tensor,
    tensor_cores: bool = False,
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    buffers = {"paged_kv_indptr_buffer": kv_lens.new_empty(len(kv_lens) + 1)}
    buffers |= {"paged_kv_indices_buffer": block_table.flatten(), "paged_kv_last_page_len_buffer": kv_lens}
    kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    wrapper = wrapper_of(kind, graph, buffers, use_tensor_cores=tensor_cores, backend="fa2")
    if not torch.cuda.is_current_stream_capturing():
        wrapper.plan(
            *page_list(block_table, kv_lens, k.shape[1]),
            q.shape[1],
            k.shape[2],
            q.shape[2],
            k.shape[1],
            sm_scale=scale,
            window_left=-1 if window is None or window[0] is None else window[0],
            logits_soft_cap=softcap,
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
        )
    out, lse = wrapper.run(q, (k, v), k_scale=k_scale, v_scale=v_scale, return_lse=True)
    return out, lse.T


def mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    backend: str = "fa2",
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    buffers = {"qo_indptr": cu_seqlens_q, "kv_indptr": cu_seqlens_q}
    buffers |= {"kv_indices": block_table.flatten(), "kv_len_arr": kv_lens}
    wrapper = wrapper_of(flashinfer.mla.BatchMLAPagedAttentionWrapper, graph, buffers, backend=backend)
    if not torch.cuda.is_current_stream_capturing():
        pages = page_list(block_table, kv_lens, k.shape[1])[:2]
        wrapper.plan(cu_seqlens_q, *pages, kv_lens, q.shape[1], 512, 64, k.shape[1], causal, scale, q.dtype, k.dtype)
    q_nope = q[..., :512].contiguous()
    q_pe = q[..., 512:].contiguous()
    k_pe = k[:, :, 0, 512:].contiguous()
    out, lse = wrapper.run(q_nope, q_pe, v[:, :, 0], k_pe, return_lse=True)
    return out, lse.T


def with_sinks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    graph: dict[str, Any] | None = None,
) -> Tensor:
    import flashinfer

    _, heads, width = q.shape
    _, page, kv_heads, _ = k.shape
    planned = options(scale, causal, window, None) | {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    compiled_in = {name: planned[name] for name in ("q_data_type", "kv_data_type", "window_left")}
    kind = flashinfer.BatchAttentionWithAttentionSinkWrapper
    buffers = paged_buffers(cu_seqlens_q, block_table, kv_lens)
    wrapper = wrapper_of(kind, graph, buffers, head_dim_qk=width, head_dim_vo=width, **compiled_in)
    if not torch.cuda.is_current_stream_capturing():
        wrapper.plan(cu_seqlens_q, *page_list(block_table, kv_lens, page), heads, kv_heads, width, page, **planned)
    return wrapper.run(q, (k, v), sinks, scale)


def cascade(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    softcap: float | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    common_prefix_len: int | None,
) -> Tensor:
    import flashinfer

    # The first level has no mask, so it ends before any request's queries. On shared pages, all queries are one group.
    page = k.shape[1]
    groups = cu_seqlens_q[[0, -1]] if common_prefix_len else cu_seqlens_q
    before_queries = kv_lens - cu_seqlens_q.diff().clamp(min=1)
    common = int(before_queries.clamp(max=common_prefix_len or 2**30).min()) // page
    if common < 1:
        raise Unsupported("its first level needs a whole page of keys before each request's queries")
    prefix = page_list(block_table[: len(groups) - 1], torch.full_like(groups[1:], common * page), page)
    rest = page_list(block_table[:, common:], kv_lens - common * page, page)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace())
    wrapper.plan(
        [groups, cu_seqlens_q],
        *map(list, zip(prefix, rest, strict=True)),  # indptr, indices and last_page_len, each for both levels
        q.shape[1],
        k.shape[2],
        q.shape[2],
        page,
        q_data_type=q.dtype,
        **options(scale, causal, None, softcap),
    )
    return wrapper.run(q, (k, v))


def xqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,  # a lone query sits on the last key, where this and the window's right side hide nothing
    window: Window | None,
    sinks: Tensor | None,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_k: int,
) -> Tensor:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    # Its semaphores must start at zero, so it cannot share the other rows' workspace.
    scratch = q.new_zeros(2**28, dtype=torch.uint8)
    table = engine_table(block_table, k.shape[1])
    left = flash_window(window)[0]
    return xqa_batch_decode_with_kv_cache(
        q, (k, v), scratch, table, kv_lens, max_seqlen_k, bmm1_scale=float(scale), window_left=left, sinks=sinks
    )


def merge_state(outs: Tensor, lses: Tensor) -> Any:
    import flashinfer

    out = outs[0]
    lse = lses[0]
    for part in range(1, len(outs)):
        out, lse = flashinfer.merge_state(out, lse, outs[part], lses[part])
    return out, lse.T


def merge_states(outs: Tensor, lses: Tensor) -> Any:
    import flashinfer

    out, lse = flashinfer.merge_states(outs.transpose(0, 1).contiguous(), lses.transpose(0, 1).contiguous())
    return out, lse.T


def _planned(case: Case) -> dict[str, Any]:
    if case.mask:
        raise Unsupported("this adapter has no graph buffers for a custom mask")
    return {"graph": {}}


def _fixed_splits(case: Case) -> dict[str, Any]:
    raise Unsupported("its docs do not promise that a fixed split size works in a CUDA graph")


def _row(
    function: Any, name: str, entry_point: str, layout: str, variant: Any = module_variant, **options: Any
) -> None:
    without_lse = function in (with_sinks, cascade, xqa)
    library = replace(FLASHINFER, written_for=("0.7",)) if without_lse else FLASHINFER
    if function not in (decode, xqa):
        library = replace(library, gate_variants=GATE_MODULES)
    about = About(library, entry_point, lse_layout="" if without_lse else "[T, H]")
    common = {"device": "cuda", "dtypes": HALF, "lse_base": "2", "refuses": is_argument_check, "mask_ranks": False}
    takes_fp8 = "k_scale" in inspect.signature(function).parameters and "fp8" not in options["lacks"]
    kernel(
        function,
        e5m2=takes_fp8,
        name=f"flashinfer-{name}",
        layout=layout,
        variant=variant,
        about=about,
        **common,
        **options,
    )


_prefill = partial(_row, conflicts=(("mask", "causal"),), in_graph=_planned)
_fa2 = partial(_prefill, lacks=["lookahead"], declines=prefill_limits, variant=fa2_variant)
_fa3 = partial(_prefill, lacks=["lookahead", "mask", "fp8"], head_dims=(64, 128, 192, 256), declines=fa3_limits)
_HEAD_DIMS = (64, 128, 256, 512)

_fa2(partial(paged, backend="fa2"), "paged-fa2", "BatchPrefillWithPagedKVCacheWrapper(backend='fa2')", "paged")
_fa2(
    partial(paged, backend="fa2", keys_per_part=2048),
    "paged-fixed-fa2",
    "BatchPrefillWithPagedKVCacheWrapper(backend='fa2').plan(fixed_split_size=)",
    "paged",
    deterministic=True,
    batch_invariant=True,
    in_graph=_fixed_splits,
)
_fa3(partial(paged, backend="fa3"), "paged-fa3", "BatchPrefillWithPagedKVCacheWrapper(backend='fa3')", "paged")
_fa2(partial(paged, backend="auto"), "paged-auto", "BatchPrefillWithPagedKVCacheWrapper(backend='auto')", "paged")
_fa2(
    partial(paged, backend="fa2", kv_layout="HND"),
    "paged-hnd-fa2",
    "BatchPrefillWithPagedKVCacheWrapper(kv_layout='HND', backend='fa2')",
    "paged",
    lacks=["lookahead", "views"],
)
_fa2(partial(ragged, backend="fa2"), "ragged-fa2", "BatchPrefillWithRaggedKVCacheWrapper(backend='fa2')", "varlen")
_fa3(partial(ragged, backend="fa3"), "ragged-fa3", "BatchPrefillWithRaggedKVCacheWrapper(backend='fa3')", "varlen")
_fa2(
    single,
    "single-fa2",
    "single_prefill_with_kv_cache(backend='fa2')",
    "bshd",
    lacks=["lookahead", "batch"],
    in_graph=lambda case: {},
)
_decode = partial(_row, layout="paged", lacks=["dv"], head_dims=_HEAD_DIMS, in_graph=_planned)
_decode(decode, "decode", "BatchDecodeWithPagedKVCacheWrapper")
_decode(
    partial(decode, tensor_cores=True),
    "decode-tensor-cores",
    "BatchDecodeWithPagedKVCacheWrapper(use_tensor_cores=True)",
)
_mla = partial(
    _row, layout="paged", lacks=["views"], head_dims=(576, 512), latent=True, declines=mla_shape, in_graph=_planned
)
_mla(mla, "mla", "BatchMLAPagedAttentionWrapper(backend='fa2')")
_mla(partial(mla, backend="fa3"), "mla-fa3", "BatchMLAPagedAttentionWrapper(backend='fa3')")
_equal_dims = partial(_row, layout="paged", lacks=["dv", "lookahead"], head_dims=_HEAD_DIMS[:3])
_equal_dims(with_sinks, "sinks", "BatchAttentionWithAttentionSinkWrapper", only_with=("sinks",), in_graph=_planned)
_equal_dims(cascade, "cascade", "MultiLevelCascadeAttentionWrapper")
_row(
    xqa,
    "xqa",
    "xqa_batch_decode_with_kv_cache",
    "paged",
    xqa_variant,
    declines=xqa_limits,
    lacks=["dv"],
    page_sizes=(16, 32, 64, 128),
    graph=True,
)
_row(merge_state, "merge-state", "merge_state", "states", lambda case: "one module", head_dims=_HEAD_DIMS)
_row(merge_states, "merge-states", "merge_states", "states", lambda case: "one module", head_dims=_HEAD_DIMS)
