"""The gradients of keys, where a huge bias has made some rows lose their logits.

A mask of `finfo.min` or -1e9 gives a padded query that bias on every key. Adding it wipes out the dot products, and
taking the LSE then wipes out the number of keys, so right kernels give such a *lost row* any weight from 0 to 1 on each
key. The budget allows for that. But if a loss reaches the row, its share of dK and dV then widens the budget of every
key, and would hide most faults. So those two get a closer look, in two steps:

1. If they agree with one of the ways in which kernels round such rows, they are right to within an ordinary budget.
2. If not, a lost row can still move dK only along its own Q, and dV only along its own dO. An error in any other
   direction is a fault. Without one, they cannot be judged.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.attention import Attention
from attn_conformance.cases.problem import Results
from attn_conformance.measure import sharpness
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Reference
from attn_conformance.measure.misses import Measure, Miss, all_of, first_of
from attn_conformance.measure.sections import Batch
from attn_conformance.measure.sizes import norms
from attn_conformance.rounding import Terms

_SCORES_AT_A_TIME = 2**23
_ADVICE = "give those queries no gradient, or hide the keys with -inf or a boolean mask"


class _Way(NamedTuple):
    """How a kernel rounds a lost row."""

    logits: torch.dtype  # holds the sum of the dot product and the bias
    from_lse: bool = False  # its backward pass takes the weights from a float32 LSE, so they need not add up to 1


class _Sums(NamedTuple):
    """Of the gradients of keys, packed."""

    right: Results
    budget: Results


def measure(comparison: Comparison, names: tuple[str, ...], *, loss: str) -> Measure:
    """Holds the gradients for one loss to their budgets. `loss` is "dout" or "dlse", and the first name is dQ's."""
    names = tuple(name for name in names if name not in comparison.answer.placeholders)
    skips_idle = loss == "dout"  # `empty-grad` has those rows
    plain = all_of(*(comparison.live(name) if skips_idle else comparison.measure(name, None) for name in names))
    of_keys = tuple(name for name in names if not name.startswith("dq"))
    if plain.miss or not of_keys or comparison.problem.options.get("bias") is None:
        return plain
    upstream = comparison.section.cut("out", getattr(comparison.problem, loss))
    lost = comparison.lost_rows & upstream.any(2, keepdim=True)
    if not lost.any():
        return plain
    closer = _LostRows(comparison, lost=lost, names=of_keys, loss=loss).measure()
    return Measure(closer.miss, plain.ratio, sharpness={**plain.sharpness, **closer.sharpness}, doubt=closer.doubt)


