"""Which queries of a huge problem are judged.

The loss is then on those queries alone, so their reference gives dK and dV for every key.
"""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases.problem import Problem
from attn_conformance.cases.recipes import Assignment, Recipe


def sample_rows(length: int, count: int) -> list[int]:
    """About `count` rows: both ends, each side of the first and last edge of each tile size, and others spread out."""
    if length <= count:
        return list(range(length))
    edges = {edge for tile in (16, 32, 64, 128, 192, 256, 512) for edge in (tile, (length - 1) // tile * tile)}
    spread = range(1, max(2, (count - 32) // 3))
    edges |= {1, length - 1, *(n * length // spread.stop // 64 * 64 for n in spread)}
    rows = {*edges, *(edge - 1 for edge in edges), *(int(n * 0.6180339887 % 1 * length) for n in spread)}
    return sorted(row for row in rows if 0 <= row < length)


def on_sample(x: Tensor, q_lens: tuple[int, ...], *, count: int) -> Tensor:
    """x with zeros in place of the other rows."""
    kept = torch.zeros_like(x)
    for target, source in zip(kept.split(q_lens), x.split(q_lens), strict=True):
        rows = sample_rows(len(source), count) if len(source) > count else slice(None)
        target[rows] = source[rows]
    return kept


def narrowed_loss(count: int | None) -> Recipe:
    return [Assignment(name, on_sample, name, "q_lens", count=count) for name in ("dout", "dlse") if count]


def sampled(problem: Problem, count: int | None) -> Problem:
    return replace(problem.changed(narrowed_loss(count)), sample=count) if count else problem
