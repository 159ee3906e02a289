"""Rotary embedding of the first columns of Q and of the appended keys. The value says how many columns."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import SWITCH, WHOLE
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor

_KEYWORDS = ("rotary_cos", "rotary_sin", "rotary_interleaved")


def rotations(device: Any, dtype: Any, *, positions: int, pairs: int) -> tuple[Tensor, Tensor]:
    """The cosines and the sines, [positions, pairs]. Angles are whole steps of a circle, so every machine agrees."""
    import torch

    circle = torch.tensor([round(math.cos(step * math.pi / 2048), 6) for step in range(4096)]).to(device, dtype)
    speeds = torch.tensor([2 * int(325 / 100 ** (pair / pairs)) + 1 for pair in range(pairs)], device=device)
    steps = torch.arange(positions, device=device)[:, None] * speeds
    return circle[steps % 4096], circle[(steps - 1024) % 4096]


def _tensors(case: Fields) -> Recipe:
    # Libraries ask for a row for each slot of the cache, so this covers the widest padding of any layout.
    positions = max(case.kv) + 4 * max(case.page or 0, 256)
    sizes = {"positions": positions, "pairs": (case.rotary or 0) // 2}
    yield Assignment("rotary_cos rotary_sin", rotations, "device", "dtype", **sizes)


def _check(case: Fields) -> None:
    if not 2 <= (case.rotary or 0) <= case.d or (case.rotary or 0) % 2:
        raise InputError(f"rotary takes an even number of columns, from 2 to d = {case.d}")
    if max(case.q) > 1 and not (case.causal and (case.align == "br" or case.q == case.kv)):
        raise InputError("rotary needs causal=br, or one query a sequence; libraries differ on the positions otherwise")
    if case.shapes_logits:
        raise InputError("rotary needs ordinary logits")


def _draw(draw: Draw) -> int | None:
    return draw.pick(draw.fields["d"], 16, 32) if draw.fields["append"] and draw.now_and_then("rotary", 60) else None


FEATURE = Feature(
    "rotary",
    WHOLE,
    check=_check,
    only_with="append",
    not_with=("leftpad",),  # libraries differ on whether the padding counts toward a position
    draw=_draw,
    words={"rotary": "rotary embedding"},
    keywords=_KEYWORDS,
    companions=dict.fromkeys(_KEYWORDS, _KEYWORDS),
    off_defaults={"rotary_cos": (), "rotary_sin": ()},
    arguments=lambda case: (None, None, case.interleaved if case.rotary else None),
    tensors=_tensors,
    axes={"rotary_cos": "..", "rotary_sin": ".."},
    diagnoses=("rotary-ignored", "rotary-pairs", "rotary-position"),
)

# Each even column is paired with the next. Otherwise the first half of the columns is paired with the second.
INTERLEAVED = Feature(
    "interleaved", SWITCH, only_with="rotary", draw=lambda draw: bool(draw.fields["rotary"]) and draw.chance(50)
)