class _LostRows:
    def __init__(self, comparison: Comparison, *, lost: Tensor, names: tuple[str, ...], loss: str) -> None:
        self.comparison = comparison
        self.section = comparison.section
        self.expected = comparison.expected
        self.names = names
        self.loss = loss
        self.count = int(lost.any(1).sum())
        # For each batch, as [B, H, rows, n].
        self.lost = [piece.transpose(1, 2) for piece in self.section.split("out", lost)]
        self.upstream = self.expected.wide("out", getattr(comparison.problem, loss))

    def measure(self) -> Measure:
        others = self._of_other_rows()
        for sums in self._candidates(others):
            if found := self._agreement(sums):
                return found
        if miss := first_of(self._stray(name, others) for name in self.names):
            return Measure(miss)
        return Measure(
            doubt=f"a huge bias wipes out the logits of {self.count:,} queries, and what those add to"
            f" {' and '.join(self.names)} could hide a fault; {_ADVICE}"
        )

    def _solve(self, attention: Attention, upstream: Tensor) -> Reference:
        dout = upstream
        dlse = None
        if self.loss == "dlse":
            dout = upstream.new_zeros(*upstream.shape[:3], attention.v.shape[3])
            dlse = upstream
        return self.expected.solve(self.comparison.arithmetic, attention, dout=dout, dlse=dlse)

    def _of_other_rows(self) -> _Sums:
        batches = zip(self.expected.attentions, self.upstream, self.lost, strict=True)
        solved = [self._solve(attention, upstream.masked_fill(lost, 0)) for attention, upstream, lost in batches]
        return self._packed([_Sums(each.right, each.budget) for each in solved])

    def _packed(self, of_batches: list[_Sums]) -> _Sums:
        right = {name: self.section.pack(name, [each.right[name] for each in of_batches]) for name in self.names}
        budget = {name: self.section.pack(name, [each.budget[name] for each in of_batches]) for name in self.names}
        return _Sums(right, budget)

    def _candidates(self, others: _Sums) -> Iterator[_Sums]:
        """The gradients under each way of rounding, the commonest first."""
        ways = [_Way(torch.float32), _Way(torch.float32, from_lse=True), _Way(torch.float64)]
        if self.comparison.arithmetic.narrow_q and self.comparison.problem.q.itemsize == 2:
            ways.append(_Way(self.comparison.problem.q.dtype))
        for way in ways:
            shares = self._packed([self._share(number, way) for number in range(len(self.section.batches))])
            right = {name: others.right[name] + shares.right[name] for name in self.names}
            budget = {name: others.budget[name] + shares.budget[name] for name in self.names}
            yield _Sums(right, budget)
        yield others  # the bias overflows to -inf in the kernel, which takes the rows for empty

    def _share(self, number: int, way: _Way) -> _Sums:
        """What the lost rows of one batch add."""
        attention = self.expected.attentions[number]
        lost = self.lost[number]
        right = {name: torch.zeros_like(attention.v if name == "dv" else attention.k) for name in self.names}
        budget = {name: torch.zeros_like(x) for name, x in right.items()}
        rows = lost.flatten(0, 1).any(0)[:, 0].nonzero()[:, 0]
        at_a_time = max(1, _SCORES_AT_A_TIME // max(1, attention.q.shape[:2].numel() * attention.k.shape[2]))
        for some in rows.split(at_a_time) if len(rows) else ():
            rounded, factor = self._rounded(attention, self.section.batches[number], some, way)
            upstream = torch.where(lost[:, :, some], self.upstream[number][:, :, some] * factor, 0)
            solved = self._solve(rounded, upstream)
            for name in self.names:
                right[name] += solved.right[name]
                budget[name] += solved.budget[name]
        return _Sums(right, budget)

    def _rounded(self, whole: Attention, batch: Batch, rows: Tensor, way: _Way) -> tuple[Attention, Tensor | float]:
        """Those rows with a small bias that gives the weights which rounding leaves, and a factor on their gradient."""
        assert whole.given is not None
        q, k, v = whole.given
        visibility = self.section.visibility(batch._replace(rows=[batch.rows[row] for row in rows.tolist()]))
        attention = Attention.of(q[:, :, rows], k, v, visibility)
        unbiased = attention.but({"bias": None}).block(slice(0, len(rows)), slice(0, batch.keys)).logits
        held = (unbiased + visibility.options["bias"]).to(way.logits).double()
        top = held.amax(3, keepdim=True)
        shifted = (held - top).nan_to_num_(nan=-math.inf, neginf=-math.inf)
        rounded = attention.but({"bias": (shifted - unbiased).nan_to_num_(nan=-math.inf, neginf=-math.inf)})
        if not way.from_lse:
            return rounded, 1.0
        log_sum = shifted.logsumexp(3, keepdim=True)
        kept_of_it = (top + log_sum).float().double() - top
        return rounded, (log_sum - kept_of_it).exp().nan_to_num_(0)

    def _agreement(self, sums: _Sums) -> Measure | None:
        found = {}
        for name in self.names:
            limit = ELEMENT_LIMIT * sums.budget[name]
            if not ((self.comparison.got[name] - sums.right[name]).abs() <= limit).all():
                return None
            found[name] = sharpness.of_elements(size=sums.right[name].abs(), limit=limit)
        return Measure(sharpness=found)

    def _stray(self, name: str, others: _Sums) -> Miss | None:
        """The rows of a gradient that are off in a direction which no lost row can explain."""
        comparison = self.comparison
        got = comparison.got[name]
        errors = self.section.split(name, got - others.right[name])
        pieces = []
        for number, error in enumerate(errors):
            vectors = self.upstream[number] if name == "dv" else self.expected.attentions[number].q
            across = _across(vectors * self.lost[number], kv_heads=error.shape[2])
            pieces.append(error.transpose(1, 2) @ across)
        unexplained = self.section.pack(name, pieces)
        # The lost rows' terms are rounded too, in any direction. Their own budget is as large as they can be.
        terms = Terms(comparison.arithmetic, power=1, length=1)
        rounding = 2 * terms.u + terms.us + terms.g(max(comparison.problem.q_lens) * comparison.problem.group)
        limits = ELEMENT_LIMIT * norms(others.budget[name] + rounding * comparison.budget(name))
        why = (
            "lie in rows that are further off than rounding explains, or the queries whose logits a huge bias wipes out"
        )
        bad = norms(unexplained) > limits
        miss = comparison.miss(name, bad, got, why, right=got - unexplained, limit=limits / math.sqrt(got.shape[2]))
        return miss and miss.leading(index=miss.lead.index[:2])


def _across(vectors: Tensor, *, kv_heads: int) -> Tensor:
    """From [B, Hq, rows, D], for each KV head the projection onto what is at right angles to all its vectors."""
    batch, heads, rows, width = vectors.shape
    grouped = vectors.reshape(batch, kv_heads, heads // kv_heads * rows, width)
    squares, directions = torch.linalg.eigh(grouped.mT @ grouped)
    unreached = squares <= 1e-14 * squares[..., -1:]
    return (directions * unreached[..., None, :]) @ directions.mT
