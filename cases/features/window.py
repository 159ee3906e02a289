"""A sliding window: how many keys a query sees before and after its own position."""

from collections.abc import Iterator

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields, Window
from attn_conformance.cases.syntax import Syntax, bounded, integer


def _read(text: str) -> Window | None:
    left, right = (integer(side) if side else None for side in text.split(":"))
    return None if left is None and right is None else (left, right)


def _spell(window: Window) -> str:
    return ":".join("" if side is None else str(side) for side in window)


def _draw_side(draw: Draw) -> int | None:
    return None if draw.chance(30) else max(0, draw.length(300) - 1)


def _draw(draw: Draw) -> Window | None:
    if not draw.sometimes("window", 40):
        return None
    causal = draw.fields["causal"]
    left = _draw_side(draw)
    right = _draw_side(draw)
    if right and not causal and not draw.take("lookahead"):
        right = 0
    return left, None if causal and draw.few_variants else right


def _needs(case: Fields) -> Iterator[str]:
    if case.window:
        yield "window"
        if case.window[1] and not case.causal:
            yield "lookahead"


FEATURE = Feature(
    "window",
    Syntax(_read, "L:R, where an empty side is unbounded", _spell),
    check=lambda case: bounded("a window side", case.window or (), 0, 2**30),
    draw=_draw,
    words={"window": "window", "lookahead": "window that ends past the diagonal"},
    needs=_needs,
    keywords=("window",),
    other_names=("window_size", "sliding_window", "window_left", "local_window_size"),
    positional=True,
    diagnoses=("window-ignored", "window-off-by-one", "window-swapped", "window-clamped"),
)
