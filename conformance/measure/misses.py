"""What measuring a clause on one section gives: how it fared, and the first place where it was broken."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance.measure import sizes
from attn_conformance.measure.findings import Lead
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.reports.records import Element


@dataclass(frozen=True, kw_only=True)
class Miss:
    """One way in which a clause was broken on a section."""

    name: str  # of the result
    element: Element
    message: str
    lead: Lead
    bad: Tensor = field(default_factory=lambda: torch.ones(1))  # the elements that break the rule
    first: tuple[int, ...] = ()  # in `bad`; empty where the fault has no place among the section's rows
    error: float | None = None  # as `measure/sizes.py` defines it
    keys: str = ""  # what is known of the keys to blame
    only_bits: bool = False  # two calls differ, and by no more than rounding

    def leading(self, **changes: Any) -> "Miss":
        return replace(self, lead=replace(self.lead, **changes))


@dataclass(frozen=True)
class Measure:
    """How a clause fared on a section."""

    miss: Miss | None = None
    ratio: float | None = None  # the worst |error| / budget
    _: KW_ONLY
    # By result. One whose right value is 0 has no entry, since a share of that means nothing.
    sharpness: Mapping[str, Sharpness] = field(default_factory=dict)
    doubt: str = ""  # why this section is not proved right, whatever the others show
    squares: tuple[float, float] | None = None  # the sums of the squared errors, and of the squared right values
    fixup: str | None = None


def first_of(misses: Iterable[Miss | None]) -> Miss | None:
    """The first speaks for all, with the size of the worst."""
    found = [miss for miss in misses if miss]
    if not found:
        return None
    return replace(found[0], error=sizes.worst(*(miss.error for miss in found)))


def all_of(*measures: Measure) -> Measure:
    ratios = [measure.ratio for measure in measures if measure.ratio is not None]
    return Measure(
        miss=first_of(measure.miss for measure in measures),
        ratio=max(ratios, default=None),
        sharpness={name: each for measure in measures for name, each in measure.sharpness.items()},
    )
