"""Names what a failing kernel did instead. A wrong diagnosis is worse than none, so doubt gives `unexplained`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases import tensors
from attn_conformance.judge.checks import GRADIENTS, Checks, Finding
from attn_conformance.judge.compare import Measure, Miss
from attn_conformance.judge.fitting import FORWARD, Fits
from attn_conformance.judge.hypotheses import Hypothesis, OtherLse
from attn_conformance.judge.observation import ISOLATION_STEPS
from attn_conformance.judge.problems import pack, problems
from attn_conformance.reports.records import Clause

# For each clause, those whose failure can cause its own, the likeliest first.
_CAUSES = {
    Clause.OUTPUT: (Clause.MASK,),
    Clause.EMPTY_OUTPUT: (Clause.MASK,),
    Clause.LSE: (Clause.MASK, Clause.OUTPUT),
    Clause.EMPTY_LSE: (Clause.MASK,),
    Clause.GRAD: FORWARD,
    Clause.EMPTY_GRAD: FORWARD,
    Clause.LSE_GRAD: (Clause.MASK, Clause.OUTPUT, Clause.LSE, Clause.GRAD),
    Clause.MERGE: (Clause.MASK, Clause.OUTPUT, Clause.LSE),
}


class Diagnosis(NamedTuple):
    id: str
    sentence: str
    follows: Clause | None = None


UNEXPLAINED = Diagnosis("unexplained", "no single known cause fits")
UNINITIALISED = Diagnosis("uninitialised", "part of the result is never written, or is computed from unwritten memory")


class Diagnoser:
    def __init__(self, checks: Checks, measures: Mapping[Clause, Measure | str]) -> None:
        self.checks, self.expected, self.got, self.measures = checks, checks.expected, checks.got, measures
        self.misses = {c: m.miss for c, m in measures.items() if isinstance(m, Measure) and m.miss}
        self.fits = Fits(checks, self.misses)

    def diagnose(self, clause: Clause) -> Diagnosis:
        measure, miss = self.measures[clause], self.misses[clause]
        if isinstance(measure, Finding) and measure.step:
            return _isolation(measure.step, miss)
        earlier = next((cause for cause in _CAUSES.get(clause, ()) if cause in self.misses), None)
        if earlier is None:
            return self._merge() if clause == Clause.MERGE else self._cause(clause, miss)
        root = self.diagnose(earlier)
        own = root if clause == Clause.MERGE else self._cause(clause, miss)
        # A consequence takes its cause's name only if the evidence at hand agrees, or it has none of its own.
        if own.id == root.id or (own is UNEXPLAINED and miss.name not in ("out", "lse")):
            return root._replace(follows=root.follows or earlier)
        return own._replace(follows=earlier if own is UNEXPLAINED else None)

    def _cause(self, clause: Clause, miss: Miss) -> Diagnosis:
        if clause == Clause.MASK:
            if miss.element.actual == "nan":
                return Diagnosis("nan", "the output is NaN even with equal logits")
            return _only(self.fits.forward)
        got = self.got[miss.name]
        wrong = got[miss.bad]
        if wrong.isnan().any():
            if miss.name in self.checks.unwritten():
                return UNINITIALISED
            return Diagnosis("nan", f"{miss.name} is NaN" + (" on empty rows" if self._only_empty(miss) else ""))
        if clause == Clause.LSE_GRAD and not self.got["dq_lse"].any() and not self.got["dk_lse"].any():
            return Diagnosis("lse-grad-dropped", "the LSE takes a gradient and drops it")
        if miss.name == "lse":
            return self._lse(clause, wrong)
        if miss.name == "out":
            return self._output(clause, miss)
        if self.misses.keys() & {*FORWARD} or miss.name not in GRADIENTS:
            return UNEXPLAINED
        return _only(self.fits.backward, "in the backward pass only: ")

    def _only_empty(self, miss: Miss) -> bool:
        return miss.name in ("out", "lse", "dq") and not (miss.bad & ~self.expected.empty).any()

    def _output(self, clause: Clause, miss: Miss) -> Diagnosis:
        rows = miss.bad.any(2, keepdim=True)
        if clause == Clause.EMPTY_OUTPUT and self.fits.mean_of_v(rows):
            if not self.fits.forward:
                return Diagnosis("mean-of-v", "empty rows hold the mean of V")
            # With one key, say, the mean of V is also what a wrong mask gives.
            if not self.misses.keys() & {Clause.OUTPUT, Clause.MASK}:
                return UNEXPLAINED
        if clause == Clause.OUTPUT and not self.fits.forward and not self.got["out"][rows[..., 0]].any():
            return Diagnosis("zeros", "rows that have keys come back as zeros")
        return _only(self.fits.forward)

    def _lse(self, clause: Clause, wrong: Tensor) -> Diagnosis:
        if (wrong == math.inf).all():
            return Diagnosis("lse-plus-inf", "the LSE is +inf" + (" on empty rows" if "empty" in clause else ""))
        if self.fits.forward:
            return _only(self.fits.forward)
        if clause == Clause.EMPTY_LSE and not self.expected.case.sinks:
            # Where the kernel attended to keys in these rows, a finite LSE is no sentinel.
            attended = self.misses.keys() & {Clause.EMPTY_OUTPUT} and self.misses.keys() & {Clause.MASK, Clause.OUTPUT}
            return UNEXPLAINED if attended else self._sentinel(wrong)
        return _only(self.fits.lse)

    def _sentinel(self, values: Tensor) -> Diagnosis:
        """Names what stands in the LSE of empty rows."""
        if (values == math.inf).any():
            return Diagnosis("lse-plus-inf", "the LSE is +inf on empty rows")
        native = float(values[0]) / (math.log(2) if self.checks.traits.lse_base == "2" else 1)
        if not values.any():
            return Diagnosis("lse-finite", "the LSE of an empty row is 0")
        if abs(native) < 1e3:
            return Diagnosis("lse-finite", "the LSE of an empty row is finite")
        mantissa, exponent = f"{native:.0e}".split("e")
        return Diagnosis("lse-finite", f"finite sentinel near {mantissa}e{int(exponent)}")

    def _merge(self) -> Diagnosis:
        states = self.checks.states()
        if any(x.isnan().any() for x in states.values()):
            return UNINITIALISED if self.checks.unwritten_states() else Diagnosis("nan", "a state is NaN")
        if "parts" not in self.checks.observation.results:
            return UNEXPLAINED
        parts = (problems(part, self.expected.device) for part in tensors.parts(self.expected.inputs))
        empty = torch.stack([pack(problem.forward()[1] for problem in part) for part in parts]) == -math.inf
        sentinels = states["lse"][empty & (states["lse"] != -math.inf)]
        follows = Clause.EMPTY_LSE if Clause.EMPTY_LSE in self.misses else None
        return self._sentinel(sentinels)._replace(follows=follows) if len(sentinels) else UNEXPLAINED


def _isolation(step: str, miss: Miss) -> Diagnosis:
    if step == "changed":
        return Diagnosis("input-modified", f"the call writes to its input {miss.name}")
    return UNINITIALISED if step == "refill" else Diagnosis(*ISOLATION_STEPS[step])


def _only(fitting: Sequence[Hypothesis | OtherLse], prefix: str = "") -> Diagnosis:
    """The cause, if every hypothesis that fits names the same one."""
    if len({hypothesis.id for hypothesis in fitting}) != 1:
        return UNEXPLAINED
    return Diagnosis(fitting[0].id, prefix + fitting[0].sentence)
