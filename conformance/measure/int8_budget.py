"""What `precision="int8"` adds to the budget: Q and K in 8 bits by blocks, and P and V in fp8. See docs/budget.md."""

from torch import Tensor

from attn_conformance.attention import Attention
from attn_conformance.blocks import Block, per_query
from attn_conformance.rounding import FP8_ROUNDOFF, Terms

_HALF_STEP = 1 / 254  # of a block's largest magnitude
_LEAST_V = 2.0**-12  # what underflow in fp8 can take from an element of V, as a share of the largest


def largest(x: Tensor) -> Tensor:
    """The largest magnitude in each head of [B, H, S, D], as [B, H, 1, 1]."""
    if not x.numel():
        return x.new_zeros(*x.shape[:2], 1, 1)
    return x.abs().amax((2, 3), keepdim=True)


class Int8Errors:
    """The most that rounding moves an element. A block lies within one head of one sequence, and may be all of it."""

    def __init__(self, attention: Attention, largest_q: Tensor | None = None) -> None:
        """`largest_q` counts the queries that `attention` leaves out."""
        self.attention = attention
        k = attention.k.nan_to_num(0, 0, 0)
        self.keys = (k, k - k.mean(2, keepdim=True))  # as they are, and smoothed
        own = largest(attention.q)
        self.of_q = _HALF_STEP * (own if largest_q is None else own.maximum(largest_q))
        self.of_k = _HALF_STEP * largest(self.keys[0]).maximum(largest(self.keys[1]))
        self.least_v = _LEAST_V * largest(attention.v.nan_to_num(0, 0, 0))


class Int8Terms:
    """The same, raised to a budget's power."""

    def __init__(self, errors: Int8Errors, terms: Terms) -> None:
        attention = errors.attention
        group = attention.q.shape[1] // attention.k.shape[1]
        self._attention = attention
        self._terms = terms
        self._s = abs(attention.scale) ** terms.power
        self.of_q = terms.size(errors.of_q)
        self.of_k = terms.size(errors.of_k).repeat_interleave(group, 1)
        # The sizes of Q and K once they are rounded.
        self.q = terms.size(attention.q) + self.of_q
        self.k = terms.size(errors.keys[0]).maximum(terms.size(errors.keys[1])) + terms.size(errors.of_k)
        self._sums_of_k = self.k.sum(3)[:, :, None].repeat_interleave(group, 1)
        self.of_p = terms.spread(FP8_ROUNDOFF)
        self.of_v = self.of_p * terms.size(attention.v) + terms.size(errors.least_v)

    def of_logits(self, block: Block) -> Tensor:
        sums_of_q = self.q[:, :, block.rows].sum(3, keepdim=True)
        return self._s * (self.of_q * self._sums_of_k[..., block.keys] + self.of_k * sums_of_q)

    def of_lse(self, block: Block) -> Tensor:
        """All the keys of a row meet the same rounded Q, so this share of the error does not average out."""
        mean_key = per_query(block.probs, self._attention.k[:, :, block.keys])
        return self._s * self.of_q * self._terms.size(mean_key).sum(3, keepdim=True)
