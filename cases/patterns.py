"""The patterns of explicit masks. Each says which keys are kept, and broadcasts to `shape`: [B, H, Sq, Sk]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases.fields import Fields
from attn_conformance.cases.noise import noise
from attn_conformance.cases.recipes import Assignment

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, int, int, int]


def random_keys(device: Any, *, shape: Shape, stream: int) -> Tensor:
    return noise(device, None, stream=stream, shape=shape) > 0


def empty_rows(device: Any, *, shape: Shape, stream: int) -> Tensor:
    """Lone empty rows, and from row 64 on whole tiles of them."""
    import torch

    row = torch.arange(shape[2], device=device)[:, None]
    return (noise(device, None, stream=stream, shape=shape) > -1) & (row % 3 != 1) & (row < 64)


def padding(device: Any, *, shape: Shape, left: bool) -> Tensor:
    import torch

    key = torch.arange(shape[3], device=device)
    padded = (shape[3] + 1) // (2 + torch.arange(shape[0], device=device)).view(-1, 1, 1, 1)
    return key >= padded if left else key < shape[3] - padded


def blocks(device: Any, *, shape: Shape) -> Tensor:
    import torch

    row, key = (torch.arange(size, device=device) for size in shape[2:])
    return (row[:, None] // 16 % 3 == -(key // 32) % 3)[None, None]


def single_key(device: Any, *, shape: Shape) -> Tensor:
    import torch

    row, key = (torch.arange(size, device=device) for size in shape[2:])
    return ((row[:, None] * 7 + 3) % max(len(key), 1) == key)[None, None]


def no_key(device: Any, *, shape: Shape) -> Tensor:
    import torch

    return torch.zeros(1, 1, *shape[2:], dtype=torch.bool, device=device)


PATTERNS = ("random", "heads", "rows", "left-pad", "right-pad", "blocks", "single", "everything")


def pattern(target: str, kind: str, case: Fields, stream: int) -> Assignment:
    shape = case.score_shape if kind == "heads" else (case.batch, 1, *case.score_shape[2:])
    if kind in ("random", "heads", "rows"):
        return Assignment(target, empty_rows if kind == "rows" else random_keys, "device", shape=shape, stream=stream)
    if kind in ("left-pad", "right-pad"):
        return Assignment(target, padding, "device", shape=shape, left=kind == "left-pad")
    return Assignment(target, {"blocks": blocks, "single": single_key}.get(kind, no_key), "device", shape=shape)


def elements(kind: str | None, case: Fields) -> int:
    batch, heads, queries, keys = case.score_shape
    planes = {"heads": batch * heads, "random": batch, "rows": batch}.get(kind or "", 1)
    return batch * keys if kind in ("left-pad", "right-pad") else planes * queries * keys
