"""Makes a failing case smaller, one axis at a time. Hypothesis can shrink only the cases that it drew itself."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attn_conformance.cases import Case, features
from attn_conformance.cases.user_input import InputError

Changes = dict[str, Any]
# The values below a case's own, in order, and the fields that one of them changes.
Axis = Callable[[Case], tuple[Sequence[Any], Callable[[Any], Changes]]]


def _lengths_up_to(case: Case, sides: Sequence[str], most: int) -> Changes:
    changes: Changes = {side: tuple(min(n, most) for n in getattr(case, side)) for side in sides}
    return changes | ({"parts": (most // 2, most - most // 2)} if case.parts and "kv" in sides else {})


def _off(key: str, default: object) -> Axis:
    return lambda case: ([default] if getattr(case, key) != default else [], lambda value: {key: value})


def _window_left(case: Case) -> tuple[Sequence[int], Callable[[int], Changes]]:
    left, right = case.window or (None, None)
    return range(left or 0), lambda n: {"window": (n, right)}


# Those that most often do not matter come first, so that the long searches are made on cheap cases.
_AXES: tuple[Axis, ...] = (
    lambda c: (range(1, c.kv_heads), lambda n: {"kv_heads": n, "heads": n * c.heads // c.kv_heads}),
    lambda c: (range(1, c.heads // c.kv_heads), lambda n: {"heads": n * c.kv_heads}),
    lambda c: ([d for d in (16, 32, 64, 128) if d < c.d], lambda d: {"d": d, "dv": d}),
    lambda c: (range(1, c.batch), lambda n: {"q": c.q[:n], "kv": c.kv[:n]}),
    lambda c: (range(1, c.batch if c.ragged else 0), lambda n: {"q": c.q[-n:], "kv": c.kv[-n:]}),
    *(_off(feature.key, feature.default) for feature in features.ALL),
    _window_left,
    lambda c: (range(1, c.chunk or 0), lambda n: {"chunk": n}),
    lambda c: (range(1, min(max(c.q), max(c.kv))), partial(_lengths_up_to, c, ("q", "kv"))),
    lambda c: (range(1, max(c.q)), partial(_lengths_up_to, c, ("q",))),
    lambda c: (range(1, max(c.kv)), partial(_lengths_up_to, c, ("kv",))),
)


def smallest(case: Case, fails: Callable[[Case], bool]) -> Case:
    """A case that still fails. `fails` is asked about a case more than once, so it should remember."""
    while True:
        before = case
        for bisecting in (False, True):
            for axis in _AXES:
                case = _along(axis, case, fails, bisecting)
        if case == before:
            return case


def _along(axis: Axis, case: Case, fails: Callable[[Case], bool], bisecting: bool) -> Case:
    """Without `bisecting`, only the least value is tried."""
    values, changes = axis(case)
    failing = [case]

    def fails_at(value: object) -> bool:
        try:
            smaller = case.but(**changes(value))
        except InputError:
            return False
        if fails(smaller):
            failing.append(smaller)
        return failing[-1] is smaller

    bisect_left(values if bisecting else values[:1], True, key=fails_at)
    return failing[-1]
