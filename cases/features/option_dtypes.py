"""A bias or sinks in another dtype than usual. A kernel may refuse those, and may not misread them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import DTYPES, Fields, dtype_name
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import Syntax

if TYPE_CHECKING:
    from torch import Tensor


def in_other_dtype(x: Tensor, *, dtype: str) -> Tensor:
    """With values that every dtype holds, so that a kernel which casts them to Q's loses nothing."""
    import torch

    return x.bfloat16().half().to({"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[dtype])


def _of(option: str) -> Feature:
    key = f"{option}_dtype"

    def draw(draw: Draw) -> str | None:
        wanted = draw.fields[option] and not draw.few_variants and draw.chance(15)
        return draw.pick(*DTYPES) if wanted else None

    def tensors(case: Fields) -> list[Assignment]:
        return [Assignment(option, in_other_dtype, option, dtype=getattr(case, key))]

    return Feature(
        key,
        Syntax(dtype_name),
        only_with=option,
        not_with=("learned",),
        draw=draw,
        optional=lambda case: True,
        tensors=tensors,
    )


BIAS_DTYPE = _of("bias")
SINKS_DTYPE = _of("sinks")
