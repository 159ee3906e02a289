"""Tells attn-conformance how to call an attention kernel on a paged KV cache.

Run it with `--profile gate` while you work and on pull requests, and with `--profile standard` for nights and releases.
"""

import torch
from torch import Tensor

from attn_conformance import kernel, reference_attention


# The keywords that the function names are the features that get tested. Others that it may name:
# window, softcap, alibi_slopes, sinks, max_seqlen_q, max_seqlen_k.
# If it takes only some shapes, say so, and the cases are fitted to them: head_dims=(128,), heads=((32, 8),).
@kernel(name="mine", layout="paged", page_sizes=(1, 16, 256), dtypes=("bf16", "fp16"))
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """q is [Tq, Hq, D]; k and v are [pages, page, Hkv, D]. Returns out, shaped like q, and lse as [Hq, Tq]."""
    # Replace this body with your kernel. If it has no LSE, return out alone.
    states = []
    for qs, pages, length in zip(q.split(cu_seqlens_q.diff().tolist()), block_table, kv_lens.tolist(), strict=True):
        ks, vs = (cache[pages].flatten(0, 1)[None, :length] for cache in (k, v))
        states.append(reference_attention(qs[None], ks, vs, scale=scale, causal=causal))
    return torch.cat([out[0] for out, _ in states]).to(q.dtype), torch.cat([lse[0] for _, lse in states], 1).float()
