"""An additive bias. One named after a mask's pattern is -inf where that mask hides."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.noise import noise
from attn_conformance.cases.patterns import PATTERNS, pattern
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import choice

if TYPE_CHECKING:
    from torch import Tensor

_BIASES = ("dense", "keys", "per-head", "common", "low", *PATTERNS)


def random_bias(device: Any, dtype: Any, *, shape: tuple[int, ...], stream: int, mean: int) -> Tensor:
    return noise(device, None, stream=stream, shape=shape).mul_(2).add_(mean).to(dtype)


def hidden_by(bias: Tensor, kept: Tensor) -> Tensor:
    return bias.masked_fill(~kept, -math.inf)


def flat_bias(bias: Tensor) -> Tensor:
    return bias.masked_fill(bias.isfinite(), 0)


def _shape(case: Fields) -> tuple[int, ...]:
    batch, heads, queries, keys = case.score_shape
    planes = {"per-head": (1, heads), "common": (1, 1)}.get(case.bias or "", (batch, heads))
    return *planes, 1 if case.bias == "keys" else queries, keys


def _tensors(case: Fields) -> Recipe:
    mean = -20000 if case.bias == "low" else 0
    yield Assignment("bias", random_bias, "device", "dtype", shape=_shape(case), stream=case.stream(6), mean=mean)
    if case.bias in PATTERNS:
        yield from pattern("kept", case.bias, case, case.stream(7))
        yield Assignment("bias", hidden_by, "bias", "kept")


FEATURE = Feature(
    "bias",
    choice("bias", _BIASES),
    draw=lambda draw: draw.rarely("bias", *_BIASES),
    words={"bias": "bias"},
    keywords=("bias",),
    other_names=("attn_bias",),
    tensors=_tensors,
    elements=lambda case: math.prod(_shape(case)),
    axes={"bias": "bhqk"},
    neutral=flat_bias,
    diagnoses=("bias-ignored",),
)
