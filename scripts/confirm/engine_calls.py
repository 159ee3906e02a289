"""The serving engines' kernels, called as in calls.py. The Triton ones get fp16, which the interpreter can run."""

import importlib
import math
import os

import torch
import torch.nn.functional as F
from packing import paged, unpacked

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off


def halved(q):
    """In fp16, with its strides."""
    return torch.empty_strided(q.shape, q.stride(), dtype=torch.float16, device=q.device).copy_(q)


def starts(x):
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def marked(*shape, dtype=torch.float16):
    """A result buffer in which what was never written shows."""
    return torch.full(shape, 1234.0, dtype=dtype, device=DEVICE)


def as_latent(q, k, v):
    """MLA whose logits come from the last 64 columns, with V at the start of the latent."""
    cache = torch.cat([F.pad(v[:, :, :1], (0, 512 - v.shape[3])), k[:, :, :1, -64:]], 3)
    return F.pad(q[..., -64:], (512, 0)), cache, cache[..., :512]


def vllm_unified(split, q, k, v, causal=False, scale=None, window=(-1, -1), **more):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    batch, queries, heads, d = q.shape
    keys, values, table, lengths = paged(k.half(), v.half())
    if split:
        rows = batch * queries, heads, 16
        more |= {"seq_threshold_3D": 64, "num_par_softmax_segments": 16}
        more |= {f"softmax_segm_{name}": marked(*rows, dtype=torch.float32) for name in ("max", "expsum")}
        more["softmax_segm_output"] = marked(*rows, d, dtype=torch.float32)
    out = marked(batch * queries, heads, d)
    sizes = (starts(q), queries, lengths, k.shape[1])
    options = scale or d**-0.5, causal, window, table, 0, None, None, None
    unified_attention(halved(q).flatten(0, 1), keys, values, out, *sizes, *options, **more)
    return out.view(q.shape), None


def vllm_mla(q, k, v):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    q, k, v = as_latent(q, k, v)
    cache, _, table, lengths = paged(k.half(), v.half())
    out = marked(len(q), q.shape[2], 512)
    lse = marked(len(q), q.shape[2], dtype=torch.float32)
    scratch = marked(*lse.shape, 1, 513, dtype=torch.float32)
    tensors = q[:, 0].half(), cache, cache[..., :512], out, lse, table, lengths, scratch
    decode_attention_fwd(*tensors, 1, 0.125, 16, is_mla=True)
    return out[:, None], lse[..., None]


def vllm_fa3(entry, q, k, v, causal=False, scale=None, window=(-1, -1), sinks=None, unused=0.0, **more):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    more |= {"max_seqlen_q": q.shape[1], "cu_seqlens_q": starts(q), "max_seqlen_k": k.shape[1]}
    if entry == "mla":
        q, k, v = as_latent(q, k, v)
        more["q_v"] = q[..., :512].flatten(0, 1)
        q = q[..., 512:]
        k = k[..., 512:]
    if entry == "varlen":
        more["cu_seqlens_k"] = starts(k)
        k = k.flatten(0, 1)
        v = v.flatten(0, 1)
    else:
        k, v, more["block_table"], more["seqused_k"] = paged(k, v, 64 if entry == "mla" else 256, unused)
    more["s_aux"] = None if sinks is None else sinks.to(q.dtype)
    options = {"softmax_scale": scale, "causal": causal, "window_size": window, "return_softmax_lse": True}
    out, lse = flash_attn_varlen_func(q.flatten(0, 1), k, v, fa_version=3, **options, **more)
    return unpacked(q, out, lse)


def flashmla(q, k, v, causal=False, scale=0.125, unused=0.0):
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    q, k, v = as_latent(q, k, v)
    cache, _, table, lengths = paged(k, v, 64, unused)
    return flash_mla_with_kvcache(q, cache, table, lengths, 512, get_mla_metadata()[0], None, scale, causal)


