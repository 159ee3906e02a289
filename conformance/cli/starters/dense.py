"""Tells attn-conformance how to call a dense attention kernel.

Run it with `--profile gate` while you work and on pull requests, and with `--profile standard` for nights and releases.
"""

from torch import Tensor

from attn_conformance import kernel, reference_attention


# The keywords that the function names are the features that get tested. Others that it may name:
# softcap, mask, bias, alibi_slopes, sinks. Other options: layout="bhsd", align="tl", lse_base="2", head_dims=(64, 128).
# If it takes only some shapes, say so, and the cases are fitted to them: heads=((32, 8),), length_multiple=128,
# max_length=4096, self_attention=True, always_causal=True.
@kernel(name="mine", dtypes=("bf16", "fp16"), backward=True)
def attend(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, window: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor]:
    """q is [B, Sq, Hq, D]; k and v are [B, Sk, Hkv, D]. Returns out, shaped like q, and lse as [B, Hq, Sq]."""
    # Replace this call with your kernel. If it has no LSE, return out alone.
    out, lse = reference_attention(q, k, v, scale=scale, causal=causal, window=window)
    return out.to(q.dtype), lse.float()
