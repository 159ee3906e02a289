"""The patterns of explicit masks. Each says which keys are kept, and broadcasts to `shape`: [B, H, Sq, Sk]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attn_conformance.cases import gallery
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.noise import noise
from attn_conformance.cases.recipes import Assignment

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, int, int, int]
Lengths = tuple[int, ...]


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

    row = torch.arange(shape[2], device=device)
    key = torch.arange(shape[3], device=device)
    return (row[:, None] // 16 % 3 == -(key // 32) % 3)[None, None]


def single_key(device: Any, *, shape: Shape) -> Tensor:
    import torch

    row = torch.arange(shape[2], device=device)
    key = torch.arange(shape[3], device=device)
    return ((row[:, None] * 7 + 3) % max(len(key), 1) == key)[None, None]


def no_key(device: Any, *, shape: Shape) -> Tensor:
    import torch

    return torch.zeros(1, 1, *shape[2:], dtype=torch.bool, device=device)


def draft_tree(device: Any, q_lens: Lengths, kv_lens: Lengths, shape: Shape) -> Any:
    """The queries are a tree of draft tokens. Each sees the keys before the tree, its ancestors and itself."""
    first = gallery.first_positions(device, q_lens, kv_lens)

    def mask_mod(b: Tensor, h: Tensor, token: Tensor, key: Tensor) -> Tensor:
        kept = key < first[b]
        for _ in range(shape[2].bit_length() + 1):
            kept = kept | (key - first[b] == token)
            token = (token - 1).clamp(min=0) // (2 + b % 3)
        return kept

    return mask_mod


def written_out(mask_mod: Any, device: Any, *, shape: Shape) -> Tensor:
    """Of a function whose operations broadcast."""
    import torch

    axes = [torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape)]
    return mask_mod(*axes)


def sparse_blocks(device: Any, *, shape: Shape, stream: int) -> Tensor:
    """Each head keeps its own blocks of 64 by 64, about two in five."""
    batch, heads, queries, keys = shape
    blocks = (batch, heads, (queries + 63) // 64, (keys + 63) // 64)
    kept = noise(device, None, stream=stream, shape=blocks) > 0.25
    return kept.repeat_interleave(64, 2).repeat_interleave(64, 3)[:, :, :queries, :keys].contiguous()


_OF_POSITIONS = {"tree": draft_tree, "documents": gallery.documents, "prefix": gallery.prefix}
_NOISY = {"random": random_keys, "heads": random_keys, "rows": empty_rows, "block-sparse": sparse_blocks}
FOR_EACH_HEAD = ("heads", "block-sparse")
PATTERNS = (*_NOISY, "left-pad", "right-pad", "blocks", "single", "everything", *_OF_POSITIONS)


def pattern(target: str, kind: str, case: Fields, stream: int) -> list[Assignment]:
    shape = case.score_shape if kind in FOR_EACH_HEAD else (case.batch, 1, *case.score_shape[2:])
    if kind in _NOISY:
        return [Assignment(target, _NOISY[kind], "device", shape=shape, stream=stream)]
    if kind in _OF_POSITIONS:
        function = Assignment(target, _OF_POSITIONS[kind], "device", "q_lens", "kv_lens", shape=shape)
        return [function, Assignment(target, written_out, target, "device", shape=shape)]
    if kind in ("left-pad", "right-pad"):
        return [Assignment(target, padding, "device", shape=shape, left=kind == "left-pad")]
    return [Assignment(target, {"blocks": blocks, "single": single_key}.get(kind, no_key), "device", shape=shape)]


def elements(kind: str | None, case: Fields) -> int:
    batch, heads, queries, keys = case.score_shape
    if kind in ("left-pad", "right-pad"):
        return batch * keys
    if kind in FOR_EACH_HEAD:
        return batch * heads * queries * keys
    if kind in _NOISY or kind in _OF_POSITIONS:
        return batch * queries * keys
    return queries * keys