def flashmla_sparse(q, k, v, scale=0.125):
    """Every query lists every key. The kernel wants 64 heads, lists in steps of 128, and a cache that is not empty."""
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    queries, cache, _ = as_latent(q[:, :, :1].repeat(1, 1, 64, 1), k, v)
    listed = F.pad(torch.arange(k.shape[1]), (0, 128 - k.shape[1]), value=-1).int().cuda().repeat(q.shape[1], 1, 1)
    out, _, lse = flash_mla_sparse_fwd(queries[0], F.pad(cache[0], (0, 0, 0, 0, 0, 1)), listed, scale)
    return out[None], lse.T[None]


def vllm_merge_of_empty_states(module, q, k, v):
    state = torch.zeros_like(q[0]).half(), torch.full(q.shape[2:0:-1], -math.inf, device=DEVICE)
    out, lse = map(torch.ones_like, state)
    importlib.import_module(f"vllm.{module}").merge_attn_states(out, *state, *state, output_lse=lse)
    return out[None], lse[None]


def sglang_extend(q, k, v, causal=False, scale=None, window=(-1, -1), mask=None, **more):
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    batch, queries, heads, _ = q.shape
    earlier = k.shape[1] - q.shape[1]
    own, cached = (
        [x[:, part].half().flatten(0, 1).contiguous() for x in (k, v)] for part in (slice(earlier, None), slice(None))
    )
    slots = F.pad((torch.arange(earlier) + k.shape[1] * torch.arange(batch)[:, None]).flatten(), (0, 1)).to(DEVICE)
    out = marked(batch * queries, heads, v.shape[3])
    lse = marked(batch * queries, heads, dtype=torch.float32)
    more |= {"custom_mask": None if mask is None else mask.flatten(), "is_causal": causal, "max_len_extend": queries}
    more["mask_indptr"] = None if mask is None else starts(q).long() * k.shape[1]
    more |= {"k_scale": 1.0, "v_scale": 1.0, "sm_scale": scale, "sliding_window_size": window[0], "lse_extend": lse}
    extend_attention_fwd(
        q.half().flatten(0, 1), *own, out, *cached, starts(q).long(), starts(k[:, :earlier]), slots, **more
    )
    return out.unflatten(0, (batch, queries)), lse.unflatten(0, (batch, queries)).mT


def sglang_decode(mla, q, k, v, sinks=None):
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    q, k, v = as_latent(q, k, v) if mla else (q, k, v)
    batch, _, heads, d = q.shape
    keys, values, _, lengths = paged(k.half(), v.half())
    slots = (torch.arange(k.shape[1]) + 256 * torch.arange(batch)[:, None]).to(DEVICE)
    slots = F.pad(slots.flatten(), (0, 1))  # with a spare, so that the list is never empty
    out = marked(batch, heads, v.shape[3])
    lse = marked(batch, heads, dtype=torch.float32)
    scratch = (marked(batch, heads, 8, *last, dtype=torch.float32) for last in ([v.shape[3]], []))
    tensors = halved(q)[:, 0], keys.flatten(0, 1), values.flatten(0, 1), out, starts(k), slots, *scratch
    decode_attention_fwd(
        *tensors, torch.ones_like(lengths), 8, d**-0.5, 1.0, 1.0, sinks=sinks, has_mla=mla, lse_out=lse
    )
    return out[:, None], lse[..., None]


def sglang_merge_of_empty_states(q, k, v):
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    state = torch.zeros_like(q[0]).half(), torch.full(q.shape[1:3], -math.inf, device=DEVICE)
    out, lse = merge_state_triton(*state, *state)
    return out[None], lse.T[None]


def sglang_prefill(q, k, v):
    from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd

    out = marked(*q.flatten(0, 1).shape)
    offsets = starts(q)
    context_attention_fwd(
        *(halved(x).flatten(0, 1) for x in (q, k, v)), out, offsets, offsets.diff(), q.shape[1], False
    )
    return out.view(q.shape), None
