"""How Q, K, V and dO are strided. `backends/storage.py` gives each name its strides."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import Syntax
from attn_conformance.cases.user_input import InputError, one_of

if TYPE_CHECKING:
    from torch import Tensor

ORDINARY_VIEWS = ("plain", "permuted", "packed", "strided", "padded", "offset", "longer", "longer-permuted")
# K and V as the two halves of each row of one buffer. vLLM's cache is the second.
HALVES = ("halves", "halves-permuted")
ODD_VIEWS = ("broadcast", "inner", "unaligned")


def heads_alike(x: Tensor) -> Tensor:
    return x[:, :1].expand_as(x).contiguous()


def _tensors(case: Fields) -> Recipe:
    named = zip(("q", "k", "v", "dout"), case.views, strict=True)
    return (Assignment(name, heads_alike, name) for name, view in named if view == "broadcast")


def _read(text: str) -> tuple[str, ...]:
    views = tuple(one_of("view", view, (*ORDINARY_VIEWS, *HALVES, *ODD_VIEWS, "far")) for view in text.split("+"))
    if len(views) != 4:
        raise InputError("views takes four names joined by +, for Q, K, V and dO")
    q, k, v, dout = views
    if q in HALVES or dout in HALVES or (k != v and (k in HALVES or v in HALVES)):
        raise InputError("halves puts K and V in one buffer, so it is for both of them and for no other")
    return views


def _draw(draw: Draw) -> tuple[str, ...] | None:
    if draw.few_variants or not draw.sometimes("views", 15):
        return None
    views = list(ORDINARY_VIEWS)
    if draw.chance(20):  # rare, because these often kill the worker
        views += ODD_VIEWS
        if draw.fields["latent"]:
            views.remove("broadcast")
    return tuple(draw.pick(*views) for _ in range(4))


FEATURE = Feature("views", Syntax(_read), draw=_draw, words={"views": "strided views"}, tensors=_tensors)
