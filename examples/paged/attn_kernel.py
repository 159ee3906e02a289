"""Tells attn-conformance how to call the paged decode kernel beside this file."""

from paged_decode import decode
from torch import Tensor

from attn_conformance import kernel


# It names neither cu_seqlens_q nor max_seqlen_q, so it is given one query for each request.
@kernel(name="paged-decode", layout="paged", device="cpu", dtypes=("bf16", "fp16"))
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    causal: bool,  # a lone query sits on the last key, where this hides nothing
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    out, lse = decode(q, k, v, block_table, kv_lens, scale, splits or 4)
    return out, lse.T
