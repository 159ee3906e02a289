"""What the clauses share in naming a fault. A wrong diagnosis is worse than none, so doubt gives `unexplained`."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import Tensor

from attn_conformance.features.meaning import Hypothesis, OtherLse
from attn_conformance.measure import int8_signs, narrow_scores
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.hypotheses import FORWARD, Fits
from attn_conformance.measure.misses import Miss
from attn_conformance.reports.clauses import Clause

UNEXPLAINED = Diagnosis("unexplained", "no single known cause fits")
UNINITIALISED = Diagnosis("uninitialised", "part of the result is never written, or is computed from unwritten memory")
REFILL = "refill"  # the step that calls again with zeros in free memory


def only(fitting: Sequence[Hypothesis | OtherLse], prefix: str = "") -> Diagnosis:
    """The cause, if every hypothesis that fits names the same one."""
    if len({hypothesis.id for hypothesis in fitting}) != 1:
        return UNEXPLAINED
    return Diagnosis(fitting[0].id, prefix + fitting[0].sentence)


def unwritten(comparison: Comparison) -> dict[str, Tensor]:
    """For each result, the elements that were NaN only because free memory held NaN."""
    refilled = comparison.further(REFILL)
    gone = {name: comparison.got[name].isnan() & ~again.isnan() for name, again in refilled.items()}
    return {name: where for name, where in gone.items() if where.any()}


class Symptoms:
    """All that went wrong on one section."""

    def __init__(self, comparison: Comparison, misses: Mapping[Clause, Miss]) -> None:
        self.comparison = comparison
        self.misses = misses
        self.fits = Fits(comparison, misses)

    def failed(self, *clauses: Clause) -> bool:
        return not self.misses.keys().isdisjoint(clauses)

    def wrong_values(self, miss: Miss) -> Tensor:
        return self.comparison.got[miss.name][miss.bad]

    def nan(self, miss: Miss) -> Diagnosis | None:
        if not self.wrong_values(miss).isnan().any():
            return None
        if miss.name in unwritten(self.comparison):
            return UNINITIALISED
        if self.nan_is_of_a_dropped_tile:
            return only(self.fits.dropped_tile)
        only_empty = miss.name in ("out", "lse", "dq") and not (miss.bad & ~self.comparison.expected.empty).any()
        return Diagnosis("nan", f"{miss.name} is NaN" + (" on empty rows" if only_empty else ""))

    @property
    def nan_is_of_a_dropped_tile(self) -> bool:
        """A row whose only tile is dropped divides 0 by 0, and the other rows tell why."""
        has_nan = self.failed(Clause.OUTPUT) and self.comparison.got["out"].isnan().any()
        return bool(has_nan and self.fits.dropped_tile)

    def gradients(self, miss: Miss) -> Diagnosis:
        if nan := self.nan(miss):
            return nan
        if self.failed(*FORWARD):
            return UNEXPLAINED
        return only(self.fits.backward, "in the backward pass only: ") if self.fits.backward else self.narrow_scores

    @cached_property
    def narrow_scores(self) -> Diagnosis:
        if self.failed(Clause.MASK):  # no rounding changes the keys
            return UNEXPLAINED
        found = narrow_scores.diagnose(self.comparison)
        if not found and self.failed(*FORWARD):  # an error that the budget allows is no sign of 8 bits
            found = int8_signs.diagnose(self.comparison)
        return found or UNEXPLAINED

    def sentinel(self, values: Tensor) -> Diagnosis:
        """Names what stands in the LSE of empty rows."""
        if (values == math.inf).any():
            return Diagnosis("lse-plus-inf", "the LSE is +inf on empty rows")
        native = float(values[0]) / self.comparison.log_base
        if not values.any():
            return Diagnosis("lse-finite", "the LSE of an empty row is 0")
        if not 1e3 <= abs(native) < math.inf:
            return Diagnosis("lse-finite", "the LSE of an empty row is finite")
        mantissa, exponent = f"{native:.0e}".split("e")
        return Diagnosis("lse-finite", f"finite sentinel near {mantissa}e{int(exponent)}")
