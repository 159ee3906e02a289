"""Compares one result with what it should be, and points at the first element that is wrong."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attn_conformance.judge.budget import ELEMENT_LIMIT, RMS_LIMIT, UNIT_ROUNDOFF, g
from attn_conformance.judge.expected import PER_KEY, Expected, Reference, Results
from attn_conformance.reports.records import Element

_RMS_ELEMENTS = 256


@dataclass(frozen=True)
class Miss:
    name: str
    bad: Tensor
    element: Element
    message: str
    systematic: bool = False  # found by the RMS rule, with every element inside its budget


@dataclass(frozen=True)
class Measure:
    miss: Miss | None = None
    ratio: float | None = None
    exercised: bool = True  # an all-zero answer would have failed, or zero is right


def first_index(bad: Tensor) -> tuple[int, ...]:
    return tuple(int(n) for n in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape))


def first_miss(expected: Expected, name: str, bad: Tensor, right: Tensor | float, got: Tensor, why: str) -> Miss | None:
    if not bad.any():
        return None
    bad = bad.expand_as(got)
    token, head, column = first_index(bad)
    sequence, position = expected.locate(name, token)
    axes = f"seq={sequence}, {'key' if name in PER_KEY else 'query'}={position}, head={head}"
    wanted = right.expand_as(got)[token, head, column].item() if isinstance(right, Tensor) else right
    element = Element(
        f"{name}[{axes}{'' if name == 'lse' else f', dim={column}'}]",
        f"{wanted + 0.0:.7g}",
        f"{got[token, head, column].item():.7g}",
    )
    values = f"{element.where}: expected {element.expected}, got {element.actual}"
    return Miss(name, bad, element, f"{values}; {int(bad.sum()):,} of {bad.numel():,} elements {why}")


class Comparison:
    """One backend's results on one case, beside the reference."""

    def __init__(self, expected: Expected, reference: Reference, lse_base: str) -> None:
        self.expected, self.reference, self.lse_base = expected, reference, lse_base
        self.lse_dtype = torch.float32

    def widen(self, results: Results) -> Results:
        """Results as float64 beside the reference, with a natural-log LSE."""
        wide = {name: x.to(self.expected.device).double() for name, x in results.items()}
        if "lse" in wide:
            self.lse_dtype = results["lse"].dtype
            wide["lse"] = wide["lse"] * (math.log(2) if self.lse_base == "2" else 1)
        return wide

    def budget(self, name: str, spread: Results | None = None) -> Tensor:
        budget = (spread or self.reference.budget)[name]
        if name == "lse" and self.lse_dtype.itemsize == 2:
            rounded = UNIT_ROUNDOFF[self.lse_dtype] * self.reference.right[name].abs().nan_to_num(posinf=0)
            return budget + rounded + 2.0**-25
        if name.endswith("_lse") and self.lse_dtype.itemsize == 2:
            # The gradient sent into a 16-bit LSE is rounded to it, and the budget holds u of every term.
            return budget * (1 + UNIT_ROUNDOFF[self.lse_dtype] / self.reference.arithmetic.u * self._rounds_dlse)
        return budget

    @property
    def _rounds_dlse(self) -> bool:
        return self.lse_base == "2" or self.lse_dtype != self.expected.inputs.dlse.dtype

    def error(self, name: str, got: Tensor, right: Tensor | None = None) -> Tensor:
        """|got - right|; 0 where they are the same infinity or the right value overflows; inf for NaN."""
        right = self.reference.right[name] if right is None else right
        error = (got - right).abs_()
        if not error.sum().isfinite():
            largest = torch.finfo(self.lse_dtype if name == "lse" else self.expected.inputs.q.dtype).max
            largest *= math.log(2) if name == "lse" and self.lse_base == "2" else 1
            overflows = got.isinf() & (got.sign() * right + ELEMENT_LIMIT * self.budget(name) >= largest)
            error = error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_((got == right) | overflows, 0)
        return error

    def within(self, name: str, got: Tensor, right: Tensor | None = None) -> Tensor:
        return self.error(name, got, right) <= ELEMENT_LIMIT * self.budget(name)

    def measure(self, name: str, got: Tensor, *, skip: Tensor | None) -> Measure:
        """Holds `got` to the budget, except where `skip` is set."""
        right, budget, error = self.reference.right[name], self.budget(name), self.error(name, got)
        if skip is not None:
            error.masked_fill_(skip, 0)
        ratios = error / budget
        worst = float(ratios.max())
        if worst > ELEMENT_LIMIT:
            why = "are outside the budget" + (f", the worst by {worst:.3g} times" if worst < math.inf else "")
            return Measure(first_miss(self.expected, name, ratios > ELEMENT_LIMIT, right, got, why), worst)
        sizes = right.abs() if skip is None else right.abs().masked_fill_(skip, 0)
        exercised = bool((sizes > ELEMENT_LIMIT * budget).any() or sizes.max() == 0)
        count = got.numel() - (0 if skip is None else int(skip.sum()) * got.shape[2])
        if self.reference.sigma and count >= _RMS_ELEMENTS:
            rms = float(error.div_(self.budget(name, self.reference.sigma)).norm()) / math.sqrt(count)
            if rms > RMS_LIMIT:
                why = f"stray; each is within its budget, but their RMS error is {rms:.3g} times what rounding explains"
                miss = first_miss(self.expected, name, error > RMS_LIMIT, right, got, why)
                return Measure(miss and replace(miss, systematic=True), worst)
        return Measure(None, worst, exercised)

    def measure_output(self, got: Tensor) -> Measure:
        """Where logits are so large that the budget says little, the output must still be an average of V."""
        expected, skip = self.expected, self.expected.idle("out")
        measure = self.measure("out", got, skip=skip)
        if measure.miss or expected.case.values != "offset":
            return measure
        low, high = expected.value_range
        lse = self.reference.right["lse"].abs().nan_to_num(posinf=0)
        keys = max(expected.case.kv)
        rounding = 3 * self.reference.arithmetic.u + g(keys) + g(0) * lse + keys * self.reference.arithmetic.eta
        slack = ELEMENT_LIMIT * rounding * torch.maximum(low.abs(), high.abs())
        outside = ((got < low - slack) | (got > high + slack)) & ~expected.empty
        why = "are not between the least and the greatest visible V"
        miss = first_miss(expected, "out", outside, self.reference.right["out"], got, why)
        return Measure(miss, measure.ratio, measure.exercised or bool(((low > slack) & ~expected.empty).any()))

    def exactly(self, name: str, got: Tensor, value: float) -> Measure:
        """Empty rows and unseen keys have no budget."""
        idle = self.expected.idle(name)
        if idle is None:
            return Measure()
        owner = "keys that no query sees" if name in PER_KEY else "empty rows"
        return Measure(first_miss(self.expected, name, idle & (got != value), value, got, f"are wrong, all of {owner}"))

    def probe_misses(self, got: Tensor, counts: Tensor, keys_seen: Tensor) -> Tensor:
        """Where a probe's output is off by a third of a key or more."""
        tolerance = (4 * self.reference.arithmetic.u * counts).clamp(min=0.3)
        # In fp16 an output of 1 / keys can be subnormal.
        tolerance = tolerance + 2 * self.reference.arithmetic.eta * keys_seen * (1 + counts)
        return ~((got * keys_seen - counts).abs() <= tolerance) & (keys_seen > 0)
