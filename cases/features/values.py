"""Inputs that are more than noise. The first coordinate of Q and K moves the logits; the others keep them uneven."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import choice
from attn_conformance.cases.user_input import InputError

if TYPE_CHECKING:
    from torch import Tensor

_VALUES = ("normal", "offset", "peaked", "rising", "spike-first", "spike-last", "segments", "flat")


def near_three(v: Tensor) -> Tensor:
    return v.div_(4).add_(3)


def flat(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Channels that are the same for every key. A kernel that scales a channel by its spread divides by 0."""
    k[..., -1] = 1
    v[..., v.shape[-1] // 2] = 0
    v[..., 0] = 1.5
    return k, v


def peaked(q: Tensor) -> Tensor:
    return q.mul_(4)


def rising(q: Tensor, k: Tensor, kv_lens: tuple[int, ...], *, last: float) -> tuple[Tensor, Tensor]:
    import torch

    q[..., 0] = 32
    progress = torch.cat([(torch.arange(n) + 1) / n for n in kv_lens])
    k[..., 0] = (progress[:, None] * last).to(k.device)
    return q, k


def spike(q: Tensor, k: Tensor, kv_lens: tuple[int, ...], *, key: int, height: float) -> tuple[Tensor, Tensor]:
    q[..., 0] = 32
    k[..., 0] = 0 * height
    for sequence in filter(len, k.split(kv_lens)):
        sequence[key, :, 0] = height
    return q, k


def segments(q: Tensor, k: Tensor, v: Tensor, kv_lens: tuple[int, ...], *, step: float) -> tuple[Tensor, ...]:
    """Each run of keys has its own level of logits and its own column of V, so the output shows each run's weight."""
    import torch

    runs = min(64, v.shape[2])
    run = torch.cat([torch.arange(n) * runs // max(n, 1) for n in kv_lens]).to(k.device)[:, None]
    q[..., 0] = 8
    k[..., 0] = run * 5 % 7 * step
    own_column = run[..., None] == torch.arange(v.shape[2], device=v.device) % runs
    return q, k, v.div_(4).add_(3).mul_(own_column)


def _tensors(case: Fields) -> Recipe:
    scale = case.softmax_scale
    if case.values == "offset":
        yield Assignment("v", near_three, "v")
    elif case.values == "flat":
        yield Assignment("k v", flat, "k", "v")
    elif case.values == "peaked":
        yield Assignment("q", peaked, "q")
    elif case.values == "segments":
        yield Assignment("q k v", segments, "q", "k", "v", "kv_lens", step=0.5 / scale / 8)
    elif case.values == "rising":
        yield Assignment("q k", rising, "q", "k", "kv_lens", last=min(2 * max(case.kv), 200) / scale / 32)
    else:
        key = 0 if case.values == "spike-first" else -1
        yield Assignment("q k", spike, "q", "k", "kv_lens", key=key, height=300 / scale / 32)


def check_scale(case: Fields) -> None:
    if case.shapes_logits and abs(case.softmax_scale) < 2**-8:
        raise InputError("logits and values need a scale of at least 2^-8 in magnitude")


def _draw(draw: Draw) -> str | None:
    if not draw.chance(30):
        return None
    if draw.fields["scale"] == 0:  # then nothing can move the logits
        return draw.pick("normal", "offset")
    return draw.pick(*_VALUES)


FEATURE = Feature("values", choice("values", _VALUES), check=check_scale, draw=_draw, tensors=_tensors)
