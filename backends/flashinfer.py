"""FlashInfer. Every entry point is forward only, and returns a base-2 LSE as [T, H]."""

from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.base import About, Library, Unsupported
from attn_conformance.backends.function import kernel
from attn_conformance.backends.shared import HALF, saying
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
    return torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int(), indices, kv_lens - (pages - 1).clamp(min=0) * page


def flat_mask(mask: Tensor, q_lens: Tensor, kv_lens: Tensor) -> Tensor:
    """Each request's [Sq, Sk] mask, flattened and laid end to end."""
    full = mask.expand(len(q_lens), 1, int(q_lens.max()), -1)
    return torch.cat([full[n, 0, :sq, :sk].flatten() for n, (sq, sk) in enumerate(zip(q_lens, kv_lens, strict=True))])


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
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    buffers = {"qo_indptr_buf": cu_seqlens_q, "paged_kv_indptr_buf": cu_seqlens_q}
    buffers |= {"paged_kv_indices_buf": block_table.flatten(), "paged_kv_last_page_len_buf": kv_lens}
    wrapper = wrapper_of(flashinfer.BatchPrefillWithPagedKVCacheWrapper, graph, buffers, backend=backend)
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
    block_table: Tensor,
    kv_lens: Tensor,
    graph: dict[str, Any] | None = None,
) -> Any:
    import flashinfer

    buffers = {"paged_kv_indptr_buffer": kv_lens.new_empty(len(kv_lens) + 1)}
    buffers |= {"paged_kv_indices_buffer": block_table.flatten(), "paged_kv_last_page_len_buffer": kv_lens}
    kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    wrapper = wrapper_of(kind, graph, buffers, use_tensor_cores=False, backend="fa2")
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
    out, lse = wrapper.run(q, (k, v), return_lse=True)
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
) -> Any:
    import flashinfer

    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa2")
    wrapper.plan(
        cu_seqlens_q,
        *page_list(block_table, kv_lens, k.shape[1])[:2],
        kv_lens,
        q.shape[1],
        512,
        64,
        k.shape[1],
        causal,
        scale,
        q.dtype,
        k.dtype,
    )
    q_nope, q_pe, k_pe = (x.contiguous() for x in (q[..., :512], q[..., 512:], k[:, :, 0, 512:]))
    out, lse = wrapper.run(q_nope, q_pe, v[:, :, 0], k_pe, return_lse=True)
    return out, lse.T


def merge_state(outs: Tensor, lses: Tensor) -> Any:
    import flashinfer

    out, lse = outs[0], lses[0]
    for part in range(1, len(outs)):
        out, lse = flashinfer.merge_state(out, lse, outs[part], lses[part])
    return out, lse.T


def merge_states(outs: Tensor, lses: Tensor) -> Any:
    import flashinfer

    out, lse = flashinfer.merge_states(outs.transpose(0, 1).contiguous(), lses.transpose(0, 1).contiguous())
    return out, lse.T


def _variant(case: Case) -> Hashable:
    windowed = case.window is not None and case.window[0] is not None
    return case.dtype, case.d, case.dv, windowed, bool(case.softcap), case.fp8, case.views[1] == case.views[2]


def _prefill_limits(case: Case) -> str | None:
    if case.d != case.dv and (case.d, case.dv) != (192, 128):
        return "takes no V with a head dim of its own, except 192 with 128"
    if case.mask == "heads":
        return "takes one mask for all heads"
    if case.mask and case.window and case.window[1] == 0:
        return "a custom mask replaces causal masking"
    return None


def _mla_limits(case: Case) -> str | None:
    return None if (case.kv_heads, case.d, case.dv) == (1, 576, 512) else "takes one KV head of 512 + 64"


_is_argument_check = saying(
    "does not support sinks",
    "must be positive multiples of 64",
    "kv_len must be greater than or equal to qo_len",
    "Unsupported group_size",
    "k/v strides differs|must have identical strides|K and V must have same",
)


def _planned(case: Case) -> dict[str, Any]:
    if case.mask:
        raise Unsupported("this adapter has no graph buffers for a custom mask")
    return {"graph": {}}


def _fixed_splits(case: Case) -> dict[str, Any]:
    raise Unsupported("its docs do not promise that a fixed split size works in a CUDA graph")


def _row(function: Any, name: str, entry_point: str, layout: str, variant: Any = _variant, **options: Any) -> None:
    about = About(FLASHINFER, entry_point, lse_layout="[T, H]")
    common = {"device": "cuda", "dtypes": HALF, "lse_base": "2", "refuses": _is_argument_check}
    kernel(function, name=f"flashinfer-{name}", layout=layout, variant=variant, about=about, **common, **options)


_fa2 = partial(_row, lacks=["lookahead"], conflicts=(("mask", "causal"),), declines=_prefill_limits, in_graph=_planned)
_fa3 = partial(_fa2, lacks=["lookahead", "mask", "fp8"], head_dims=(64, 128, 192, 256))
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
_row(
    decode,
    "decode",
    "BatchDecodeWithPagedKVCacheWrapper",
    "paged",
    lacks=["dv"],
    head_dims=_HEAD_DIMS,
    in_graph=_planned,
)
_row(
    mla,
    "mla",
    "BatchMLAPagedAttentionWrapper(backend='fa2')",
    "paged",
    lacks=["views"],
    head_dims=(576, 512),
    latent=True,
    declines=_mla_limits,
)
_row(merge_state, "merge-state", "merge_state", "states", lambda case: "one module", head_dims=_HEAD_DIMS)
_row(merge_states, "merge-states", "merge_states", "states", lambda case: "one module", head_dims=_HEAD_DIMS)
