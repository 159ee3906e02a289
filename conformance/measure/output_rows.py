"""One row of the output, looked at closely: whether rounding can explain its error, and which keys are to blame."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.measure.budget import ROW_LIMITS, Budget
from attn_conformance.measure.expected import Expected, Reference
from attn_conformance.rounding import FP8_ROUNDOFF, Arithmetic, g

# Finer than this, equal logits are equal in float32 too.
_SAME_LOGIT = 2.0**-22
_RUNS = (16, 128, 1024, 8192)  # of keys, whose partial output a split kernel may round
_MOST_RUNS = 512
_FEWEST_COLUMNS = 32  # with fewer, some run of keys would explain any error by chance
_LARGE_LOGIT = 64  # bf16 can put it off by a quarter
DEVIATIONS = ROW_LIMITS["out"]


def alike(logarithms: Tensor, u: float) -> Iterator[Tensor]:
    """Ways to number the terms of a sum, in which those with nearly the same value share a number."""
    finite = logarithms.nan_to_num(0, 0, 0)
    for width in (u / 2, u / 32, _SAME_LOGIT):
        _, numbers = (finite / width).floor().unique(return_inverse=True)
        yield numbers


def runs(terms: Tensor) -> Iterator[Tensor]:
    """Ways to number them in which neighbours share a number."""
    return (terms // length for length in _RUNS)


def summed_by(sets: Tensor, errors: Tensor) -> Tensor:
    """The norm of a sum of errors that line up within each set, and are independent between sets."""
    return torch.zeros_like(errors).index_add_(0, sets, errors).norm()


def deviation_of(errors: Tensor, ways: list[Tensor]) -> float:
    """The largest of those norms."""
    return float(max(errors.norm(), *(summed_by(sets, errors) for sets in ways)))


class OutputRow:
    """`token` and `head` are within the section, and the row has keys."""

    def __init__(self, expected: Expected, token: int, head: int) -> None:
        section = expected.section
        kv_head, member = divmod(head, expected.problem.group)
        sequence, query = section.place_of_own("out", token)
        own = replace(
            section,
            sequences=range(sequence, sequence + 1),
            kv_heads=section.kv_heads[kv_head : kv_head + 1],
            only=query,
        )
        self.own = Expected(own)
        (self.attention,) = self.own.attentions
        (self.block,) = self.attention.blocks()
        self.index = (0, member, 0)  # of the row in the block
        self.probs = self.block.probs[self.index]
        self.out = self.block.out[self.index]
        self.values = self.attention.v[0, 0, self.block.keys].nan_to_num(0, 0, 0)
        if self.block.gain is not None:
            gain = self.block.gain.expand_as(self.block.probs)[self.index]
            self.values = self.values * gain[:, None]

    @staticmethod
    def least_allowance(reference: Reference) -> Tensor:
        """For every row, what `allowance` is at the least. It needs no pass over the keys."""
        u = reference.arithmetic.u
        size = torch.linalg.vector_norm(reference.right["out"], dim=-1, keepdim=True)
        if reference.arithmetic.int8:  # the budget of the LSE says little under this, or under the next
            return FP8_ROUNDOFF * size
        if reference.arithmetic.stored:
            return 3 * u * size
        return (1.5 * (reference.budget["lse"] + u)).clamp_(min=3 * u) * size

    def allowance(self, arithmetic: Arithmetic) -> float:
        """The largest norm of the error that rounding explains, whatever the data.

        Keys with one logit round alike, and so do the keys of one split. Errors are independent only between such sets.
        """
        block = self.block
        keys = len(self.probs)
        logits = block.logits[self.index]
        budget = Budget(self.attention, replace(arithmetic, stored=0.0), power=1, right={"lse": block.lse})
        exp_errors, lse_errors = budget.probability_errors(block)
        exp_error = exp_errors[self.index].double()
        lse_error = lse_errors[self.index].double()
        if lse_error > 1:  # the model is of the first order
            return math.inf

        # What averages out: each weight's own error.
        flushed = budget.underflow(block, block.probs)[self.index] if arithmetic.flush else 0
        terms = (self.probs * exp_error + flushed)[:, None] * self.values
        ways = [*alike(logits, arithmetic.u), *runs(torch.arange(keys, device=terms.device))]
        deviation = deviation_of(terms, ways)
        if arithmetic.stored:
            deviation = math.hypot(deviation, arithmetic.stored * self._deviation_of_decoding(ways))

        # What does not: float32 sums, underflow, and a factor on the whole row.
        sizes = self.values.abs()
        fixed = g(keys) * (self.probs @ sizes).norm()
        fixed += arithmetic.eta * (1 + sizes.sum(0)).norm()
        fixed += arithmetic.out_floor * math.sqrt(len(self.out))
        if arithmetic.largest_code:
            underflow = budget.underflow_of_codes(block, block.probs, budget.underflow(block, block.probs))
            fixed += underflow[self.index].squeeze() * math.sqrt(len(self.out))
        narrow = arithmetic.us + arithmetic.stored
        if narrow:  # dequantising can shrink all the keys alike, which acts as another scale
            tilt = self.probs * logits.nan_to_num(0, 0, 0)
            fixed += narrow * (tilt @ (self.values - self.out)).norm()
        whole_row = 1.5 * (lse_error + arithmetic.u + arithmetic.stored + budget.g(keys)) * self.out.norm()
        return float(DEVIATIONS * deviation + fixed + whole_row)

    def _deviation_of_decoding(self, ways: list[Tensor]) -> float:
        """For each unit that rounding takes from a stored format's scales, and again from its values."""
        attention = self.attention
        products = attention.scale * attention.q[self.index] * attention.k[0, 0, self.block.keys].nan_to_num(0, 0, 0)
        # A scale's error is shared by its whole key, and so is that of equal values.
        of_logits = torch.hypot(products.norm(dim=1), products.sum(1))
        if of_logits.max() > _LARGE_LOGIT:  # the model is of the first order
            return math.inf
        of_k = deviation_of((self.probs * of_logits)[:, None] * (self.values - self.out), ways)
        return math.hypot(of_k, deviation_of(self.probs[:, None] * self.values, ways))

    def misweighted(self, got: Tensor) -> tuple[range, float] | None:
        """The run of keys whose weight, times some factor, gives nearly all of the error; and that factor.

        More weight on a run moves the output along the sum of P (V - O) over that run. Prefix sums give that direction
        for every run at once, and the run is the one onto whose direction the error projects best.
        """
        error = got.double() - self.out
        if len(error) < _FEWEST_COLUMNS or not error.isfinite().all():
            return None
        ends = self._ends_of_runs()
        moves = self._before(ends, self.probs[:, None] * (self.values - self.out))
        weights = self._before(ends, self.probs[:, None])[:, 0]
        # In each matrix, entry [first, last] is for the keys from ends[first] up to ends[last].
        projections = moves @ error
        along = projections - projections[:, None]
        products = moves @ moves.T
        squares = products.diag() + products.diag()[:, None] - 2 * products
        explained = along**2 / squares
        explained.masked_fill_(squares <= 1e-9 * squares.max(), 0).triu_(1)
        # A run at one end and all the other keys tell the same story, so the shorter is named.
        explained *= 1 - 1e-6 * (ends - ends[:, None]) / len(self.probs)
        first, last = divmod(int(explained.argmax()), len(ends))
        if not explained[first, last] > 0.9 * error.square().sum():
            return None
        amount = along[first, last] / squares[first, last]
        # The sum that normalises the row has changed with the run's weight.
        factor = 1 + amount / (1 - amount * (weights[last] - weights[first]))
        return range(int(ends[first]), int(ends[last])), float(factor)

    def _ends_of_runs(self) -> Tensor:
        """The keys at which a tile could start or stop."""
        keys = self.block.keys
        step = 16
        while len(self.probs) > step * _MOST_RUNS:
            step *= 2
        ends = torch.arange(keys.start // step * step, keys.stop + step, step, device=self.probs.device)
        return ends.clamp_(keys.start, keys.stop)

    def _before(self, ends: Tensor, of_keys: Tensor) -> Tensor:
        """The sum of `of_keys`, which is [keys, n], over the keys before each end."""
        return torch.nn.functional.pad(of_keys.cumsum(0), (0, 0, 1, 0))[ends - self.block.keys.start]
