"""Triton's fused-attention tutorial. Save its 06-fused-attention.py beside this file, as fused_attention.py."""

from fused_attention import attention

from attn_conformance import kernel

TILES = {"length_multiple": 128, "self_attention": True, "gqa": False}


@kernel(name="tutorial", device="cuda", layout="bhsd", dtypes="fp16", head_dims=(64, 128), backward=True, **TILES)
def attend(q, k, v, *, scale, causal):
    return attention(q.contiguous(), k.contiguous(), v.contiguous(), causal, scale, False)
