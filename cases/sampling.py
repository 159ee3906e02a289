"""Which queries of a huge problem are judged.

The loss is then on those queries alone, so their reference gives dK and dV for every key.
"""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import Assignment, Recipe

_TILE = 16  # the smallest that kernels use, so one query in each is one in every larger tile too
_GOLDEN = 0.6180339887  # its multiples spread evenly, and keep in step with no tile


def sample_rows(length: int, count: int, *, of_heads: range = range(1), kv_heads: int = 1) -> list[int]:
    """The rows of some KV heads, and by default those of all.

    Every head has about `count` rows: both ends, each side of the first and last edge of each tile size, and others
    spread out. Besides those, the heads take turns at one row of each tile.
    """
    if length <= count:
        return list(range(length))
    edges = {1, length - 1}
    for tile in (16, 32, 64, 128, 192, 256, 512):
        edges |= {tile, (length - 1) // tile * tile}
    parts = max(2, (count - 32) // 3)
    edges |= {part * length // parts // 64 * 64 for part in range(1, parts)}
    rows = edges | {edge - 1 for edge in edges}
    rows |= {int(part * _GOLDEN % 1 * length) for part in range(1, parts)}
    for number, start in enumerate(range(0, length, _TILE)):
        if number % kv_heads in of_heads:
            rows.add(start + int(number * _GOLDEN % 1 * _TILE))
    return sorted(row for row in rows if 0 <= row < length)


def rows_for_each_head(length: int, count: int, kv_heads: int) -> int:
    """About how many `sample_rows` gives."""
    return min(length, count + length // (_TILE * kv_heads))


def on_sample(x: Tensor, q_lens: tuple[int, ...], k: Tensor, *, count: int) -> Tensor:
    """x with zeros in place of the other rows."""
    kv_heads = k.shape[1]
    group = x.shape[1] // kv_heads
    kept = torch.zeros_like(x)
    for target, source in zip(kept.split(q_lens), x.split(q_lens), strict=True):
        if len(source) <= count:
            target.copy_(source)
            continue
        for kv_head in range(kv_heads):
            rows = sample_rows(len(source), count, of_heads=range(kv_head, kv_head + 1), kv_heads=kv_heads)
            heads = slice(kv_head * group, (kv_head + 1) * group)
            target[rows, heads] = source[rows, heads]
    return kept


def narrowed_loss(count: int | None) -> Recipe:
    if not count:
        return []
    return [Assignment(name, on_sample, name, "q_lens", "k", count=count) for name in ("dout", "dlse")]


def sampled(problem: Problem, count: int | None) -> Problem:
    return replace(problem.changed(narrowed_loss(count)), sample=count) if count else problem
