"""Compares the bits of other calls with those of the problem's own. Only rounding may vary between them.

A step compares where the tensors are. For each result that differs it gives a few numbers, which describe the first
difference in the whole problem, and the result itself, which the judge holds to the budget.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller, as_bits
from attn_conformance.cases.problem import Results
from attn_conformance.measure import other_calls
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.findings import Lead
from attn_conformance.measure.misses import Measure, Miss, first_of
from attn_conformance.reports.records import Element


class Difference(NamedTuple):
    """One result of one of a step's calls."""

    name: str
    call: int

    @property
    def of_values(self) -> str:
        """Its key among the step's results."""
        return f"{self.name} {self.call}"

    @property
    def of_numbers(self) -> str:
        return f"{self.name} {self.call} bits"


def differences(first: Results, again: Results, *, call: int = 0, tokens: Tensor | None = None) -> Results:
    """`tokens` says which token of `first` each one of `again` stands for. Several may stand for one."""
    found = {}
    for name, x in again.items():
        own = torch.arange(len(x), device=x.device) if tokens is None else tokens.to(x.device)
        was = first[name].to(x.dtype)
        differs = as_bits(x) != as_bits(was[own])
        if not differs.any():
            continue
        at = tuple(map(int, torch.unravel_index(differs.flatten().byte().argmax(), x.shape)))
        index = (int(own[at[0]]), *at[1:])
        numbers = (int(differs.sum()), x.numel(), *index, float(was[index]), float(x[at]))
        difference = Difference(name, call)
        found[difference.of_numbers] = torch.tensor(numbers, dtype=torch.float64)
        found[difference.of_values] = x if tokens is None else _in_place_of(was, x, own)
    return found


def _in_place_of(first: Tensor, again: Tensor, tokens: Tensor) -> Tensor:
    """`first`, with each of those tokens from the copy of it in `again` that strays furthest."""
    merged = first.clone()
    distinct = len(tokens.unique())
    for own, copy in zip(tokens.split(distinct), again.split(distinct), strict=True):
        merged[own] = furthest(first[own], merged[own], copy)
    return merged


def furthest(first: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """For each element, whichever of the two lies further from `first`. Any other bits are further than its own."""

    def distance(x: Tensor) -> Tensor:
        apart = (x.float() - first.float()).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        return apart.masked_fill_(as_bits(x) == as_bits(first.to(x.dtype)), -1)

    return torch.where(distance(other) > distance(one), other, one)


def furthest_repeats(caller: Caller, calls: int) -> Results:
    """Repeats the problem's own call. For each element of each result that differs, gives the furthest from it."""
    strayed: Results = {}
    for _ in range(calls):
        for name, again in caller.whole(caller.problem).items():
            strayed[name] = furthest(caller.main[name], strayed.get(name, again), again)
    return {name: strayed[name] for name in caller.main if name in strayed}


def measure(comparison: Comparison, step: str, when: Sequence[str]) -> Measure:
    """`when` has words for each of the step's calls."""
    results = comparison.answer.further[step]
    keys = [key.split() for key in results if key.endswith(" bits")]
    found = [Difference(name, int(call)) for name, call, _ in keys]
    again = {each: comparison.cut_one(each.name, results[each.of_values]) for each in found}
    sharpness = other_calls.sharpness(comparison, (each.name for each in found))

    misses = []
    for each, x in again.items():
        bad = other_calls.newly_wrong(comparison, each.name, x)
        miss = comparison.miss(each.name, bad, x, f"went wrong {when[each.call]}")
        misses.append(miss and miss.leading(step=step, which=(each.call,)))
    # A wrong output speaks first, whichever call gave it, so that a known fault of the LSE cannot hide it.
    misses.sort(key=lambda miss: not (miss and miss.name == "out"))
    if wrong := first_of(misses):
        return Measure(wrong)
    if not found:
        return Measure(sharpness=sharpness)

    first = found[0]
    lead = Lead(step, first.name, which=(first.call,))
    measure = Measure(_other_bits(comparison, results[first.of_numbers], lead, when[first.call]), sharpness=sharpness)
    for each, x in again.items():
        if _far_apart(comparison, each.name, x):
            doubt = f"{each.name} is wrong in the case's own call, and far from that {when[each.call]}; mend that first"
            return replace(measure, doubt=doubt)
    return measure


def _far_apart(comparison: Comparison, name: str, again: Tensor) -> bool:
    """Whether the two calls differ by more than two right ones can."""
    first = comparison.got[name]
    apart = comparison.error(name, again, first.double())
    alike = again.isnan() & first.isnan()
    return bool(
        ((apart > 2 * ELEMENT_LIMIT * comparison.budget(name)) & ~alike & ~comparison.within(name, first)).any()
    )


def _other_bits(comparison: Comparison, numbers: Tensor, lead: Lead, when: str) -> Miss:
    *whole, was, now = numbers.tolist()
    count, total, *index = map(int, whole)
    element = Element(comparison.element(lead.result, tuple(index)), f"{was:.9g}", f"{now:.9g}")
    said = f"{element.where} was {element.expected}, and is {element.actual} {when}"
    message = f"{said}; {count:,} of {total:,} elements differ"
    return Miss(name=lead.result, element=element, message=message, lead=lead, only_bits=True)
