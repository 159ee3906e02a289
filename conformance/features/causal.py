"""A query sees no key past its own position."""

from collections.abc import Iterator
from typing import Any

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape


class Causal(Meaning):
    def validate(self, shape: Shape) -> None:
        if isinstance(self.value, str):
            raise InputError(f"causal takes True or False; for {self.value!r}, pass causal=True, align={self.value!r}")

    def reach(self, position: Any) -> tuple[Any, Any]:
        return None, position

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        left, right = problem.options.get("window") or (None, None)
        yield Hypothesis("causal-ignored", "causal ignored: later keys are attended to", {"causal": False})
        for offset, sentence in ((1, "attends to the next key too"), (-1, "does not attend to its own position")):
            # For a lone query, losing its own position cannot be told from losing the last key.
            if max(problem.q_lens) > 1 and (offset < 0 or right != 0):
                moved = {"causal": False, "window": (left, offset)}
                yield Hypothesis("causal-off-by-one", f"each query {sentence}", moved)

    def script_hidden(self) -> str:
        return "key > position"


MEANING = Causal
