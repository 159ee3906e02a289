"""One row of the output, looked at closely: whether rounding can explain its error, and which keys are to blame."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.measure.budget import ROW_LIMITS, Budget
from attn_conformance.measure.expected import Expected, Reference
from attn_conformance.rounding import Arithmetic, g

# Finer than this, equal logits are equal in float32 too.
_SAME_LOGIT = 2.0**-22
_RUNS = (16, 128, 1024, 8192)  # of keys, whose partial output a split kernel may round
_MOST_RUNS = 512
DEVIATIONS = ROW_LIMITS["out"]


def alike(logarithms: Tensor, u: float) -> Iterator[Tensor]:
    """Ways to number the terms of a sum, in which those with nearly the same value share a number."""
    finite = logarithms.nan_to_num(0, 0, 0)
    return ((finite / width).floor().unique(return_inverse=True)[1] for width in (u / 2, u / 32, _SAME_LOGIT))


def runs(terms: Tensor) -> Iterator[Tensor]:
    return (terms // n for n in _RUNS)


def summed_by(sets: Tensor, errors: Tensor) -> Tensor:
    """The norm of a sum of errors that line up within each set, and are independent between sets."""
    return torch.zeros_like(errors).index_add_(0, sets, errors).norm()


class Row:
    """`token` and `head` are within the section, and the row has keys."""

    def __init__(self, expected: Expected, token: int, head: int) -> None:
        section = expected.section
        group = expected.problem.group
        sequence, query = section.place("out", int(section.in_problem("out", torch.tensor(token))))
        own = section.kv_heads[head // group :][:1]
        (self.attention,) = Expected(
            replace(section, sequences=range(sequence, sequence + 1), kv_heads=own, only=query)
        ).attentions
        (self.block,) = self.attention.blocks()
        self._head = (0, head % group, 0)
        self.probs, self.out = self.block.probs[self._head], self.block.out[self._head]
        self.values = self.attention.v[0, 0, self.block.keys].nan_to_num(0, 0, 0)
        if self.block.gain is not None:
            self.values = self.values * self.block.gain.expand_as(self.block.probs)[self._head][:, None]

    @staticmethod
    def least_allowance(reference: Reference) -> Tensor:
        """For every row, what `allowance` is at the least. It needs no pass over the keys."""
        u = reference.arithmetic.u
        size = torch.linalg.vector_norm(reference.right["out"], dim=-1, keepdim=True)
        return (1.5 * (reference.budget["lse"] + u)).clamp_(min=3 * u) * size

    def allowance(self, arithmetic: Arithmetic) -> float:
        """The largest norm of the error that rounding explains, whatever the data.

        Keys with one logit round alike, and so do the keys of one split. Errors are independent only between such sets.
        """
        block = self.block
        keys = len(self.probs)
        budget = Budget(self.attention, arithmetic, 1, {"lse": block.lse})
        relative, of_sum = (x[self._head].double() for x in budget.probability_errors(block))
        if of_sum > 1:  # the model is of the first order
            return math.inf
        flushed = budget.underflow(block, block.probs)[self._head] if arithmetic.flush else 0
        terms = (self.probs * relative + flushed)[:, None] * self.values
        sets = *alike(block.logits[self._head], arithmetic.u), *runs(torch.arange(keys, device=terms.device))
        spread = max(terms.norm(), *(summed_by(each, terms) for each in sets))
        sizes = self.values.abs()
        sums = g(keys) * (self.probs @ sizes).norm() + arithmetic.eta * (1 + sizes.sum(0)).norm()
        sums += arithmetic.out_floor * math.sqrt(len(self.out))
        if arithmetic.us:  # dequantising can shrink all the keys alike, which acts as another scale
            tilt = self.probs * block.logits[self._head].nan_to_num(0, 0, 0)
            sums += arithmetic.us * (tilt @ (self.values - self.out)).norm()
        whole = 1.5 * (of_sum + arithmetic.u + budget.g(keys)) * self.out.norm()
        return float(DEVIATIONS * spread + sums + whole)

    def misweighted(self, got: Tensor) -> tuple[range, float] | None:
        """The run of keys whose weight, times some factor, gives nearly all of the error; and that factor."""
        error = got.double() - self.out
        keys = self.block.keys
        if len(error) < 32 or not error.isfinite().all():  # with few columns, some run would fit by chance
            return None
        step = 16
        while len(self.probs) > step * _MOST_RUNS:
            step *= 2
        ends = torch.arange(keys.start // step * step, keys.stop + step, step, device=error.device).clamp_(
            keys.start, keys.stop
        )
        moves = self.probs[:, None] * torch.cat([self.values - self.out, torch.ones_like(self.probs)[:, None]], 1)
        sums = torch.nn.functional.pad(moves.cumsum(0), (0, 0, 1, 0))[ends - keys.start]
        along = sums[:, :-1] @ error
        products = sums[:, :-1] @ sums[:, :-1].T
        squares = products.diag() + products.diag()[:, None] - 2 * products
        explained = ((along - along[:, None]) ** 2 / squares).masked_fill_(squares <= 1e-9 * squares.max(), 0).triu_(1)
        # A run at one end and all the other keys tell the same story, so the shorter is named.
        explained *= 1 - 1e-6 * (ends - ends[:, None]) / len(self.probs)
        first, last = divmod(int(explained.argmax()), len(ends))
        if not explained[first, last] > 0.9 * error.square().sum():
            return None
        amount = (along[last] - along[first]) / squares[first, last]
        return range(int(ends[first]), int(ends[last])), float(
            1 + amount / (1 - amount * (sums[last, -1] - sums[first, -1]))
        )
