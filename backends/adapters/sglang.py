"""SGLang's Triton kernels, with the arguments that its `triton` backend gives them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters.engines import (
    causal_and_left,
    latent_cache,
    multiprocessors,
    one_window_size,
    triton_row,
)
from attn_conformance.backends.adapters.translations import (
    custom_mask_limits,
    flat_mask,
    mla_shape,
    more_queries_than_keys,
)
from attn_conformance.backends.base import Library
from attn_conformance.cases.case import Case, Window


def sglang_module(module: str, **options: Any) -> Library:
    return Library(
        "sglang", f"sglang.{module}", ("sglang",), "pip install sglang", written_for=("1.0",), oldest="1.0", **options
    )


def _ops(module: str) -> Library:
    return sglang_module(f"kernels.ops.attention.{module}")


def slot_list(block_table: Tensor, page: int, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """indptr and indices: where keys `start` to `stop` of each sequence lie. It reads no length on the host."""
    key = torch.arange(block_table.shape[1] * page, device=block_table.device)
    slots = block_table[:, key // page].long() * page + key % page
    unwanted = (key < start[:, None]) | (key >= stop[:, None])
    wanted_first = unwanted.flatten().byte().argsort(stable=True)
    indices = slots.masked_fill(unwanted, 0).flatten()[wanted_first]
    return torch.nn.functional.pad((stop - start).cumsum(0), (1, 0)).int(), indices


def extend(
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
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
) -> Any:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    causal, left = causal_and_left(causal, window)
    page = k.shape[1]
    k = k.flatten(0, 1)
    v = v.flatten(0, 1)
    # Each query's own key comes in a tensor apart. Of the earlier keys, the engine lists those that a window reaches.
    earlier = kv_lens - cu_seqlens_q.diff()
    first = torch.zeros_like(earlier) if left < 0 else (earlier - left).clamp(min=0)
    own = slot_list(block_table, page, earlier, kv_lens)[1][: len(q)]
    out = q.new_empty(*q.shape[:2], v.shape[2])
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    mask_starts = torch.nn.functional.pad((cu_seqlens_q.diff().long() * kv_lens).cumsum(0), (1, 0))
    extend_attention_fwd(
        q,
        k[own],
        v[own],
        out,
        k,
        v,
        cu_seqlens_q.long(),
        *slot_list(block_table, page, first, earlier),
        custom_mask=None if mask is None else flat_mask(mask, cu_seqlens_q.diff(), kv_lens),
        mask_indptr=None if mask is None else mask_starts,
        skip_prefix_custom_mask=False,
        is_causal=causal,
        max_len_extend=max_seqlen_q,
        k_scale=1.0,
        v_scale=1.0,
        sm_scale=float(scale),
        logit_cap=softcap or 0.0,
        sliding_window_size=left,
        window_kv_offsets=None if left < 0 else first,
        sinks=sinks,
        page_size=page,
        lse_extend=lse,
    )
    return out, lse.T


def _extend_limits(case: Case) -> str | None:
    if more_queries_than_keys(case):
        return "each query has a key of its own, so it takes no more queries than keys"
    if case.window and case.window[0] == 0:
        return "reads a window size of 0 as no window"
    return "reads a scale of 0 as the default" if case.scale == 0 else None


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,  # a lone query sits on the last key, where this hides nothing
    softcap: float | None,
    sinks: Tensor | None,
    splits: int | None,
    block_table: Tensor,
    kv_lens: Tensor,
    mla: bool,
) -> Any:
    from sglang.kernels.arch import current_arch
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
    from sglang.kernels.ops.attention.metadata import get_num_kv_splits_triton

    batch, heads, _ = q.shape
    _, page, kv_heads, width = v.shape
    cores = multiprocessors(q)
    most = splits or (1 << (cores - 1).bit_length() if mla else 8)
    counts = torch.full_like(kv_lens, most)
    uneven = kv_lens.new_zeros(1)
    if not splits:
        room = max(256, 1 << (batch - 1).bit_length())
        get_num_kv_splits_triton[(1,)](
            counts, kv_lens, batch, 1, heads, kv_heads, most, cores, MAX_NUM_SEQ=room, uneven_batch_ptr=uneven
        )
    keys = (latent_cache(k, v) if mla else k).flatten(0, 1)
    out = q.new_empty(batch, heads, width)
    lse = q.new_empty(batch, heads, dtype=torch.float32)
    decode_attention_fwd(
        q,
        keys,
        keys[..., :width] if mla else v.flatten(0, 1),
        out,
        *slot_list(block_table, page, torch.zeros_like(kv_lens), kv_lens),
        attn_logits=lse.new_empty(batch, heads, most, width),
        attn_lse=lse.new_empty(batch, heads, most),
        num_kv_splits=counts,
        max_kv_splits=most,
        uneven_batch=uneven,
        sm_scale=float(scale),
        k_scale=1.0,
        v_scale=1.0,
        logit_cap=softcap or 0.0,
        sinks=sinks,
        has_mla=mla,
        use_pdl=q.is_cuda and current_arch().supports_pdl,
        page_size=page,
        lse_out=lse,
    )
    return out, lse.T


def _one_row_of_slots(case: Case) -> str | None:
    """Flattening such a cache would copy it, and the kernel would not meet the view."""
    copied = {"permuted", "halves-permuted", "far"}.intersection(case.views[1:3])
    return "its cache has one stride for pages and keys" if copied else None


def prefill(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, cu_seqlens_k: Tensor, max_seqlen_q: int
) -> Tensor:
    from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd

    out = q.new_empty(q.shape)
    starts = cu_seqlens_k[:-1]
    lengths = cu_seqlens_k.diff()
    context_attention_fwd(q, k, v, out, starts, lengths, max_seqlen_q, is_causal=causal, sm_scale=float(scale))
    return out


def merge(outs: Tensor, lses: Tensor) -> Any:
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    out = outs[0]
    lse = lses[0]
    for part in range(1, len(outs)):
        out, lse = merge_state_triton(out, lse, outs[part], lses[part])
    return out, lse.T


triton_row(
    extend,
    "sglang-triton-extend",
    _ops("extend_attention"),
    "extend_attention_fwd",
    "[T, H]",
    _extend_limits,
    custom_mask_limits,
    one_window_size,
    layout="paged",
    mask_ranks=False,
    lacks=["views"],  # its docstring asks for contiguous tensors
    conflicts=(("mask", "causal"),),
)
triton_row(
    partial(decode, mla=False),
    "sglang-triton-decode",
    _ops("decode_attention"),
    "decode_attention_fwd",
    "[T, H]",
    _one_row_of_slots,
    layout="paged",
    graph=True,
)
triton_row(
    partial(decode, mla=True),
    "sglang-triton-mla",
    _ops("decode_attention"),
    "decode_attention_fwd(has_mla=True)",
    "[T, H]",
    mla_shape,
    layout="paged",
    latent=True,
    head_dims=(576, 512),
    lacks=["views", "softcap", "sinks", "splits"],
)
triton_row(
    prefill,
    "sglang-triton-prefill",
    _ops("prefill_attention"),
    "context_attention_fwd",
    "",
    self_attention=True,
    layout="varlen",
    lacks=["dv"],
)
triton_row(merge, "sglang-triton-merge", _ops("merge_state"), "merge_state_triton", "[T, H]", layout="states")
