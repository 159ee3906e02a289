"""Makes a failing case smaller, one axis at a time. Hypothesis can shrink only the cases that it drew itself."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attn_conformance.cases import Capabilities, Case, features
from attn_conformance.cases.user_input import InputError

Changes = dict[str, Any]


class ShrinkAxis(NamedTuple):
    smaller_values: Callable[[Case], Sequence[Any]]  # those below the case's own, from the least up
    changes: Callable[[Case, Any], Changes]  # to the case's fields, for one of those values


def _switching_off(key: str, default: object) -> ShrinkAxis:
    return ShrinkAxis(
        smaller_values=lambda case: [default] if getattr(case, key) != default else [],
        changes=lambda case, value: {key: value},
    )


def _cutting_lengths(sides: Sequence[str], tile: int) -> ShrinkAxis:
    """Cuts every sequence to some length, in its queries, its keys or both."""

    def smaller_values(case: Case) -> range:
        longest = [max(getattr(case, side)) for side in sides]
        return range(tile, min(longest), tile)

    def changes(case: Case, most: int) -> Changes:
        cut: Changes = {side: tuple(min(length, most) for length in getattr(case, side)) for side in sides}
        if case.parts and "kv" in sides:  # the parts must add up to the keys
            cut["parts"] = (most // 2, most - most // 2)
        return cut

    return ShrinkAxis(smaller_values, changes)


def _window(case: Case) -> tuple[int | None, int | None]:
    return case.window or (None, None)


_KV_HEADS = ShrinkAxis(
    smaller_values=lambda case: range(1, case.kv_heads),
    changes=lambda case, count: {"kv_heads": count, "heads": count * case.heads // case.kv_heads},
)
_GROUP = ShrinkAxis(
    smaller_values=lambda case: range(1, case.heads // case.kv_heads),
    changes=lambda case, size: {"heads": size * case.kv_heads},
)
_HEAD_DIM = ShrinkAxis(
    smaller_values=lambda case: [d for d in (16, 32, 64, 128) if d < case.d], changes=lambda case, d: {"d": d, "dv": d}
)
_FIRST_SEQUENCES = ShrinkAxis(
    smaller_values=lambda case: range(1, case.batch),
    changes=lambda case, count: {"q": case.q[:count], "kv": case.kv[:count]},
)
_LAST_SEQUENCES = ShrinkAxis(
    smaller_values=lambda case: range(1, case.batch) if case.ragged else (),
    changes=lambda case, count: {"q": case.q[-count:], "kv": case.kv[-count:]},
)
_WINDOW_LEFT = ShrinkAxis(
    smaller_values=lambda case: range(_window(case)[0] or 0),
    changes=lambda case, left: {"window": (left, _window(case)[1])},
)
_CHUNK = ShrinkAxis(smaller_values=lambda case: range(1, case.chunk or 0), changes=lambda case, size: {"chunk": size})
# Those that most often do not matter come first, so that the long searches are made on cheap cases.
_AXES = (
    _KV_HEADS,
    _GROUP,
    _HEAD_DIM,
    _FIRST_SEQUENCES,
    _LAST_SEQUENCES,
    *(_switching_off(feature.key, feature.default) for feature in features.ALL),
    _WINDOW_LEFT,
    _CHUNK,
)


def smallest(case: Case, fails: Callable[[Case], bool], domain: Capabilities | None = None) -> Case:
    """A case that still fails. `fails` is asked about a case more than once, so it should remember.

    Lengths are cut to whole tiles of `domain`: a search among all lengths would meet few that the kernel takes.
    """
    tile = domain.length_multiple if domain else 1
    axes = (*_AXES, *(_cutting_lengths(sides, tile) for sides in (("q", "kv"), ("q",), ("kv",))))
    while True:
        before = case
        for bisecting in (False, True):
            for axis in axes:
                case = _along(axis, case, fails, bisecting=bisecting)
        if case == before:
            return case


def _along(axis: ShrinkAxis, case: Case, fails: Callable[[Case], bool], *, bisecting: bool) -> Case:
    """Without `bisecting`, only the least value is tried."""
    values = axis.smaller_values(case)
    least_failing = case

    def fails_at(value: object) -> bool:
        nonlocal least_failing
        try:
            smaller = case.but(**axis.changes(case, value))
        except InputError:  # the other fields do not go with that value
            return False
        if not fails(smaller):
            return False
        least_failing = smaller
        return True

    # Bisection only goes down from a failure, so the last one that it meets is the least.
    bisect_left(values if bisecting else values[:1], True, key=fails_at)
    return least_failing
