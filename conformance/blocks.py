"""`Block`: the unit that the oracle works in, and products that keep the GQA group an axis rather than a copy."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Block:
    """Some queries against every key that they may see. Its tensors broadcast to [B, Hq, rows, keys]."""

    rows: slice
    keys: slice
    position: Tensor  # of each query among the keys: [rows, 1]
    shift: int = 0  # from a query's index in its sequence to its position
    visible: Tensor | None = None  # None when all are
    logits: Tensor = field(init=False)
    probs: Tensor = field(init=False)
    out: Tensor = field(init=False)
    lse: Tensor = field(init=False)
    gain: Tensor | None = None  # a factor on each probability
    saved: dict[Any, Tensor] = field(default_factory=dict)  # what features keep for the backward pass

    @property
    def weights(self) -> Tensor:
        """Of the values, in the output."""
        return self.probs if self.gain is None else self.probs * self.gain

    def crop(self, x: Tensor) -> Tensor:
        """This block's share of a 4-D mask or bias, leaving alone the axes that broadcast."""
        rows = self.rows if x.shape[2] > 1 else slice(None)
        keys = self.keys if x.shape[3] > 1 else slice(None)
        return x[:, :, rows, keys]


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[B, Hq, rows, n] as [B, Hkv, group x rows, n]."""
    batch, heads, rows, width = x.shape
    return x if heads == kv_heads else x.reshape(batch, kv_heads, heads // kv_heads * rows, width)


def per_query(x: Tensor, of_keys: Tensor) -> Tensor:
    """x @ of_keys, where each query head of x meets its own KV head."""
    product = _grouped(x, of_keys.shape[1]) @ of_keys
    return product if x.shape[1] == of_keys.shape[1] else product.view(*x.shape[:3], of_keys.shape[3])


def add_per_key(total: Tensor, scores: Tensor, of_queries: Tensor, scale: float = 1.0) -> None:
    """total += scale * scores.mT @ of_queries, summed over each group, without storing the product."""
    kv_heads = total.shape[1]
    scores = _grouped(scores, kv_heads).flatten(0, 1)
    of_queries = _grouped(of_queries, kv_heads).flatten(0, 1)
    total.view(len(scores), *total.shape[2:]).baddbmm_(scores.mT, of_queries, alpha=scale)


def sum_groups(x: Tensor, kv_heads: int) -> Tensor:
    """[B, Hq, ...] to [B, Hkv, ...]."""
    return x if x.shape[1] == kv_heads else x.unflatten(1, (kv_heads, -1)).sum(2)


def share(part: Tensor, whole: Tensor) -> Tensor:
    """exp(part - whole) for two LSEs, and 0 where both are -inf."""
    return (part - whole.masked_fill(whole == -math.inf, 0)).exp()
