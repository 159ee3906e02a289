"""Compares two calls bit for bit. A step does so where the tensors are, and gives only a few numbers."""

import math

import torch
from torch import Tensor

from attn_conformance.backends.caller import as_bits
from attn_conformance.cases.problem import Results
from attn_conformance.measure.compare import Comparison, Measure, Miss
from attn_conformance.measure.findings import Lead
from attn_conformance.reports.records import Element


def differences(first: Results, again: Results, tokens: Tensor | None = None) -> Results:
    """For each result that differs: how many elements do, of how many, and the first one's index and two values.

    `tokens` says which token of `first` each one of `again` stands for.
    """
    found = {}
    for name, x in again.items():
        was = (first[name] if tokens is None else first[name][tokens.to(x.device)]).to(x.dtype)
        if (differs := as_bits(x) != as_bits(was)).any():
            token, *rest = at = tuple(map(int, torch.unravel_index(differs.flatten().byte().argmax(), x.shape)))
            index = token if tokens is None else int(tokens[token]), *rest
            numbers = int(differs.sum()), x.numel(), *index, float(was[at]), float(x[at])
            found[name] = torch.tensor(numbers, dtype=torch.float64)
    return found


def furthest(first: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """For each element, whichever of the two lies further from `first`."""

    def distance(x: Tensor) -> Tensor:
        return (x.float() - first.float()).abs_().nan_to_num_(math.inf).masked_fill_(x == first, 0)

    return torch.where(distance(other) > distance(one), other, one)


def miss(comparison: Comparison, step: str, name: str, numbers: Tensor, when: str) -> Miss:
    *whole, was, now = numbers.tolist()
    count, total, *index = map(int, whole)
    element = Element(comparison.element(name, tuple(index)), f"{was:.9g}", f"{now:.9g}")
    said = f"{element.where} was {element.expected}, and is {element.actual} {when}"
    return Miss(
        name=name, element=element, message=f"{said}; {count:,} of {total:,} elements differ", lead=Lead(step, name)
    )


def measure(comparison: Comparison, step: str, when: str) -> Measure:
    found = comparison.answer.further[step].items()
    return Measure(next((miss(comparison, step, name, numbers, when) for name, numbers in found), None))
