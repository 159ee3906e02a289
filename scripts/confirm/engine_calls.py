"""The serving engines' Triton kernels, called as in calls.py. Each request owns a row of 16 pages of 16 keys."""

import math
import os

import torch
import torch.nn.functional as F

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off


def paged(k, v):
    """The two caches, the block table and the lengths."""
    caches = (F.pad(x.half(), (0, 0, 0, 0, 0, 256 - x.shape[1])).view(-1, 16, *x.shape[2:]) for x in (k, v))
    table = torch.arange(16 * len(k), dtype=torch.int32, device=k.device).view(-1, 16)
    return *caches, table, table.new_full((len(k),), k.shape[1])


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

    (batch, queries, heads, d), (keys, values, table, lengths) = q.shape, paged(k, v)
    if split:
        rows = batch * queries, heads, 16
        more |= {"seq_threshold_3D": 64, "num_par_softmax_segments": 16}
        more |= {f"softmax_segm_{name}": marked(*rows, dtype=torch.float32) for name in ("max", "expsum")}
        more["softmax_segm_output"] = marked(*rows, d, dtype=torch.float32)
    out, sizes = marked(batch * queries, heads, d), (starts(q), queries, lengths, k.shape[1])
    options = scale or d**-0.5, causal, window, table, 0, None, None, None
    unified_attention(halved(q).flatten(0, 1), keys, values, out, *sizes, *options, **more)
    return out.view(q.shape), None


def vllm_mla(q, k, v):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    q, k, v = as_latent(q, k, v)
    cache, _, table, lengths = paged(k, v)
    out, lse = marked(len(q), q.shape[2], 512), marked(len(q), q.shape[2], dtype=torch.float32)
    scratch = marked(*lse.shape, 1, 513, dtype=torch.float32)
    tensors = q[:, 0].half(), cache, cache[..., :512], out, lse, table, lengths, scratch
    decode_attention_fwd(*tensors, 1, 0.125, 16, is_mla=True)
    return out[:, None], lse[..., None]


def sglang_decode(mla, q, k, v, sinks=None):
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    q, k, v = as_latent(q, k, v) if mla else (q, k, v)
    (batch, _, heads, d), (keys, values, _, lengths) = q.shape, paged(k, v)
    slots = (torch.arange(k.shape[1]) + 256 * torch.arange(batch)[:, None]).to(DEVICE)
    slots = F.pad(slots.flatten(), (0, 1))  # with a spare, so that the list is never empty
    out, lse = marked(batch, heads, v.shape[3]), marked(batch, heads, dtype=torch.float32)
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

    out, offsets = marked(*q.flatten(0, 1).shape), starts(q)
    context_attention_fwd(
        *(halved(x).flatten(0, 1) for x in (q, k, v)), out, offsets, offsets.diff(), q.shape[1], False
    )
    return out.view(q.shape), None
