"""The contract: one check for each clause. docs/contract.md says the same in words."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attn_conformance.cases import tensors
from attn_conformance.judge.budget import ELEMENT_LIMIT, UNIT_ROUNDOFF
from attn_conformance.judge.compare import Comparison, Measure, Miss, first_miss
from attn_conformance.judge.expected import PER_KEY, Expected, Results
from attn_conformance.judge.observation import ISOLATION_STEPS, Observation, Traits
from attn_conformance.oracle import merge_states
from attn_conformance.reports.records import NO_LSE, NONE_IS_ENOUGH, ONLY_MERGES, Clause, Element

# Changes to an LSE that callers make before merging. A failed merge records the first that would have saved it.
FIXUPS: dict[str, Callable[[Tensor], Tensor]] = {
    "+inf to -inf": lambda lse: lse.masked_fill(lse == math.inf, -math.inf),
    "below -3e4 to -inf": lambda lse: lse.masked_fill(lse < -3e4, -math.inf),
}
NEEDS_BACKWARD = (Clause.EMPTY_GRAD, Clause.GRAD, Clause.LSE_GRAD)
GRADIENTS = ("dq", "dk", "dv")


@dataclass(frozen=True)
class Finding(Measure):
    step: str = ""  # which of the case's calls went wrong, for `isolation`
    fixup: str | None = None


def _all(*measures: Measure) -> Measure:
    ratios = [measure.ratio for measure in measures if measure.ratio is not None]
    miss = next((measure.miss for measure in measures if measure.miss), None)
    return Measure(miss, max(ratios, default=None), any(measure.exercised for measure in measures))


class Checks:
    """Each check returns a measure, or the reason that the backend cannot be held to its clause."""

    def __init__(self, expected: Expected, traits: Traits, observation: Observation) -> None:
        self.expected, self.traits, self.observation = expected, traits, observation
        main = observation.main
        self.compare = Comparison(expected, expected.reference(traits.precision, "dq" in main), traits.lse_base)
        self.right = self.compare.reference.right
        self.got = self.compare.widen(main)

    def run(self, clauses: Collection[Clause]) -> dict[Clause, Measure | str]:
        if "states" in self.observation.results:
            only = {Clause.MERGE: self.merge, Clause.COMPLETES: self.completes}
            return {clause: only.get(clause, lambda: ONLY_MERGES)() for clause in clauses}
        return {clause: self._lacks(clause) or getattr(self, clause.replace("-", "_"))() for clause in clauses}

    def _lacks(self, clause: Clause) -> str | None:
        if clause in (Clause.EMPTY_LSE, Clause.LSE, Clause.LSE_GRAD, Clause.MERGE) and "lse" not in self.got:
            return NO_LSE
        if clause in NEEDS_BACKWARD and "dq" not in self.got:
            return "has no backward pass"
        return "its LSE is detached" if clause == Clause.LSE_GRAD and "dq_lse" not in self.got else None

    def _live(self, name: str) -> Measure:
        return self.compare.measure(name, self.got[name], skip=self.expected.idle(name))

    def empty_output(self) -> Measure:
        return self.compare.exactly("out", self.got["out"], 0.0)

    def empty_lse(self) -> Measure:
        if self.expected.case.sinks:
            return self.compare.measure("lse", self.got["lse"], skip=~self.expected.empty)
        return self.compare.exactly("lse", self.got["lse"], -math.inf)

    def empty_grad(self) -> Measure:
        def finite(name: str) -> Measure:
            bad = self.compare.error(name, self.got[name]).isinf()
            return Measure(first_miss(self.expected, name, bad, self.right[name], self.got[name], "are not finite"))

        return _all(*(self.compare.exactly(name, self.got[name], 0.0) for name in GRADIENTS), *map(finite, GRADIENTS))

    def output(self) -> Measure:
        return self.compare.measure_output(self.got["out"])

    def lse(self) -> Measure:
        return self._live("lse")

    def grad(self) -> Measure:
        return _all(*map(self._live, GRADIENTS))

    def lse_grad(self) -> Measure:
        return _all(*(self.compare.measure(name, self.got[name], skip=None) for name in ("dq_lse", "dk_lse")))

    def probes(self) -> dict[tuple[int, int], Tensor]:
        outputs = self.compare.widen(self.observation.results.get("probes", {})).values()
        return dict(zip(tensors.probe_slices(self.expected.case), outputs, strict=False))

    def probe_miss(self, keys: tuple[int, int], got: Tensor) -> Miss | None:
        seen, counts = self.expected.keys_seen, self.expected.probe_counts(keys)
        bad, why = self.compare.probe_misses(got, counts, seen), "count other keys than those asked for"
        return first_miss(self.expected, "out", bad, counts / seen.clamp(min=1), got, why)

    def mask(self) -> Measure:
        miss = next(filter(None, (self.probe_miss(keys, got) for keys, got in self.probes().items())), None)
        return Measure(miss and replace(miss, message=f"with Q = 0 and V one-hot, {miss.message}"))

    def states(self) -> Results:
        results = self.observation.results
        return self.compare.widen(results.get("parts") or results["states"])

    def merge(self) -> Measure:
        states = self.states()
        measure = self._merged(states["out"], states["lse"])
        if measure.miss is None or "states" in self.observation.results:
            return measure
        enough = (name for name, fix in FIXUPS.items() if not self._merged(states["out"], fix(states["lse"])).miss)
        return Finding(measure.miss, measure.ratio, fixup=next(enough, NONE_IS_ENOUGH))

    def _merged(self, outs: Tensor, lses: Tensor) -> Measure:
        out, lse = merge_states(outs, lses[..., 0].mT)
        lse, measures = lse.mT[..., None], []
        for name, got in (("lse", lse), ("out", out)):
            # A part's output carries one budget, and its weight another.
            budget = 2 * self.compare.budget(name)
            if name == "out" and self.compare.lse_dtype.itemsize == 2:
                weights = UNIT_ROUNDOFF[self.compare.lse_dtype] * lses.abs().nan_to_num(0, 0, 0).amax(0)
                budget = budget + 2 * weights * outs.abs().nan_to_num(0).amax(0)
            ratios = self.compare.error(name, got) / budget
            bad, why = ratios > ELEMENT_LIMIT, "differ from one pass once the parts are merged"
            exercised = bool((self.right[name].abs() > ELEMENT_LIMIT * budget).any())
            miss = first_miss(self.expected, name, bad, self.right[name], got, why)
            measures.append(Measure(miss, float(ratios.max()), exercised))
        return _all(*measures)

    def unwritten(self) -> dict[str, Tensor]:
        """For each result, the elements that were NaN only because free memory held NaN."""
        refilled = self.compare.widen(self.observation.results.get("refill", {}))
        gone = {name: self.got[name].isnan() & ~x.isnan() for name, x in refilled.items()}
        return {name: where for name, where in gone.items() if where.any()}

    def unwritten_states(self) -> bool:
        """Whether the NaN in the parts of a merge went away when free memory held zeros."""
        refilled = self.observation.results.get("refill-parts")
        return refilled is not None and not any(x.isnan().any() for x in refilled.values())

    def isolation(self) -> Measure:
        expected, results = self.expected, self.observation.results
        for name in results.get("changed", ()):
            element, message = Element(name, "unchanged", "changed"), f"the call changed its input {name}"
            return Finding(Miss(name, torch.ones(1), element, message), step="changed")
        for name, bad in self.unwritten().items():
            miss = first_miss(expected, name, bad, self.right[name], self.got[name], "hold what free memory held")
            return Finding(miss, step="refill")
        for step in filter(results.__contains__, ISOLATION_STEPS):
            for name, again in self.compare.widen(results[step]).items():
                # What was wrong the first time is another clause's to report.
                bad = self.compare.within(name, self.got[name]) & ~self.compare.within(name, again)
                if step == "neighbours":
                    odd = tensors.in_odd_sequence(expected.case.kv if name in PER_KEY else expected.case.q)
                    bad &= ~odd.to(bad.device)[:, None, None]
                if miss := first_miss(expected, name, bad, self.right[name], again, "went wrong on a second call"):
                    return Finding(miss, step=step)
        return Measure()

    def completes(self) -> Measure:
        return Measure()
