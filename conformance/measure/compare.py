"""Compares one section of an answer with what it should be, and points at the first element that is wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attn_conformance.cases.problem import GRADIENTS, PER_KEY, Data, Results
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.budget import ELEMENT_LIMIT, RMS_LIMIT, ROW_LIMITS
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Lead
from attn_conformance.measure.gradient_rows import GradientRow
from attn_conformance.measure.output_rows import Row
from attn_conformance.reports.records import Element
from attn_conformance.rounding import UNIT_ROUNDOFF

_RMS_ELEMENTS = 256
_RMS_QUERIES = 16
_SUSPECT_ROWS = 4
SMALL_ERROR = 0.05


@dataclass(frozen=True)
class Miss:
    name: str  # of the result
    bad: Tensor
    first: tuple[int, ...]  # in `bad`
    element: Element
    message: str
    lead: Lead
    keys: str = ""  # what is known of the keys to blame

    def leading(self, **changes: object) -> "Miss":
        return replace(self, lead=replace(self.lead, **changes))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Measure:
    miss: Miss | None = None
    ratio: float | None = None
    exercised: bool = True  # an all-zero answer would have failed, or zero is right
    fixup: str | None = None
    sharp: bool = True  # False if an output that is off by `SMALL_ERROR` would pass; only a user's data is tested


def all_of(*measures: Measure) -> Measure:
    ratios = [measure.ratio for measure in measures if measure.ratio is not None]
    miss = next((measure.miss for measure in measures if measure.miss), None)
    return Measure(miss, max(ratios, default=None), any(measure.exercised for measure in measures))


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)


class Comparison:
    """`got` holds the section's share of the answer's main results, with the LSE as a natural log."""

    def __init__(self, expected: Expected, answer: Answer) -> None:
        self.expected = expected
        self.answer = answer
        self.section = expected.section
        self.problem = expected.problem
        self.reference = expected.reference(answer.precision, answer.losses)
        self.right, self.arithmetic = self.reference.right, self.reference.arithmetic
        lses = (results["lse"] for results in (answer.main, *answer.further.values()) if "lse" in results)
        self.lse_dtype = next((lse.dtype for lse in lses), torch.float32)
        self.log_base = math.log(2) if answer.lse_base == "2" else 1
        self.got = self.cut(answer.main)

    def cut(self, results: Results) -> Results:
        own = {name: self.section.cut(name, x) for name, x in results.items()}
        return own | ({"lse": own["lse"].double() * self.log_base} if "lse" in own else {})

    def further(self, step: str) -> Results:
        return self.cut(self.answer.further.get(step, {}))

    def budget(self, name: str, spread: Results | None = None) -> Tensor:
        budget = (spread or self.reference.budget)[name]
        if name == "lse" and self.lse_dtype.itemsize == 2:
            return budget + UNIT_ROUNDOFF[self.lse_dtype] * self.right[name].abs().nan_to_num(posinf=0) + 2.0**-25
        rounds_dlse = self.answer.lse_base == "2" or self.lse_dtype != self.problem.q.dtype
        if name.endswith("_lse") and self.lse_dtype.itemsize == 2 and rounds_dlse:
            # The gradient sent into a 16-bit LSE is rounded to it, and the budget holds u of every term.
            return budget * (1 + UNIT_ROUNDOFF[self.lse_dtype] / self.arithmetic.u)
        return budget

    def error(self, name: str, got: Tensor, right: Tensor | None = None) -> Tensor:
        """|got - right|; 0 where they are the same infinity or the right value overflows; inf for NaN."""
        right = self.right[name] if right is None else right
        error = (got - right).abs_()
        if not error.sum().isfinite():
            largest = torch.finfo(self.lse_dtype if name == "lse" else self.problem.q.dtype).max
            largest *= self.log_base if name == "lse" else 1
            overflows = got.isinf() & (got.sign() * right + ELEMENT_LIMIT * self.budget(name) >= largest)
            error = error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_((got == right) | overflows, 0)
        return error

    def within(self, name: str, got: Tensor) -> Tensor:
        error = self.error(name, got)
        inside = error <= ELEMENT_LIMIT * self.budget(name)
        limits = self.row_limits(name, error)
        return inside if limits is None else inside & (_norms(error) <= limits)

    def row_limits(self, name: str, error: Tensor) -> Tensor | None:
        """The largest norm that each row's error may have, or None where the row rule does not apply."""
        if name not in ROW_LIMITS:
            return None
        if name in self.reference.sigma:
            return ROW_LIMITS[name] * _norms(self.budget(name, self.reference.sigma))
        if name != "out" or self.arithmetic.narrow_q:
            return None
        # Without independent errors a row's limit takes a pass over its keys, so only the worst suspects get one.
        least = Row.least_allowance(self.reference)
        return self._of_suspects(name, error, least, lambda *row: Row(self.expected, *row).allowance(self.arithmetic))

    def _gradient_limits(self, name: str, error: Tensor) -> Tensor | None:
        """The same for the gradients of a user's data. In float32 the element rule is sharp enough."""
        blunt = self.arithmetic.lined_up and self.problem.q.itemsize == 2 and not self.arithmetic.us
        if not blunt or name not in GRADIENTS or name in self.reference.sigma:
            return None
        row = partial(GradientRow, self.expected, self.reference, self.got, name)
        least = 5 * self.arithmetic.u * _norms(self.right[name])
        return self._of_suspects(name, error, least, lambda *place: row(*place).limit())

    def _of_suspects(self, name: str, error: Tensor, least: Tensor, limit: Callable[[int, int], float]) -> Tensor:
        """The limit of the worst rows among those whose error is more than `least`, and no limit for the rest."""
        norms = _norms(error)
        idle = self.expected.idle(name)
        cleared = norms <= least if idle is None else (norms <= least) | idle
        suspicion = (norms / _norms(self.budget(name))).masked_fill_(cleared, 0).nan_to_num_(0, 0)
        worst = suspicion.flatten().topk(min(_SUSPECT_ROWS, norms.numel()))
        limits = torch.full_like(norms, math.inf)
        for place in worst.indices[worst.values > 0].tolist():
            row = divmod(place, norms.shape[1])
            limits[row] = limit(*row)
        return limits

    def row_miss(self, name: str, got: Tensor, error: Tensor, limits: Tensor | None) -> Miss | None:
        if limits is None or not (stray := (norms := _norms(error)) > limits).any():
            return None
        share = float((norms / _norms(self.right[name]))[stray].median())
        why = f"lie in rows that are off by about {share:.1%}, which is more than rounding explains"
        miss = self.miss(name, stray, got, why, limit=limits / math.sqrt(got.shape[2]))
        return miss and miss.leading(index=miss.lead.index[:2])

    def miss(
        self, name: str, bad: Tensor, got: Tensor, why: str, right: Tensor | None = None, limit: Tensor | None = None
    ) -> Miss | None:
        """The first of the `bad` elements. `limit` is the error that each may have, by default its budget's."""
        if not bad.any():
            return None
        bad = bad.expand_as(got)
        section = self.section
        tokens = bad.flatten(1).any(1).nonzero()[:, 0]
        token, own = section.in_problem(name, tokens).min(0)
        first = (int(tokens[own]), *divmod(int(bad[tokens[own]].flatten().byte().argmax()), bad.shape[2]))
        index = int(token), first[1] + section.heads(name).start, first[2]
        sequence = section.place(name, index[0])[0]
        where = self.element(name, index)
        wanted = (self.right[name] if right is None else right).expand_as(got)[first].item()
        element = Element(where, f"{wanted + 0.0:.7g}", f"{got[first].item():.7g}")
        counted = f"{int(bad.sum()):,} of {bad.numel():,} elements {why}"
        tolerance = ELEMENT_LIMIT * self.budget(name)[first] if limit is None else limit.expand_as(got)[first]
        kv_head = index[1] // (1 if name in PER_KEY else self.problem.group)
        covered = {"sequences": range(sequence, sequence + 1), "kv_heads": range(kv_head, kv_head + 1)}
        lead = Lead("", name, index, float(tolerance), (), **covered, sample=self.problem.sample)
        return Miss(
            name, bad, first, element, f"{where}: expected {element.expected}, got {element.actual}; {counted}", lead
        )

    def element(self, name: str, index: tuple[int, ...]) -> str:
        """Spells a token of the problem, a head and a column, as in `out[seq=0, query=3, head=1, dim=7]`."""
        sequence, position = self.section.place(name, index[0])
        axes = f"seq={sequence}, {'key' if name in PER_KEY else 'query'}={position}, head={index[1]}"
        return f"{name}[{axes}{'' if name == 'lse' else f', dim={index[2]}'}]"

    def newly_wrong(self, name: str, again: Tensor) -> Tensor:
        """What was wrong the first time is another clause's to report."""
        # The row rule looks only at the worst rows, so it can judge the same values differently beside other ones.
        first = self.got[name]
        return self.within(name, first) & ~self.within(name, again) & (again != first)

    def second_miss(self, step: str, why: str) -> Miss | None:
        """The first element that a step's call got wrong, and the problem's own call got right."""
        misses = (self.miss(name, self.newly_wrong(name, x), x, why) for name, x in self.further(step).items())
        return next((miss.leading(step=step) for miss in misses if miss), None)

    def measure(self, name: str, skip: Tensor | None) -> Measure:
        """Holds a main result to its budget, except where `skip` is set."""
        got = self.got[name]
        budget = self.budget(name)
        if not got.numel():
            return Measure(exercised=False)
        error = self.error(name, got)
        if skip is not None:
            error.masked_fill_(skip, 0)
        worst = float((error / budget).max())
        if worst > ELEMENT_LIMIT:
            why = "are outside the budget" + (f", the worst by {worst:.3g} times" if worst < math.inf else "")
            return Measure(self.miss(name, error > ELEMENT_LIMIT * budget, got, why), worst)
        if (catches := self.reference.catches.get(name)) is None or "lse" in name:  # its budget depends on its dtype
            catches = self.reference.catches[name] = self._catches(name, skip)
        limits = self.row_limits(name, error)
        limits = self._gradient_limits(name, error) if limits is None else limits
        miss = self._rms_miss(name, error, skip) or self.row_miss(name, got, error, limits)
        return Measure(miss, worst, catches[0], sharp=catches[1])

    def _catches(self, name: str, skip: Tensor | None) -> tuple[bool, bool]:
        sizes = self.right[name].abs() if skip is None else self.right[name].abs().masked_fill_(skip, 0)
        tested = name == "out" and self.problem.data is Data.UNKNOWN
        sharp = self._would_fail(name, SMALL_ERROR * sizes if tested else sizes)
        return sharp or (tested and self._would_fail(name, sizes)), sharp or not tested

    def _would_fail(self, name: str, error: Tensor) -> bool:
        """Whether some element or row would, if off by so much. Where zero is right, any error would."""
        if (error > ELEMENT_LIMIT * self.budget(name)).any() or error.max() == 0:
            return True
        return (limits := self.row_limits(name, error)) is not None and bool((_norms(error) > limits).any())

    def _rms_miss(self, name: str, error: Tensor, skip: Tensor | None) -> Miss | None:
        count = error.numel() - (0 if skip is None else int(skip.sum()) * error.shape[2])
        if name not in self.reference.sigma or count < _RMS_ELEMENTS or self.expected.live_queries < _RMS_QUERIES:
            return None
        sigma = self.budget(name, self.reference.sigma)
        if not (rms := float((ratios := error / sigma).norm()) / math.sqrt(count)) > RMS_LIMIT:
            return None
        why = f"stray; each is within its budget, but their RMS error is {rms:.3g} times what rounding explains"
        # A script has no sigma, and asks for the error to fall by that factor.
        miss = self.miss(name, ratios > RMS_LIMIT, self.got[name], why, limit=error.square().mean().sqrt() / rms)
        return miss and miss.leading(index=(), sequences=self.section.sequences, kv_heads=self.section.kv_heads)

    def live(self, name: str) -> Measure:
        return self.measure(name, skip=self.expected.idle(name))

    def exactly(self, name: str, value: float) -> Measure:
        """Empty rows and unseen keys have no budget."""
        idle = self.expected.idle(name)
        got = self.got[name]
        if idle is None:
            return Measure()
        why = f"are wrong, all of {'keys that no query sees' if name in PER_KEY else 'empty rows'}"
        return Measure(self.miss(name, idle & (got != value), got, why, got.new_tensor(value), got.new_zeros(())))
