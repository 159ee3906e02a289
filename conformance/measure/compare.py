"""Compares one section of an answer with what it should be, and points at the first element that is wrong.

docs/budget.md states the rules. The element rule holds each element to its budget, the row rule holds the norm of each
row's error to a limit, and the RMS rule holds a whole result to sigma.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Results
from attn_conformance.measure import sharpness, sizes
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.budget import ELEMENT_LIMIT, RMS_LIMIT, ROW_LIMITS
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Lead
from attn_conformance.measure.gradient_rows import GradientRow
from attn_conformance.measure.int8_rows import Int8Row
from attn_conformance.measure.misses import Measure, Miss, first_of
from attn_conformance.measure.output_rows import OutputRow
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.measure.sizes import norms
from attn_conformance.reports.records import Element
from attn_conformance.rounding import UNIT_ROUNDOFF

_RMS_ELEMENTS = 256
_RMS_QUERIES = 16
_SUSPECT_ROWS = 4
_SHARP_LOGITS = 0.05  # for the budget of an LSE


def _lse_dtype(answer: Answer) -> torch.dtype:
    for results in (answer.main, *answer.further.values()):
        if "lse" in results:
            return results["lse"].dtype
    return torch.float32


class Comparison:
    """`got` holds the section's share of the answer's main results, with the LSE as a natural log."""

    def __init__(self, expected: Expected, answer: Answer) -> None:
        self.expected = expected
        self.answer = answer
        self.section = expected.section
        self.problem = expected.problem
        self.reference = expected.reference(answer.precision, answer.losses)
        self.right = self.reference.right
        self.arithmetic = self.reference.arithmetic
        self.lse_dtype = _lse_dtype(answer)
        self.log_base = math.log(2) if answer.lse_base == "2" else 1
        self.got = self.cut(answer.main)

    def cut(self, results: Results) -> Results:
        return {name: self.cut_one(name, x) for name, x in results.items()}

    def cut_one(self, name: str, x: Tensor) -> Tensor:
        own = self.section.cut(name, x)
        return own.double() * self.log_base if name == "lse" else own

    def further(self, step: str) -> Results:
        return self.cut(self.answer.further.get(step, {}))

    # What each element and row may be off by

    @cached_property
    def lost_rows(self) -> Tensor:
        """The rows whose logits are so large that rounding can put them off by more than 1."""
        return (self.reference.budget["lse"] > 1) & ~self.expected.empty

    def budget(self, name: str) -> Tensor:
        return self._with_lse_rounding(name, self.reference.budget[name])

    def sigma(self, name: str) -> Tensor:
        return self._with_lse_rounding(name, self.reference.sigma[name])

    def _with_lse_rounding(self, name: str, budget: Tensor) -> Tensor:
        """The reference serves every answer, so what a 16-bit LSE adds is left to here."""
        if self.lse_dtype.itemsize != 2:
            return budget
        roundoff = UNIT_ROUNDOFF[self.lse_dtype]
        if name == "lse":
            return budget + roundoff * self.right[name].abs().nan_to_num(posinf=0) + 2.0**-25
        rounds_dlse = self.answer.lse_base == "2" or self.lse_dtype != self.problem.q.dtype
        if name.endswith("_lse") and rounds_dlse:
            # The gradient sent into a 16-bit LSE is rounded to it, and the budget holds u of every term.
            return budget * (1 + roundoff / self.arithmetic.u)
        return budget

    def error(self, name: str, got: Tensor, right: Tensor | None = None) -> Tensor:
        """|got - right|; 0 where they are the same infinity or the right value overflows; inf for NaN."""
        right = self.right[name] if right is None else right
        error = (got - right).abs_()
        if error.sum().isfinite():
            return error
        largest = torch.finfo(self.problem.dtype).max
        if name == "lse":
            largest = torch.finfo(self.lse_dtype).max * self.log_base
        may_overflow = got.sign() * right + ELEMENT_LIMIT * self.budget(name) >= largest
        excused = (got == right) | (got.isinf() & may_overflow)
        return error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(excused, 0)

    def within(self, name: str, got: Tensor) -> Tensor:
        """The elements that the element rule and the row rule both let through."""
        error = self.error(name, got)
        inside = error <= ELEMENT_LIMIT * self.budget(name)
        limits = self.row_limits(name, error)
        return inside if limits is None else inside & (norms(error) <= limits)

    def row_limits(self, name: str, error: Tensor, *, suspects: int = _SUSPECT_ROWS) -> Tensor | None:
        """The largest norm that each row's error may have, or None where the row rule does not apply."""
        if name not in ROW_LIMITS:
            return None
        if name in self.reference.sigma:
            return ROW_LIMITS[name] * norms(self.sigma(name))
        if name != "out" or self.arithmetic.narrow_q:
            return None

        def allowance(token: int, head: int) -> float:
            row = Int8Row if self.arithmetic.int8 else OutputRow
            return row(self.expected, token, head).allowance(self.arithmetic)

        # Without independent errors a row's limit takes a pass over its keys, so only the worst suspects get one.
        least = OutputRow.least_allowance(self.reference)
        return self._of_suspects(name, error, least=least, limit=allowance, count=suspects)

    def _has_gradient_limits(self, name: str) -> bool:
        """The gradients of a user's data have. In float32 the element rule is sharp enough."""
        if name not in GRADIENTS or name in self.reference.sigma:
            return False
        return self.arithmetic.lined_up and self.problem.q.itemsize == 2 and not self.arithmetic.us

    def _gradient_limits(self, name: str, error: Tensor, *, suspects: int = _SUSPECT_ROWS) -> Tensor:
        """As `row_limits`. These depend on an error's direction, so `error` has its signs."""

        def limit(token: int, head: int) -> float:
            row = GradientRow(self.expected, self.reference, name=name, token=token, head=head, out=self.got["out"])
            return row.limit(error[token, head])

        least = 5 * self.arithmetic.u * norms(self.right[name])
        return self._of_suspects(name, error, least=least, limit=limit, count=suspects)

    def _of_suspects(
        self, name: str, error: Tensor, *, least: Tensor, limit: Callable[[int, int], float], count: int
    ) -> Tensor:
        """The limit of the worst rows among those whose error is more than `least`, and no limit for the rest."""
        errors = norms(error)
        cleared = errors <= least
        idle = self.expected.idle(name)
        if idle is not None:
            cleared = cleared | idle
        if name not in PER_KEY and not self.arithmetic.int8:
            # These have no limit, and must not take the place of a row that has.
            cleared = cleared | self.lost_rows
        suspicion = errors / norms(self.budget(name))
        suspicion.masked_fill_(cleared, 0).nan_to_num_(0, 0)
        worst = suspicion.flatten().topk(min(count, errors.numel()))
        limits = torch.full_like(errors, math.inf)
        for place in worst.indices[worst.values > 0].tolist():
            token, head = divmod(place, errors.shape[1])
            limits[token, head] = limit(token, head)
        return limits

    # Putting a failure in words

    def miss(
        self, name: str, bad: Tensor, got: Tensor, why: str, *, right: Tensor | None = None, limit: Tensor | None = None
    ) -> Miss | None:
        """The first of the `bad` elements. `limit` is the error that each may have, by default its budget's."""
        if not bad.any():
            return None
        bad = bad.expand_as(got)
        first, index = self._first(name, bad)
        wanted = (self.right[name] if right is None else right).expand_as(got)
        element = Element(self.element(name, index), f"{wanted[first].item() + 0.0:.7g}", f"{got[first].item():.7g}")
        counted = f"{int(bad.sum()):,} of {bad.numel():,} elements {why}"
        tolerance = ELEMENT_LIMIT * self.budget(name)[first] if limit is None else limit.expand_as(got)[first]
        return Miss(
            name=name,
            element=element,
            message=f"{element.where}: expected {element.expected}, got {element.actual}; {counted}",
            lead=self._lead(name, index, float(tolerance)),
            bad=bad,
            first=first,
            error=self._size(name, bad.any(2, keepdim=True), got, wanted),
        )

    def _first(self, name: str, bad: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The token, head and column of the first bad element: in the section, and in the problem.

        A section groups its sequences by length, so its own first need not be the problem's.
        """
        tokens = bad.flatten(1).any(1).nonzero()[:, 0]
        in_problem, earliest = self.section.in_problem(name, tokens).min(0)
        token = int(tokens[earliest])
        head, column = divmod(int(bad[token].flatten().byte().argmax()), bad.shape[2])
        return (token, head, column), (int(in_problem), head + self.section.heads(name).start, column)

    def _lead(self, name: str, index: tuple[int, ...], tolerance: float) -> Lead:
        sequence, _ = self.section.place(name, index[0])
        kv_head = index[1] if name in PER_KEY else index[1] // self.problem.group
        return Lead(
            step="",
            result=name,
            index=index,
            tolerance=tolerance,
            sequences=range(sequence, sequence + 1),
            kv_heads=range(kv_head, kv_head + 1),
            sample=self.problem.sample,
        )

    def _size(self, name: str, rows: Tensor, got: Tensor, right: Tensor) -> float | None:
        if name == "lse":
            return sizes.of_lse(got=got, right=right, rows=rows)
        return sizes.of_rows(got=got, right=right, rows=rows, budget=self.reference.budget.get(name))

    def element(self, name: str, index: tuple[int, ...]) -> str:
        """Spells a token of the problem, a head and a column, as in `out[seq=0, query=3, head=1, dim=7]`."""
        sequence, position = self.section.place(name, index[0])
        noun = "key" if name in PER_KEY else "query"
        column = "" if name == "lse" else f", dim={index[2]}"
        return f"{name}[seq={sequence}, {noun}={position}, head={index[1]}{column}]"

    def row_miss(self, name: str, got: Tensor, *, error: Tensor, limits: Tensor | None) -> Miss | None:
        if limits is None:
            return None
        errors = norms(error)
        stray = errors > limits
        if not stray.any():
            return None
        share = float((errors / norms(self.right[name]))[stray].median())
        why = f"lie in rows that are off by about {share:.1%}, which is more than rounding explains"
        miss = self.miss(name, stray, got, why, limit=limits / math.sqrt(got.shape[2]))
        return miss and miss.leading(index=miss.lead.index[:2])

    # The problem's own call

    def live(self, name: str) -> Measure:
        return self.measure(name, skip=self.expected.idle(name))

    def exactly(self, name: str, value: float) -> Measure:
        """Empty rows and unseen keys have no budget."""
        idle = self.expected.idle(name)
        got = self.got[name]
        if idle is None or not (idle & (got != value)).any():
            return Measure()
        whose = "keys that no query sees" if name in PER_KEY else "empty rows"
        right = self.right[name].masked_fill(idle, value)
        why = f"are wrong, all of {whose}"
        return Measure(self.miss(name, idle & (got != value), got, why, right=right, limit=got.new_zeros(())))

    def measure(self, name: str, skip: Tensor | None) -> Measure:
        """Holds a main result to its budget, except where `skip` is set."""
        got = self.got[name]
        if not got.numel():
            return Measure()
        budget = self.budget(name)
        error = self.error(name, got)
        if skip is not None:
            error.masked_fill_(skip, 0)
        worst = float((error / budget).max())
        limits = self.row_limits(name, error)
        if self._has_gradient_limits(name):
            limits = self._gradient_limits(name, error.copysign(got - self.right[name]))
        # A row can be far off and yet within its elements' budgets, so it counts for the size whatever else is wrong.
        of_rows = self.row_miss(name, got, error=error, limits=limits)
        if worst > ELEMENT_LIMIT:
            how_far = f", the worst by {worst:.3g} times" if worst < math.inf else ""
            of_elements = self.miss(name, error > ELEMENT_LIMIT * budget, got, f"are outside the budget{how_far}")
            return Measure(first_of([of_elements, of_rows]), worst)
        if miss := first_of([self._rms_miss(name, error, skip), of_rows]):
            return Measure(miss, worst)
        found = self._sharpness(name, skip)
        return Measure(None, worst, sharpness={name: found} if found else {})

    def _rms_elements(self, name: str, skip: Tensor | None) -> int:
        """How many elements the RMS rule averages over; 0 where it does not apply."""
        right = self.right[name]
        skipped = 0 if skip is None else int(skip.sum()) * right.shape[2]
        count = right.numel() - skipped
        if name not in self.reference.sigma or count < _RMS_ELEMENTS or self.expected.live_queries < _RMS_QUERIES:
            return 0
        return count

    def _rms_miss(self, name: str, error: Tensor, skip: Tensor | None) -> Miss | None:
        count = self._rms_elements(name, skip)
        if not count:
            return None
        ratios = error / self.sigma(name)
        rms = float(ratios.norm()) / math.sqrt(count)
        if not rms > RMS_LIMIT:
            return None
        why = f"stray; each is within its budget, but their RMS error is {rms:.3g} times what rounding explains"
        # A script has no sigma, and asks for the error to fall by that factor.
        miss = self.miss(name, ratios > RMS_LIMIT, self.got[name], why, limit=error.square().mean().sqrt() / rms)
        return miss and miss.leading(index=(), sequences=self.section.sequences, kv_heads=self.section.kv_heads)

    # What a pass is worth. Each of these gives None where zero is right.

    def _sharpness(self, name: str, skip: Tensor | None) -> Sharpness | None:
        """Of all that `measure` applies."""
        if name == "lse":
            return self.sharpness_within(name, ELEMENT_LIMIT * self.budget(name), skip=skip)
        found = self.sharpness_of_within(name)
        if found is None:
            return None
        right = self.right[name]
        if count := self._rms_elements(name, skip):
            rms = float((right / self.sigma(name)).norm()) / math.sqrt(count)
            found = found.or_else(Sharpness.of(RMS_LIMIT / rms if rms else math.inf))

        def a_row_would_fail(share: float) -> bool:
            return bool((norms(share * right) > self._gradient_limits(name, share * right, suspects=1)).any())

        return sharpness.by_trial(found, a_row_would_fail) if self._has_gradient_limits(name) else found

    def sharpness_of_within(self, name: str) -> Sharpness | None:
        key = (name, self.lse_dtype, self.log_base)
        if key not in self.reference.sharpness:
            self.reference.sharpness[key] = self.sharpness_within(name, ELEMENT_LIMIT * self.budget(name))
        return self.reference.sharpness[key]

    def sharpness_within(
        self, name: str, limit: Tensor, *, skip: Tensor | None = None, row_factor: float | None = 1.0
    ) -> Sharpness | None:
        """Of `limit` on each element, and of the row rule with its limits times `row_factor`."""
        right = self.right[name]
        if name == "lse":
            judged = right.isfinite() if skip is None else right.isfinite() & ~skip
            return sharpness.of_lse(right=right[judged], limit=limit[judged]) if judged.any() else None
        size = right.abs()  # which is 0 in empty rows and unseen keys
        found = self.sharpness_of_elements(size, limit)
        if found is None or row_factor is None:
            return found
        if name not in self.reference.sigma and not sharpness.needs_a_closer_look(found):
            return found
        limits = self.row_limits(name, min(found.catches, 1.0) * size, suspects=1)
        if limits is None:
            return found
        return found.or_else(sharpness.of_elements(size=norms(size), limit=row_factor * limits))

    def sharpness_of_elements(self, size: Tensor, limit: Tensor) -> Sharpness | None:
        if not size.numel():
            return None
        found = sharpness.of_elements(size=size, limit=limit)
        if found.judged or not sharpness.is_negligible(size=size, limit=limit):
            return found
        # The terms cancel, as those of dQ do when a row has one key. With sharp logits the limit is still a small
        # share of those terms, and so it holds the result to 0.
        live = ~self.expected.empty
        has_sharp_logits = not live.any() or (self.reference.budget["lse"][live] < _SHARP_LOGITS).any()
        return None if has_sharp_logits else found
