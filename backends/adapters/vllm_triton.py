"""vLLM's Triton kernels, with the arguments that its TRITON_ATTN and TRITON_MLA backends give them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.adapters import vllm_extensions
from attn_conformance.backends.adapters.engines import (
    INTERPRETED,
    causal_and_left,
    engine_table,
    latent_cache,
    multiprocessors,
    one_window_size,
    padded_with_pages,
    triton_row,
)
from attn_conformance.backends.adapters.translations import mla_shape
from attn_conformance.backends.base import Library
from attn_conformance.cases.case import Case, Window

# vLLM keeps Triton on without a GPU only if it is told that the GPUs are hidden.
HIDDEN_GPUS = (("CUDA_VISIBLE_DEVICES", ""),) if INTERPRETED else ()


def _uses_triton() -> None:
    from vllm.triton_utils import HAS_TRITON

    if not HAS_TRITON:
        raise RuntimeError("it has turned Triton off, as it does without Triton or without a GPU")


def vllm_module(module: str, **options: Any) -> Library:
    return Library("vllm", f"vllm.{module}", ("vllm",), "pip install vllm", written_for=("0.35", "0.36"), **options)


def _ops(module: str, **options: Any) -> Library:
    return vllm_module(f"v1.attention.ops.{module}", check=_uses_triton, environment=HIDDEN_GPUS, **options)


def whole_pages(case: Case) -> str | None:
    return "takes pages of a multiple of 16 keys" if (case.page or 16) % 16 else None


def unified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    q_scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
    out_scale: float | None,
    kv_format: str | None,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    segments: int | None,
    causal_flags: Tensor | None = None,
    sqrt_slopes: Tensor | None = None,
    chunk_lookback: int = 0,
    **further: Any,  # from the extensions, under the names that `unified_attention` has for them
) -> Tensor:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    causal, left = causal_and_left(causal, window)
    if chunk:
        window_size = ((chunk_lookback + 1) * chunk - 1, 0)
    elif left < 0:
        window_size = (left, -1)
    else:
        window_size = (left, 0)

    def descale(scale: float | None) -> Tensor:
        return q.new_full((), scale or 1.0, dtype=torch.float32)

    split = {}
    if segments:  # without this scratch it takes the path that does not split
        peaks = q.new_empty(*q.shape[:2], segments, dtype=torch.float32)
        split = {
            "seq_threshold_3D": 128 // k.shape[2],
            "num_par_softmax_segments": segments,
            "softmax_segm_output": peaks.new_empty(*peaks.shape, 1 << (q.shape[2] - 1).bit_length()),
            "softmax_segm_max": peaks,
            "softmax_segm_expsum": torch.empty_like(peaks),
        }
    stored: dict[str, Any] = {"kv_quant_mode": KVQuantMode.NONE if k_scale is None else KVQuantMode.FP8_PER_TENSOR}
    if kv_format:  # each row of the engine's cache ends in its scale
        stored = {
            "kv_quant_mode": KVQuantMode[kv_format.upper()],
            "k_scale_cache": k[..., -4:].view(torch.float32)[..., 0],
            "v_scale_cache": v[..., -4:].view(torch.float32)[..., 0],
        }
        k, v = (x.view(torch.int8 if kv_format.startswith("int8") else torch.float8_e4m3fn) for x in (k, v))
    out = q.new_empty(q.shape, dtype=torch.float16 if q_scale and not out_scale else q.dtype)
    unified_attention(
        q,
        k,
        v,
        out,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=kv_lens,
        max_seqlen_k=max_seqlen_k,
        block_table=engine_table(block_table, k.shape[1]),
        softmax_scale=float(scale),
        causal=causal if causal_flags is None else causal_flags,
        window_size=window_size,
        chunk_lookback=chunk_lookback if chunk else -1,
        softcap=softcap or 0,
        alibi_slopes=alibi_slopes if sqrt_slopes is None else sqrt_slopes,
        use_alibi_sqrt=sqrt_slopes is not None,
        sinks=sinks,
        q_descale=descale(q_scale) if q_scale else None,
        output_scale=descale(out_scale) if out_scale else None,
        k_descale=descale(k_scale).expand(len(kv_lens), k.shape[2]),
        v_descale=descale(v_scale).expand(len(kv_lens), k.shape[2]),
        **stored,
        **split,
        **further,
    )
    return out


def _unified_limits(case: Case) -> str | None:
    if case.alibi and not causal_and_left(case.causal, case.window)[0]:
        return "its ALiBi is for causal masking only"
    if INTERPRETED and case.extension == "query_bias" and case.q != case.kv:
        return "its bias needs `and` on two tensors, of which Triton's interpreter takes only the second"
    return "takes no head dim under 32" if case.d < 32 else None


def _splits(case: Case) -> str | None:
    """The launcher's own conditions. Outside them it would run the other kernel."""
    longest = max(case.q)
    per_block = max(1, 16 // (case.heads // case.kv_heads))
    if longest > 8 or (longest > 1 and not causal_and_left(case.causal, case.window)[0]):
        return "splits KV only for one query a sequence, or up to 8 causal ones"
    if longest > 1 and (case.extension or "").startswith("image_spans"):
        return "splits KV beside image spans only for one query a sequence"
    blocks = case.batch * -(-longest // per_block)
    return "splits KV only for small batches" if blocks > 128 // case.kv_heads else None


def mla_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,  # a lone query sits on the last key, where this and the window's right side hide nothing
    window: Window | None,
    splits: int | None,
    k_scale: float | None,
    v_scale: float | None,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_k: int,
) -> Any:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    keys = None if window is None or window[0] is None else window[0] + 1
    shares = max(1, min(max_seqlen_k, keys or max_seqlen_k) // 512)
    splits = splits or min(1 << (shares - 1).bit_length(), 2 * multiprocessors(q))
    cache = latent_cache(k, v)
    width = v.shape[3]
    # The engine zeroes both results before the call.
    out = q.new_zeros(*q.shape[:2], width)
    lse = q.new_zeros(q.shape[:2], dtype=torch.float32)
    decode_attention_fwd(
        q,
        cache,
        cache[..., :width],
        out,
        lse,
        block_table,
        kv_lens,
        lse.new_empty(*lse.shape, splits, width + 1),
        splits,
        float(scale),
        k.shape[1],
        k_scale=lse.new_full((), k_scale or 1.0),
        v_scale=lse.new_full((), v_scale or 1.0),
        is_mla=True,
        sliding_window=keys,
    )
    return out, lse.T


def merge_in_pairs(merge_attn_states: Any, outs: Tensor, lses: Tensor) -> Any:
    lses = lses.mT.contiguous()
    out = outs[0]
    lse = lses[0]
    for part in range(1, len(outs)):
        states = out, lse, outs[part], lses[part]
        out = torch.empty_like(out)
        lse = torch.empty_like(lse)
        merge_attn_states(out, *states, output_lse=lse)
    return out, lse


def triton_merge(outs: Tensor, lses: Tensor) -> Any:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    return merge_in_pairs(merge_attn_states, outs, lses)


def _unified_row(name: str, path: str, segments: int | None, *limits: Any) -> None:
    triton_row(
        partial(unified, segments=segments),
        name,
        _ops("triton_unified_attention", gate_variants=56 if segments else 72),  # a split call takes two kernels
        f"unified_attention, {path}",
        "",
        _unified_limits,
        whole_pages,
        padded_with_pages,
        one_window_size,
        *limits,
        layout="paged",
        graph=True,
        freed_pages=True,
        extensions=vllm_extensions.OF_BOTH_PATHS if segments else vllm_extensions.ALL,
        kv_format=(None, "int8_per_token_head", "fp8_per_token_head"),
        lacks=["dv"],
        # Its ALiBi is shifted by a constant in each row, which softmax cancels only if there is no sink.
        conflicts=(("alibi", "sinks"), ("chunk", "window"), ("chunk", "noncausal")),
    )


_unified_row("vllm-triton-unified", "2D", None)
_unified_row("vllm-triton-unified-split", "3D", 16, _splits)
triton_row(
    mla_decode,
    "vllm-triton-mla",
    _ops("triton_decode_attention"),
    "decode_attention_fwd(is_mla=True)",
    "[T, H]",
    mla_shape,
    whole_pages,
    layout="paged",
    latent=True,
    head_dims=(576, 512),
    lacks=["views", "window", "lookahead", "splits"],
)
triton_row(
    triton_merge,
    "vllm-triton-merge",
    _ops("triton_merge_attn_states"),
    "triton_merge_attn_states.merge_attn_states",
    "[H, T]",
    layout="states",
)
