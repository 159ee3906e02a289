"""The scale multiplies each dot product. Every problem has one, so the oracle applies it itself."""

import math
from collections.abc import Iterator

from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis, Meaning


class Scale(Meaning):
    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        usual = 1 / math.sqrt(problem.q.shape[2])
        if self.value != usual:
            yield Hypothesis("scale-ignored", "scale ignored: matches 1 / sqrt(d)", {"scale": usual})
        yield Hypothesis("scale-ignored", "no scale is applied to the logits", {"scale": 1.0})

    def script_logits(self) -> str:
        return f"s * {self.value!r}"


MEANING = Scale
