"""One row of the output under `precision="int8"`: limits on its error that hold for any data.

The element rule says little there, since it lets every rounding line up. These limits take errors to line up only
between terms that are alike. One holds the norm of the error, and the other the error's share along the right row.
"""

import math

import torch
from torch import Tensor

from attn_conformance.measure.expected import Expected
from attn_conformance.measure.int8_budget import Int8Errors
from attn_conformance.measure.output_rows import DEVIATIONS, OutputRow, alike, deviation_of, runs
from attn_conformance.rounding import FP8_ROUNDOFF, Arithmetic

_DEVIATIONS_ALONG = 4.0  # one number strays further than a norm does
_LARGEST_LOGIT_ERROR = 0.5  # the model is of the first order
_FP8_SPREAD = FP8_ROUNDOFF / math.sqrt(3)
_MANTISSAS = 64  # values whose mantissas lie in the same one of so many parts round alike


class Int8Row(OutputRow):
    def __init__(self, expected: Expected, token: int, head: int) -> None:
        super().__init__(expected, token, head)
        errors = Int8Errors(self.attention, self.own.largest_queries[0])
        self.q = self.attention.q[self.index]
        self.keys = [k[0, 0, self.block.keys] for k in errors.keys]
        self.of_q = float(errors.of_q[self.index])
        self.of_k = float(errors.of_k)
        self.least_v = float(errors.least_v)
        self.scale = abs(self.attention.scale)

    def allowance(self, arithmetic: Arithmetic) -> float:
        return super().allowance(arithmetic.without_int8()) + self._limit(arithmetic, None)

    def factor_allowance(self, arithmetic: Arithmetic) -> float:
        """How far from 1 rounding can put the factor that best turns the right row into the kernel's."""
        size = float(self.out.norm())
        if not size:
            return math.inf
        # The roundings of the dtype, as if they all lined up: P, V, the sum of weights and the output.
        of_the_dtype = 4 * arithmetic.u + 2 * arithmetic.stored
        underflow = arithmetic.eta * (1 + arithmetic.largest_code) * math.sqrt(len(self.out))
        return of_the_dtype + (self._limit(arithmetic, self.out / size) + underflow) / size

    def _limit(self, arithmetic: Arithmetic, direction: Tensor | None) -> float:
        """On the error's norm, or on its share along a direction."""
        largest_key = max(float(k.norm(dim=1).max()) for k in self.keys)
        logit_error = self.scale * math.hypot(self.of_k * float(self.q.norm()), self.of_q * largest_key)
        if logit_error > _LARGEST_LOGIT_ERROR:
            return math.inf

        def seen(x: Tensor) -> Tensor:
            return x if direction is None else (x @ direction)[..., None]

        values = seen(self.values)
        out = seen(self.out)
        moves = self.probs[:, None] * (values - out)  # of the output, for each unit that a key's logit gains
        same_logits = [*alike(self.block.logits[self.index], FP8_ROUNDOFF)]
        of_logits = math.hypot(self._of_q(moves), self._of_k(moves, same_logits)) * math.exp(logit_error)

        least_p = arithmetic.flush * max(float(self.probs.max()), 1 - float(self.probs.sum()))
        weight_errors = (_FP8_SPREAD * self.probs + self.probs.clamp(max=least_p) / math.sqrt(3))[:, None]
        # The sum that normalises the row may be of the rounded weights, or of the others.
        of_p = max(deviation_of(weight_errors * x, same_logits) for x in (values, values - out))
        of_v = _FP8_SPREAD * float(seen(self._by_mantissa()).norm())
        of_v += self.least_v * float(self.probs.norm()) * math.sqrt(values.shape[1])

        # What is too small for a code is lost whole, and always in the same direction.
        lost = ((self.probs * (self.probs <= least_p)) @ values).norm()
        lost += seen(self.probs @ (self.values * (self.values.abs() <= self.least_v))).norm()
        lost += self.scale * max((self._lost_dots(k) @ moves).norm() for k in self.keys)
        second_order = logit_error**2 / 2 * out.norm()
        deviations = DEVIATIONS if direction is None else _DEVIATIONS_ALONG
        scattered = deviations * math.hypot(of_logits, of_p, of_v)
        # Where the logits are few, the weights cannot stray by that many deviations.
        most_of_p = max(_at_most(weight_errors * x, same_logits[1]) for x in (values, values - out)) * math.sqrt(3)
        bounded = deviations * math.hypot(of_logits, of_v) + most_of_p
        return min(scattered, bounded) + float(lost + second_order)

    def _of_q(self, moves: Tensor) -> float:
        """Each element of Q has one error for all the keys, and equal elements have the same."""
        _, equal = self.q.unique(return_inverse=True)
        return self.scale * self.of_q * max(deviation_of(k.T @ moves, [equal]) for k in self.keys)

    def _of_k(self, moves: Tensor, same_logits: list[Tensor]) -> float:
        """Equal keys round alike, and so does a flat channel within one block."""
        size_of_q = max(float(self.q.norm()), float(self.q.sum().abs()) / DEVIATIONS)
        neighbours = runs(torch.arange(len(moves), device=moves.device))
        return self.scale * self.of_k * size_of_q * deviation_of(moves, [*same_logits, *neighbours])

    def _by_mantissa(self) -> Tensor:
        """The output, split by the mantissa of the values that make it up."""
        parts = ((self.values.frexp().mantissa.abs() - 0.5) * 2 * _MANTISSAS).long().clamp_(0, _MANTISSAS - 1)
        split = self.values.new_zeros(_MANTISSAS, self.values.shape[1])
        return split.scatter_add_(0, parts, self.probs[:, None] * self.values)

    def _lost_dots(self, k: Tensor) -> Tensor:
        return k @ (self.q * (self.q.abs() <= self.of_q)) + (k * (k.abs() <= self.of_k)) @ self.q


def _at_most(errors: Tensor, sets: Tensor) -> float:
    """If the errors of every set lined up."""
    return float(torch.zeros_like(errors).index_add_(0, sets, errors).norm(dim=1).sum())
