"""Names what a failing kernel did instead. A wrong diagnosis is worse than none, so doubt gives `unexplained`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases import tensors
from attn_conformance.judge.budget import ELEMENT_LIMIT, sum_groups
from attn_conformance.judge.checks import GRADIENTS, Checks, Finding
from attn_conformance.judge.compare import Measure, Miss
from attn_conformance.judge.expected import PER_KEY, Results, pack, problems, visible_counts
from attn_conformance.judge.hypotheses import Hypothesis, hypotheses
from attn_conformance.judge.observation import ISOLATION_STEPS
from attn_conformance.oracle import Attention
from attn_conformance.reports.records import Clause

# Past this many logits, trying every hypothesis would take longer than the run.
_MAX_SCORES = 2**27
_FORWARD = (Clause.MASK, Clause.OUTPUT, Clause.EMPTY_OUTPUT)


class Diagnosis(NamedTuple):
    id: str
    sentence: str
    follows: Clause | None = None


UNEXPLAINED = Diagnosis("unexplained", "no single known cause fits")
UNINITIALISED = Diagnosis("uninitialised", "part of the result is never written, or is computed from unwritten memory")


class Diagnoser:
    def __init__(self, checks: Checks, measures: Mapping[Clause, Measure | str]) -> None:
        self.checks, self.expected, self.compare, self.got = checks, checks.expected, checks.compare, checks.got
        self.case = self.expected.case
        self.measures = {c: m for c, m in measures.items() if isinstance(m, Measure) and m.miss}

    def diagnose(self, clause: Clause) -> Diagnosis:
        measure = self.measures[clause]
        assert measure.miss is not None
        if isinstance(measure, Finding) and measure.step:
            return self._isolation(measure.step, measure.miss)
        if clause == Clause.MERGE:
            return self._merge()
        earlier = self._earlier(clause)
        own = self._cause(clause, measure.miss)
        if earlier is None:
            return own
        # A consequence takes its cause's name only if the evidence at hand agrees, or it has none of its own.
        root = self.diagnose(earlier)
        if own.id == root.id or (own is UNEXPLAINED and measure.miss.name not in ("out", "lse")):
            return root._replace(follows=root.follows or earlier)
        return own._replace(follows=earlier if own is UNEXPLAINED else None)

    def _earlier(self, clause: Clause) -> Clause | None:
        causes = {
            Clause.OUTPUT: [Clause.MASK],
            Clause.EMPTY_OUTPUT: [Clause.MASK],
            Clause.LSE: [Clause.MASK, Clause.OUTPUT],
            Clause.EMPTY_LSE: [Clause.MASK],
            Clause.GRAD: _FORWARD,
            Clause.EMPTY_GRAD: _FORWARD,
            Clause.LSE_GRAD: [Clause.MASK, Clause.OUTPUT, Clause.LSE],
        }.get(clause, [])
        return next((cause for cause in causes if cause in self.measures), None)

    def _cause(self, clause: Clause, miss: Miss) -> Diagnosis:
        if clause == Clause.MASK:
            nan = "the output is NaN even with equal logits"
            return Diagnosis("nan", nan) if miss.element.actual == "nan" else self._forward_cause or UNEXPLAINED
        got = self.got[miss.name]
        wrong = got[miss.bad]
        if wrong.isnan().any():
            if miss.name in self._unwritten:
                return UNINITIALISED
            return Diagnosis("nan", f"{miss.name} is NaN" + (" on empty rows" if "empty" in clause else ""))
        if clause == Clause.LSE_GRAD and not got.any() and not self.got["dk_lse"].any():
            return Diagnosis("lse-grad-dropped", "the LSE takes a gradient and drops it")
        if miss.name == "lse":
            return self._lse(clause, wrong)
        if miss.name == "out":
            return self._output(clause, miss)
        if self.measures.keys() & {*_FORWARD} or miss.name not in GRADIENTS:
            return UNEXPLAINED
        return self._backward_cause

    @cached_property
    def _unwritten(self) -> dict[str, Tensor]:
        return self.checks.unwritten()

    def _output(self, clause: Clause, miss: Miss) -> Diagnosis:
        got = self.got["out"]
        if clause == Clause.EMPTY_OUTPUT and self._holds_mean_of_v(miss.bad.any(2, keepdim=True)):
            if not self._forward_fits:
                return Diagnosis("mean-of-v", "empty rows hold the mean of V")
            if Clause.OUTPUT not in self.measures and Clause.MASK not in self.measures:
                return UNEXPLAINED
        if self._forward_cause:
            return self._forward_cause
        if clause == Clause.OUTPUT and not got[miss.bad.any(2)].any() and not self._forward_fits:
            return Diagnosis("zeros", "rows that have keys come back as zeros")
        return UNEXPLAINED

    def _holds_mean_of_v(self, rows: Tensor) -> bool:
        def spread(values: list[Tensor]) -> Tensor:
            pieces = zip(values, self.expected.problems, strict=True)
            return pack(x.mean(2, keepdim=True).expand(-1, -1, p.q.shape[2], -1) for x, p in pieces)

        values = [problem.v for problem in self.expected.problems]
        rounding = 4 * self.compare.reference.arithmetic.u + 1e-5
        near = (self.got["out"] - spread(values)).abs() <= rounding * spread([v.abs() for v in values])
        return bool((near | ~rows).all())

    def _lse(self, clause: Clause, wrong: Tensor) -> Diagnosis:
        if (wrong == math.inf).all():
            return Diagnosis("lse-plus-inf", "the LSE is +inf" + (" on empty rows" if "empty" in clause else ""))
        if self._forward_fits:
            return self._forward_cause or UNEXPLAINED
        if clause == Clause.EMPTY_LSE and not self.case.sinks:
            return self._sentinel(wrong)
        skip = self.expected.empty if not self.case.sinks else None
        fitting = [name for name, lse in self._other_lses() if self._fits("lse", lse, skip, failing=True)]
        return fitting[0] if len(fitting) == 1 else UNEXPLAINED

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

    def _other_lses(self) -> Iterator[tuple[Diagnosis, Tensor]]:
        right, case, given = self.checks.right["lse"], self.case, self.expected.problems
        if self.checks.traits.lse_base == "e":
            yield Diagnosis("lse-base-2", "LSE is base 2"), right / math.log(2)
        else:
            yield Diagnosis("lse-base-2", "LSE is declared base 2, and is the natural log"), right * math.log(2)
        if case.sinks:
            alone = pack(replace(problem, sinks=None).forward()[1] for problem in given)
            yield Diagnosis("lse-without-sink", "the LSE leaves out the sink"), alone
        if case.alibi:
            shift = pack(
                (p.alibi_slopes[:, None] * (torch.arange(p.q.shape[2]).to(p.q) + p.shift))[..., None].expand_as(
                    p.q[..., :1]
                )
                for p in given
                if p.alibi_slopes is not None
            )
            yield Diagnosis("lse-alibi-shift", "with ALiBi the LSE is high by slope x position"), right + shift
        if not case.ragged:
            by_token = right.view(case.batch, case.heads, case.q[0]).mT.reshape(right.shape)
            yield Diagnosis("lse-layout", "the LSE is stored as [Sq, H] and read as [H, Sq]"), by_token

    def _fits(self, name: str, other: Tensor, skip: Tensor | None, failing: bool) -> bool:
        """Whether a result is `other` up to rounding. A failing result must also be far nearer to it than to the truth."""
        got, right = self.got[name], self.checks.right[name]
        residual, error = self.compare.error(name, got, other), self.compare.error(name, got)
        # The budget is that of the problem asked, so the difference between the two gets rounding of its own.
        apart = (other - right).abs().nan_to_num(0, 0, 0) + (
            other.abs().nan_to_num(0, 0, 0) if name == "lse" else 0
        ) / 8
        share = max(8 * self.compare.reference.arithmetic.u, 1e-3)
        slack = ELEMENT_LIMIT * self.compare.budget(name) + share * (apart + apart.mean(2, keepdim=True) + apart.mean())
        if skip is not None:
            residual, error = residual.masked_fill(skip, 0), error.masked_fill(skip, 0)
        return bool((residual <= slack).all()) and not (failing and residual.norm() >= error.norm() / 3)

    def _alternatives(self) -> Iterator[tuple[Hypothesis, list[Attention]]]:
        for hypothesis in hypotheses(self.case) if self.case.scores <= _MAX_SCORES else ():
            yield hypothesis, [hypothesis.change(problem) for problem in self.expected.problems]

    @cached_property
    def _forward_fits(self) -> list[Hypothesis]:
        if not self.measures.keys() & {*_FORWARD}:
            return []
        return [hypothesis for hypothesis, other in self._alternatives() if self._fits_forward(hypothesis, other)]

    def _fits_forward(self, hypothesis: Hypothesis, other: list[Attention]) -> bool:
        out, lse = (pack(pieces) for pieces in zip(*(problem.forward() for problem in other), strict=True))
        seen = pack(visible_counts(problem)[0] for problem in other)
        failing = Clause.OUTPUT in self.measures or Clause.EMPTY_OUTPUT in self.measures
        # What a kernel does with a row that it takes for empty is another matter, but zeros there are evidence.
        if not self._fits("out", out, (seen == 0) & self.got["out"].isnan(), failing):
            return False
        # Leaving the mask aside, an LSE that is right on live rows can still tell the hypothesis from a sentinel.
        if "lse" in self.got and not self._fits("lse", lse, seen == 0, failing=False):
            return False
        if hypothesis.id == "softcap-after-mask":
            return failing or self._probes_leak()
        return not any(
            self.compare.probe_misses(got, self.expected.probe_counts(keys, other), seen).any()
            for keys, got in self.checks.probes().items()
        ) and (failing or Clause.MASK in self.measures)

    def _probes_leak(self) -> bool:
        """Whether the probes show hidden keys at the weight that softcap after the mask would give them."""
        (hypothesis,) = (h for h in hypotheses(self.case) if h.id == "softcap-after-mask")
        for keys, got in self.checks.probes().items():
            probed = problems(tensors.probe(self.expected.inputs, *keys), self.expected.device)
            if not torch.allclose(got, pack(hypothesis.change(p).forward()[0] for p in probed), rtol=0.03, atol=1e-6):
                return False
        return True

    @property
    def _forward_cause(self) -> Diagnosis | None:
        return _only(self._forward_fits)

    @cached_property
    def _backward_cause(self) -> Diagnosis:
        failing = {m.miss.name for m in self.measures.values() if m.miss}

        def fits(gradients: Results) -> bool:
            return all(self._fits(name, gradients[name], None, name in failing) for name in GRADIENTS)

        found = _only(
            [
                hypothesis
                for hypothesis, other in self._alternatives()
                if any(fits(self._gradients(other, saved)) for saved in (True, False))
            ]
        )
        return found._replace(sentence=f"in the backward pass only: {found.sentence}") if found else UNEXPLAINED

    def _gradients(self, other: list[Attention], saved: bool) -> Results:
        """The gradients of another problem; with `saved`, from the right forward pass's output and LSE."""
        pieces = []
        for asked, problem, (dout, _) in zip(self.expected.problems, other, self.expected.upstream(), strict=True):
            dq, dk, dv = (torch.zeros_like(x) for x in (problem.q, problem.k, problem.v))
            out, lse = asked.forward() if saved else (dq, dq)
            for block in problem.blocks():
                if saved:
                    rescale = (block.lse - lse[:, :, block.rows]).exp().nan_to_num(0, 0)
                    block = replace(block, probs=block.probs * rescale, out=out[:, :, block.rows])
                problem.add_qk_gradients(block, problem.logit_gradient(block, dout[:, :, block.rows]), dq, dk)
                dv[:, :, block.keys] += block.probs.mT @ dout[:, :, block.rows]
            pieces.append((dq, dk, dv))
        return {
            name: pack(sum_groups(x, self.expected.group if name in PER_KEY else 1) for x in each)
            for name, each in zip(GRADIENTS, zip(*pieces, strict=True), strict=True)
        }

    def _isolation(self, step: str, miss: Miss) -> Diagnosis:
        if step == "changed":
            return Diagnosis("input-modified", f"the call writes to its input {miss.name}")
        return UNINITIALISED if step == "refill" else Diagnosis(*ISOLATION_STEPS[step])

    def _merge(self) -> Diagnosis:
        for cause in (Clause.MASK, Clause.OUTPUT, Clause.LSE):
            if cause in self.measures:
                return self.diagnose(cause)._replace(follows=cause)
        states = self.checks.states()
        follows = Clause.EMPTY_LSE if Clause.EMPTY_LSE in self.measures else None
        if any(x.isnan().any() for x in states.values()):
            if self.checks.unwritten_states():
                return UNINITIALISED
            return Diagnosis("nan", "a state is NaN")
        if "parts" not in self.checks.observation.results:
            return UNEXPLAINED
        parts = (problems(part, self.expected.device) for part in tensors.parts(self.expected.inputs))
        empty = torch.stack([pack(problem.forward()[1] for problem in part) for part in parts]) == -math.inf
        sentinels = states["lse"][empty & (states["lse"] != -math.inf)]
        return self._sentinel(sentinels)._replace(follows=follows) if len(sentinels) else UNEXPLAINED


def _only(fitting: list[Hypothesis]) -> Diagnosis | None:
    """The cause, if every hypothesis that fits names the same one."""
    return Diagnosis(*fitting[0][:2]) if len({hypothesis.id for hypothesis in fitting}) == 1 else None
