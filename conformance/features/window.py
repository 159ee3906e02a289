"""A window (L, R) keeps the keys from L before a query's position to R after it. None is unbounded."""

from collections.abc import Iterator
from typing import Any

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.features.meaning import Hypothesis, Meaning, Shape


class Window(Meaning):
    def validate(self, shape: Shape) -> None:
        sides = self.value
        is_pair = isinstance(sides, tuple | list) and len(sides) == 2
        if not is_pair or not all(side is None or side >= 0 for side in sides):
            raise InputError(f"window takes (left, right), each at least 0 or None for unbounded, not {sides}")

    def reach(self, position: Any) -> tuple[Any, Any]:
        # Callers spell "unbounded" as sys.maxsize too, which would overflow a tensor.
        left, right = self.value
        first = None if left is None or left > 2**60 else position - left
        last = None if right is None or right > 2**60 else position + right
        return first, last

    def hypotheses(self, problem: Problem) -> Iterator[Hypothesis]:
        causal = problem.options.get("causal")
        keys = max(problem.kv_lens)
        left = self.value[0]
        right = None if causal else self.value[1]
        rest = "causal attention" if causal else "full attention"
        yield Hypothesis("window-ignored", f"window ignored: matches {rest}", {"window": None})
        if left is not None and right is not None:
            yield Hypothesis("window-ignored", "the window's left side is ignored", {"window": (None, right)})
            yield Hypothesis("window-ignored", "the window's right side is ignored", {"window": (left, None)})
            yield Hypothesis("window-swapped", "the window's sides are swapped", {"window": (right, left)})
        for more_left, more_right in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)):
            if (more_left and left is None) or (more_right and right is None):
                continue
            if left is not None and (causal or right is not None):
                wanted = left + (right or 0) + 1
                sentence = f"window keeps {wanted + more_left + more_right} keys, {wanted} asked"
            else:
                sentence = f"window keeps one key {'more' if more_left + more_right > 0 else 'fewer'} than asked"
            moved_left = None if left is None else left + more_left
            moved_right = None if right is None else right + more_right
            yield Hypothesis("window-off-by-one", sentence, {"window": (moved_left, moved_right)})
        if not causal and (right is None or right > keys):
            sentence = "the window's right side is cut to Sk, which hides keys when Sq > Sk"
            yield Hypothesis("window-clamped", sentence, {"window": (left, keys)})

    def script_hidden(self) -> str:
        sides = zip(("(key < position - {})", "(key > position + {})"), self.value, strict=True)
        return " | ".join(text.format(side) for text, side in sides if side is not None)


MEANING = Window
