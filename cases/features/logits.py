"""Every logit lies near one number."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.features.values import check_scale
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import NUMBER, finite
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor


def first_coordinates(q: Tensor, k: Tensor, *, of_q: float, of_k: float) -> tuple[Tensor, Tensor]:
    q[..., 0] = of_q
    k[..., 0] = of_k
    return q, k


def _tensors(case: Fields) -> Recipe:
    product = (case.logits or 0) / case.softmax_scale
    root = 2.0 ** (math.frexp(product)[1] // 2)
    yield Assignment("q k", first_coordinates, "q", "k", of_q=root, of_k=product / root)


def _check(case: Fields) -> None:
    finite("logits", case.logits, 1e6)
    if case.values not in ("normal", "offset"):
        raise InputError(f"logits and values={case.values} both set the logits; give one")
    check_scale(case)


def _draw(draw: Draw) -> float | None:
    if draw.chance(15) and draw.fields["scale"] != 0 and draw.fields["values"] in ("normal", "offset"):
        return draw.pick(-100.0, 100.0, -1e4, 1e4, -6e4, -1e5)
    return None


FEATURE = Feature("logits", NUMBER, check=_check, draw=_draw, tensors=_tensors)
