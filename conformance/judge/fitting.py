"""Tests a failing kernel's results against the oracle under each hypothesis."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from attn_conformance.cases import tensors
from attn_conformance.judge.budget import ELEMENT_LIMIT, sum_groups
from attn_conformance.judge.checks import GRADIENTS, Checks
from attn_conformance.judge.compare import Miss
from attn_conformance.judge.expected import PER_KEY, Results
from attn_conformance.judge.hypotheses import Hypothesis, OtherLse, hypotheses, other_lses
from attn_conformance.judge.problems import pack, problems, visible_counts
from attn_conformance.oracle import Attention
from attn_conformance.reports.records import Clause

FORWARD = (Clause.MASK, Clause.OUTPUT, Clause.EMPTY_OUTPUT)
# Past this many logits, trying every hypothesis would take longer than the run.
_MAX_SCORES = 2**27
# A hypothesis must leave less than this share of what it sets out to explain.
_LEFT_OVER = 1 / 3


class Fits:
    """The hypotheses that agree with all that a kernel returned on one case."""

    def __init__(self, checks: Checks, misses: Mapping[Clause, Miss]) -> None:
        self.checks, self.expected, self.compare, self.got = checks, checks.expected, checks.compare, checks.got
        self.case, self.misses = self.expected.case, misses

    @cached_property
    def forward(self) -> list[Hypothesis]:
        if not self.misses.keys() & {*FORWARD}:
            return []
        return [hypothesis for hypothesis, other in self._alternatives() if self._fits_forward(hypothesis, other)]

    @cached_property
    def backward(self) -> list[Hypothesis]:
        return [
            hypothesis
            for hypothesis, other in self._alternatives()
            if any(self._fits_backward(self._gradients(other, saved)) for saved in (True, False))
        ]

    @cached_property
    def lse(self) -> list[OtherLse]:
        others = other_lses(self.case, self.expected.problems, self.checks.right["lse"], self.checks.traits.lse_base)
        skip = None if self.case.sinks else self.expected.empty
        return [other for other in others if self._fits("lse", other.values, skip, failing=True)]

    def mean_of_v(self, rows: Tensor) -> bool:
        """Whether these rows of the output hold the mean of all their sequence's V."""

        def spread(values: list[Tensor]) -> Tensor:
            pieces = zip(values, self.expected.problems, strict=True)
            return pack(x.mean(2, keepdim=True).expand(-1, -1, p.q.shape[2], -1) for x, p in pieces)

        values = [problem.v for problem in self.expected.problems]
        rounding = 4 * self.compare.reference.arithmetic.u + 1e-5
        near = (self.got["out"] - spread(values)).abs() <= rounding * spread([v.abs() for v in values])
        return bool((near | ~rows).all())

    def _alternatives(self) -> Iterator[tuple[Hypothesis, list[Attention]]]:
        for hypothesis in hypotheses(self.case) if self.case.scores <= _MAX_SCORES else ():
            yield hypothesis, [hypothesis.change(problem) for problem in self.expected.problems]

    def _fits(self, name: str, other: Tensor, skip: Tensor | None, failing: bool) -> bool:
        """Whether a result is `other` up to rounding. A failing one must also be far nearer to it than to the truth."""
        got, right = self.got[name], self.checks.right[name]
        residual, error = self.compare.error(name, got, other), self.compare.error(name, got)
        # The budget is that of the problem asked, so the difference between the two gets rounding of its own.
        apart = (other - right).abs().nan_to_num(0, 0, 0)
        if name == "lse":
            apart += other.abs().nan_to_num(0, 0, 0) / 8
        share = max(8 * self.compare.reference.arithmetic.u, 1e-3)
        slack = ELEMENT_LIMIT * self.compare.budget(name) + share * (apart + apart.mean(2, keepdim=True) + apart.mean())
        if skip is not None:
            residual, error = residual.masked_fill(skip, 0), error.masked_fill(skip, 0)
        return bool((residual <= slack).all()) and not (failing and residual.norm() >= _LEFT_OVER * error.norm())

    def _fits_forward(self, hypothesis: Hypothesis, other: list[Attention]) -> bool:
        out, lse = (pack(pieces) for pieces in zip(*(problem.forward() for problem in other), strict=True))
        seen = pack(visible_counts(problem)[0] for problem in other)
        if not seen.any():  # an output of nothing but zeros has too many possible causes
            return False
        failing = Clause.OUTPUT in self.misses or Clause.EMPTY_OUTPUT in self.misses
        # NaN in a row that the kernel takes for empty is a second fault, and no evidence against the first.
        if not self._fits("out", out, (seen == 0) & self.got["out"].isnan(), failing):
            return False
        if "lse" in self.got and not self._fits("lse", lse, seen == 0, failing=False):
            return False
        if hypothesis.id == "softcap-after-mask":
            return failing or self._probes_leak(hypothesis)
        return not any(
            self.compare.probe_misses(got, self.expected.probe_counts(keys, other), seen).any()
            for keys, got in self.checks.probes().items()
        )

    def _probes_leak(self, hypothesis: Hypothesis) -> bool:
        """Whether the probes show hidden keys at the weight that the hypothesis gives them."""
        for keys, got in self.checks.probes().items():
            probed = problems(tensors.probe(self.expected.inputs, *keys), self.expected.device)
            if not torch.allclose(got, pack(hypothesis.change(p).forward()[0] for p in probed), rtol=0.03, atol=1e-6):
                return False
        return True

    def _fits_backward(self, gradients: Results) -> bool:
        failing = {miss.name for miss in self.misses.values()}
        # Gradients that have all but vanished agree with any hypothesis under which they vanish.
        left_over = sum(float((self.got[name] - gradients[name]).norm()) for name in GRADIENTS)
        if not left_over < _LEFT_OVER * sum(float(self.got[name].norm()) for name in GRADIENTS):
            return False
        return all(self._fits(name, gradients[name], None, name in failing) for name in GRADIENTS)

    def _gradients(self, other: list[Attention], saved: bool) -> Results:
        """The gradients of another problem; with `saved`, from the right forward pass's output and LSE."""
        pieces = []
        for asked, problem, (dout, _) in zip(self.expected.problems, other, self.expected.upstream(), strict=True):
            dq, dk, dv = (torch.zeros_like(x) for x in (problem.q, problem.k, problem.v))
            state = asked.forward() if saved else None
            for block in problem.blocks():
                if state is not None:
                    out, lse = (x[:, :, block.rows] for x in state)
                    rescale = (block.lse - lse).exp().masked_fill(lse == -math.inf, 0)
                    block = replace(block, probs=block.probs * rescale, out=out)
                problem.add_qk_gradients(block, problem.logit_gradient(block, dout[:, :, block.rows]), dq, dk)
                dv[:, :, block.keys] += block.probs.mT @ dout[:, :, block.rows]
            pieces.append((dq, dk, dv))
        return {
            name: pack(sum_groups(x, self.expected.group if name in PER_KEY else 1) for x in each)
            for name, each in zip(GRADIENTS, zip(*pieces, strict=True), strict=True)
        }
