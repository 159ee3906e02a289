"""Top-k sparse attention: each query lists the keys that it sees, and -1 pads the list."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.noise import noise
from attn_conformance.cases.recipes import Assignment, Recipe
from attn_conformance.cases.syntax import WHOLE, bounded

if TYPE_CHECKING:
    from torch import Tensor


def key_lists(device: Any, q_lens: tuple[int, ...], kv_lens: tuple[int, ...], *, length: int, stream: int) -> Tensor:
    """[B, Sq, length], of distinct keys in no order. Lists are in turn full, padded in three ways, and empty."""
    import torch

    lengths = torch.tensor(kv_lens, device=device)[:, None, None]
    key = torch.arange(max(*kv_lens, length), device=device)
    slot = torch.arange(length, device=device)
    ranks = noise(device, None, stream=stream, shape=(len(q_lens), max(q_lens), len(key)))
    ranks = ranks + 100 * (key >= lengths)  # keys past a sequence's end come last
    lists = ranks.argsort(dim=2, stable=True)[..., :length]

    turn = (torch.arange(len(q_lens))[:, None] + torch.arange(max(q_lens))).to(device) % 5
    none = slot < 0
    paddings = torch.stack([none, slot > length // 3, slot < length // 2, ~none, slot % 2 == 1])
    return lists.masked_fill(paddings[turn] | (lists >= lengths), -1).int()


def _tensors(case: Fields) -> Recipe:
    yield Assignment("indices", key_lists, "device", "q_lens", "kv_lens", length=case.topk, stream=case.stream(8))


FEATURE = Feature(
    "topk",
    WHOLE,
    check=lambda case: bounded("topk", [case.topk], 1, 2**16),
    not_with=("parts",),
    draw=lambda draw: max(1, draw.length(300)) if draw.now_and_then("topk", 30) else None,
    words={"topk": "lists of keys"},
    keywords=("indices",),
    off_defaults={"indices": ()},
    tensors=_tensors,
    elements=lambda case: case.batch * max(case.q) * max(*case.kv, case.topk or 0),
    axes={"indices": "bq."},
    diagnoses=("indices-ignored", "indices-padding-read", "indices-cut-at-padding"),
)
