"""K and V stored in fp8, each with a scale that dequantises it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import SWITCH
from attn_conformance.cases.words import InputError

if TYPE_CHECKING:
    from torch import Tensor

# Powers of two, so that dequantised fp8 is exact in 16 bits.
_SCALES = {"k": 0.5, "v": 4.0}


def quantised(x: Tensor, *, scale: float) -> Tensor:
    import torch

    return (x / scale).to(torch.float8_e4m3fn)


def exact_in_fp8(x: Tensor, *, scale: float) -> Tensor:
    return quantised(x, scale=scale).float() * scale


def _check(case: Fields) -> None:
    if case.dtype == "fp32" or case.shapes_logits:
        raise InputError("fp8 needs a 16-bit dtype and ordinary logits")


FEATURE = Feature(
    "fp8",
    SWITCH,
    check=_check,
    words={"fp8": "fp8 KV"},
    keywords=("k_scale", "v_scale"),
    arguments=lambda case: tuple(scale if case.fp8 else None for scale in _SCALES.values()),
    tensors=lambda case: (Assignment(x, exact_in_fp8, x, scale=scale) for x, scale in _SCALES.items()),
    storage=lambda case: (Assignment(f"{x}_in", quantised, f"{x}_in", scale=scale) for x, scale in _SCALES.items()),
)
