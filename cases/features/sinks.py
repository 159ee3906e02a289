"""Attention sinks: one more logit for each head, with no value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.recipes import Assignment
from attn_conformance.cases.syntax import SWITCH

if TYPE_CHECKING:
    from torch import Tensor


def sink_logits(device: Any, *, heads: int, keys: int) -> Tensor:
    """Near log Sk, so that a sink takes a real share of the softmax. Quarters are exact in 16 bits."""
    import torch

    return (2 * keys.bit_length() + 3 * (torch.arange(heads, device=device) % 5)) / 4


def faint_sinks(sinks: Tensor) -> Tensor:
    return sinks * 0 - 30


FEATURE = Feature(
    "sinks",
    SWITCH,
    draw=lambda draw: draw.rarely("sinks", True),
    words={"sinks": "sinks"},
    keywords=("sinks",),
    tensors=lambda case: [Assignment("sinks", sink_logits, "device", heads=case.heads, keys=max(case.kv))],
    axes={"sinks": "h"},
    neutral=faint_sinks,
    last_part_only=True,
    diagnoses=("sinks-ignored", "lse-without-sink"),
)
