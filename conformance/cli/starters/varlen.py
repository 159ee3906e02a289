"""Tells attn-conformance how to call an attention kernel on packed sequences.

Run it with `--profile gate` while you work and on pull requests, and with `--profile standard` for nights and releases.
"""

import torch
from torch import Tensor

from attn_conformance import kernel, reference_attention


# The keywords that the function names are the features that get tested. Others that it may name:
# window, softcap, alibi_slopes, sinks, max_seqlen_q, max_seqlen_k.
# If it takes only some shapes, say so, and the cases are fitted to them: head_dims=(128,), heads=((32, 8),).
@kernel(name="mine", layout="varlen", dtypes=("bf16", "fp16"), backward=True)
def attend(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """q is [Tq, Hq, D]; k and v are [Tk, Hkv, D]. Returns out, shaped like q, and lse as [Hq, Tq]."""
    # Replace this body with your kernel. If it has no LSE, return out alone.
    q_lens = cu_seqlens_q.diff().tolist()
    kv_lens = cu_seqlens_k.diff().tolist()
    states = [
        reference_attention(qs[None], ks[None], vs[None], scale=scale, causal=causal)
        for qs, ks, vs in zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True)
    ]
    return torch.cat([out[0] for out, _ in states]).to(q.dtype), torch.cat([lse[0] for _, lse in states], 1).float()
