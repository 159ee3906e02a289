"""The patterns of explicit masks. Each says which keys are kept, and broadcasts to `shape`: [B, H, Sq, Sk]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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


def grid(device: Any, q_lens: Lengths, kv_lens: Lengths) -> tuple[Tensor, ...]:
    """The sequence, the query, the key, and the position of the sequence's first query. Each has four axes."""
    import torch

    sequence = torch.arange(len(q_lens), device=device)
    row = torch.arange(max(q_lens), device=device)
    key = torch.arange(max(kv_lens), device=device)
    first = torch.tensor(kv_lens, device=device) - torch.tensor(q_lens, device=device)
    return sequence.view(-1, 1, 1, 1), row[None, None, :, None], key[None, None, None], first.view(-1, 1, 1, 1)


def draft_tree(device: Any, q_lens: Lengths, kv_lens: Lengths) -> Tensor:
    """The queries are a tree of draft tokens. Each sees the keys before the tree, its ancestors and itself."""
    sequence, token, key, first = grid(device, q_lens, kv_lens)
    kept = key < first
    for _ in range(max(q_lens).bit_length() + 1):
        kept = kept | (key - first == token)
        token = (token - 1).clamp(min=0) // (2 + sequence % 3)
    return kept


def documents(device: Any, q_lens: Lengths, kv_lens: Lengths) -> Tensor:
    """Documents of 1 to 130 tokens lie end to end, and a query sees its own."""
    sequence, row, key, first = grid(device, q_lens, kv_lens)

    def document(position: Tensor) -> Tensor:
        turns = (position + 11 * sequence) // 253
        place = (position + 11 * sequence) % 253
        return 6 * turns + sum(place >= end for end in (5, 6, 43, 59, 123))

    return document(key) == document(row + first)


def prefix_lm(device: Any, q_lens: Lengths, kv_lens: Lengths) -> Tensor:
    """Causal, but that every query sees the whole of a prefix, which ends among the queries."""
    sequence, row, key, first = grid(device, q_lens, kv_lens)
    return (key <= row + first) | (key <= first + max(q_lens) // (2 + sequence % 3))


def sparse_blocks(device: Any, *, shape: Shape, stream: int) -> Tensor:
    """Each head keeps its own blocks of 64 by 64, about two in five."""
    batch, heads, queries, keys = shape
    blocks = (batch, heads, (queries + 63) // 64, (keys + 63) // 64)
    kept = noise(device, None, stream=stream, shape=blocks) > 0.25
    return kept.repeat_interleave(64, 2).repeat_interleave(64, 3)[:, :, :queries, :keys].contiguous()


_OF_POSITIONS = {"tree": draft_tree, "documents": documents, "prefix": prefix_lm}
_NOISY = {"random": random_keys, "heads": random_keys, "rows": empty_rows, "block-sparse": sparse_blocks}
FOR_EACH_HEAD = ("heads", "block-sparse")
PATTERNS = (*_NOISY, "left-pad", "right-pad", "blocks", "single", "everything", *_OF_POSITIONS)


def pattern(target: str, kind: str, case: Fields, stream: int) -> Assignment:
    shape = case.score_shape if kind in FOR_EACH_HEAD else (case.batch, 1, *case.score_shape[2:])
    if kind in _NOISY:
        return Assignment(target, _NOISY[kind], "device", shape=shape, stream=stream)
    if kind in _OF_POSITIONS:
        return Assignment(target, _OF_POSITIONS[kind], "device", "q_lens", "kv_lens")
    if kind in ("left-pad", "right-pad"):
        return Assignment(target, padding, "device", shape=shape, left=kind == "left-pad")
    return Assignment(target, {"blocks": blocks, "single": single_key}.get(kind, no_key), "device", shape=shape)


def elements(kind: str | None, case: Fields) -> int:
    batch, heads, queries, keys = case.score_shape
    if kind in ("left-pad", "right-pad"):
        return batch * keys
    if kind in FOR_EACH_HEAD:
        return batch * heads * queries * keys
    if kind in _NOISY or kind in _OF_POSITIONS:
        return batch * queries * keys
    return queries * keys
