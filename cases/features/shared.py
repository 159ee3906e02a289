"""Every request starts with the same keys and values, and the pages that they fill are stored once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import WHOLE
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor


def common_prefix(x: Tensor, kv_lens: tuple[int, ...], *, keys: int) -> Tensor:
    for sequence in x.split(kv_lens)[1:]:
        sequence[:keys] = x[:keys]
    return x


def _check(case: Fields) -> None:
    if not 1 <= (case.shared or 0) <= min(case.held):
        raise InputError(f"shared takes from 1 to the {min(case.held):,} keys that the shortest sequence has stored")


def _draw(draw: Draw) -> int | None:
    if len(draw.fields["kv"]) == 1 or 0 in draw.fields["kv"] or not draw.now_and_then("shared", 30):
        return None
    keys = max(1, draw.length(600))
    if not draw.fields["parts"]:  # those add up to the length as it is
        draw.fields["kv"] = tuple(length + keys for length in draw.fields["kv"])
    return keys


FEATURE = Feature(
    "shared",
    WHOLE,
    check=_check,
    not_with=("parts", "poison"),
    draw=_draw,
    words={"shared": "pages shared between requests"},
    tensors=lambda case: [Assignment(x, common_prefix, x, "kv_lens", keys=case.shared) for x in "kv"],
    forward_only=True,  # a shared page's gradient belongs to no one request
)
