"""A mask or a bias with fewer than four axes. It broadcasts as torch does: the axes that it lacks are the first."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import WHOLE, bounded
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor


def with_rank(x: Tensor, *, rank: int) -> Tensor:
    """Only an axis of length 1 can go."""
    while x.ndim > rank and len(x) == 1:
        x = x[0]
    return x


def _storage(case: Fields) -> Recipe:
    for name in ("mask", "bias"):
        if getattr(case, name):
            yield Assignment(f"{name}_in", with_rank, f"{name}_in", rank=case.rank)


def _check(case: Fields) -> None:
    bounded("rank", [case.rank], 2, 3)
    if not (case.mask or case.bias):
        raise InputError("rank needs mask or bias")


def _draw(draw: Draw) -> int | None:
    given = draw.fields["mask"] or draw.fields["bias"]
    return draw.pick(3, 2) if given and draw.now_and_then("rank", 20) else None


FEATURE = Feature(
    "rank",
    WHOLE,
    check=_check,
    not_with=("learned",),
    draw=_draw,
    words={"rank": "mask or bias of fewer than four axes"},
    option="mask_ranks",
    optional=lambda case: True,
    storage=_storage,
)
