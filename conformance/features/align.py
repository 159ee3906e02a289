"""Query i sits at position i + Sk - Sq when aligned bottom-right, and at position i when aligned top-left."""

from collections.abc import Iterator

from attn_conformance.cases import features as asked
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Hypothesis, Meaning


def shift(align: str, queries: int, keys: int) -> int:
    return keys - queries if align == "br" else 0


class Align(Meaning):
    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        positional = [problem.options.get(keyword) for keyword, each in asked.BY_KEYWORD.items() if each.positional]
        position_matters = any(value is not None and value is not False for value in positional)
        if position_matters and problem.q_lens != problem.kv_lens:
            words = {"br": "bottom-right", "tl": "top-left"}
            other = "tl" if self.value == "br" else "br"
            yield Hypothesis("causal-alignment", f"aligned {words[other]}, {words[self.value]} asked", {"align": other})


MEANING = Align
