"""Decode attention over a paged KV cache, as an engine does it: split each request's keys, and merge the splits."""

import torch
from torch import Tensor


def _split_state(q: Tensor, k: Tensor, v: Tensor, owned: Tensor) -> tuple[Tensor, Tensor]:
    """q is [B, Hkv, group, D]; k and v are [B, keys, Hkv, D]; `owned` is [B, keys]."""
    logits = torch.einsum("bhgd,bkhd->bhgk", q, k).masked_fill(~owned[:, None, None], -torch.inf)
    # The rest of a last page holds what an earlier request left there, and 0 x NaN is NaN.
    v = v.where(owned[..., None, None], 0)
    weights = logits.softmax(3).where(owned.any(1).view(-1, 1, 1, 1), 0)
    return torch.einsum("bhgk,bkhd->bhgd", weights, v), logits.logsumexp(3)


def decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, kv_lens: Tensor, scale: float, splits: int
) -> tuple[Tensor, Tensor]:
    """q is [B, Hq, D]; the caches are [pages, page, Hkv, D]. Returns out as [B, Hq, Dv], and lse as [B, Hq]."""
    _, page, kv_heads, _ = k_cache.shape
    grouped = q.float().unflatten(1, (kv_heads, -1)) * scale
    states = []
    for columns in torch.arange(block_table.shape[1]).chunk(splits):
        k, v = (cache[block_table[:, columns]].flatten(1, 2).float() for cache in (k_cache, v_cache))
        keys = (columns[:, None] * page + torch.arange(page)).flatten()
        states.append(_split_state(grouped, k, v, keys < kv_lens[:, None]))
    outs, lses = map(torch.stack, zip(*states, strict=True))
    # A request that only pads the batch has no keys, so every LSE is -inf and its output is NaN. The engine never
    # reads those rows: this is the deviation in expectations.toml.
    out = (lses.softmax(0)[..., None] * outs).sum(0)
    return out.flatten(1, 2).to(q.dtype), lses.logsumexp(0).flatten(1)
