"""A `mask_mod` and a `score_mod` of the gallery, and a kernel's own extension, which stands for such functions."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from attn_conformance.cases import gallery
from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import Syntax, bounded, choice
from attn_conformance.cases.user_input import InputError

# A function is told the index of each key, so KV cannot be cut in parts. Under a score_mod a weight can underflow to
# 0, which would look like dropout's doing.
_NOT_WITH = ("parts",)
_MOST_SCORES = 2**34  # the function is evaluated on each, to find the keys that a query sees


def _check(case: Fields) -> None:
    bounded("with a function or an extension, heads x queries x keys", [case.scores], 0, _MOST_SCORES)


def _of_gallery(key: str, makers: Mapping[str, Callable[..., Any]], **more: Any) -> Feature:
    def making(target: str, case: Fields) -> list[Assignment]:
        return [Assignment(target, makers[getattr(case, key)], "device", "q_lens", "kv_lens", shape=case.score_shape)]

    return Feature(
        key,
        choice(key, makers),
        check=_check,
        draw=lambda draw: draw.pick(*makers) if draw.now_and_then(key, 25) else None,
        words={key: key},
        keywords=(key,),
        off_defaults={key: ()},  # so that a kernel's own `mask_mode=0` is not taken for a slip
        tensors=lambda case: making(key, case),
        storage=lambda case: making(f"{key}_in", case),  # anew, with its tensors on the kernel's device
        **more,
    )


def extension_name(text: str) -> str:
    if not re.fullmatch(r"\w{1,64}", text):
        raise ValueError(text)
    return text.lower()


def _check_extension(case: Fields) -> None:
    _check(case)
    if case.reuse == "graph":  # the graph would be captured with the arguments of another case
        raise InputError("extension cannot be combined with reuse=graph")


def _draw_extension(draw: Draw) -> str | None:
    if not draw.extensions or not draw.sometimes("extension", 50):
        return None
    return draw.pick(*draw.extensions)


MASK_MOD = _of_gallery(
    "mask_mod", gallery.MASK_MODS, not_with=_NOT_WITH, diagnoses=("mask-mod-ignored", "mask-mod-misindexed")
)
SCORE_MOD = _of_gallery(
    "score_mod",
    gallery.SCORE_MODS,
    not_with=(*_NOT_WITH, "dropout"),
    diagnoses=("score-mod-ignored", "score-mod-misindexed"),
)
EXTENSION = Feature(
    "extension",
    Syntax(extension_name, "the name of one of the kernel's extensions"),
    check=_check_extension,
    not_with=(*_NOT_WITH, "mask_mod", "score_mod"),
    draw=_draw_extension,
    words={"extension": "extension"},
    option="extensions",
    diagnoses=("extension-ignored", "extension-misindexed"),
)
