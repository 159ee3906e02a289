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

_BIASES = ("dense", "keys", "low", *PATTERNS)


def random_bias(device: Any, dtype: Any, *, shape: tuple[int, ...], stream: int, mean: int) -> Tensor:
    return noise(device, None, stream=stream, shape=shape).mul_(2).add_(mean).to(dtype)


def hiding(bias: Tensor, kept: Tensor) -> Tensor:
    return bias.masked_fill(~kept, -math.inf)


def flat_bias(bias: Tensor) -> Tensor:
    return bias.masked_fill(bias.isfinite(), 0)


def _shape(case: Fields) -> tuple[int, ...]:
    return case.batch, case.heads, 1 if case.bias == "keys" else max(case.q), max(case.kv)


def _tensors(case: Fields) -> Recipe:
    mean = -20000 if case.bias == "low" else 0
    yield Assignment("bias", random_bias, "device", "dtype", shape=_shape(case), stream=case.stream(6), mean=mean)
    if case.bias in PATTERNS:
        yield pattern("kept", case.bias, case, case.stream(7))
        yield Assignment("bias", hiding, "bias", "kept")


FEATURE = Feature(
    "bias",
    choice("bias", _BIASES),
    draw=lambda draw: draw.rarely("bias", *_BIASES),
    words={"bias": "bias"},
    keywords=("bias",),
    other_names=("attn_bias",),
    tensors=_tensors,
    elements=lambda case: math.prod(_shape(case)),
    neutral=flat_bias,
    diagnoses=("bias-ignored",),
)
