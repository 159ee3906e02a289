"""ALiBi: each head's logits fall with distance, at its own slope."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import SWITCH

if TYPE_CHECKING:
    from torch import Tensor


def slopes(device: Any, *, heads: int) -> Tensor:
    import torch

    return (1 / (2 + 3 * torch.arange(heads))).to(device)


def flat_slopes(alibi_slopes: Tensor) -> Tensor:
    return alibi_slopes * 0


FEATURE = Feature(
    "alibi",
    SWITCH,
    draw=lambda draw: draw.rarely("alibi", True),
    words={"alibi": "ALiBi slopes"},
    keywords=("alibi_slopes",),
    other_names=("alibi",),
    tensors=lambda case: [Assignment("alibi_slopes", slopes, "device", heads=case.heads)],
    axes={"alibi_slopes": "h"},
    neutral=flat_slopes,
    positional=True,
    diagnoses=("alibi-ignored", "lse-alibi-shift"),
)
