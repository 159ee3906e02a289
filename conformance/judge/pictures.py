"""Small pictures of a failure: the keys that a kernel really attended to, or where its errors lie."""

import torch
from torch import Tensor

from attn_conformance.judge.compare import Miss
from attn_conformance.judge.expected import PER_KEY, Expected, Results
from attn_conformance.reports.records import Picture

MAX_ROWS, MAX_COLUMNS = 32, 64


def _shrink(codes: Tensor, symbols: str) -> tuple[str, ...]:
    """Each cell shows the highest code in its patch, so that one wrong key survives."""
    patch = (-(-codes.shape[0] // MAX_ROWS), -(-codes.shape[1] // MAX_COLUMNS))
    small = torch.nn.functional.max_pool2d(codes[None].float(), patch, ceil_mode=True)[0]
    return tuple("".join(symbols[code] for code in row) for row in small.int().tolist())


def _place(expected: Expected, miss: Miss) -> tuple[int, slice, int]:
    """The sequence, its packed tokens, and the head of the first bad element."""
    token, head = miss.bad.any(2).nonzero()[0].tolist()
    sequence, position = expected.locate(miss.name, token)
    length = (expected.case.kv if miss.name in PER_KEY else expected.case.q)[sequence]
    return sequence, slice(token - position, token - position + length), head


def errors(expected: Expected, miss: Miss) -> Picture | None:
    if miss.bad.ndim != 3:
        return None
    sequence, tokens, head = _place(expected, miss)
    rows = "keys" if miss.name in PER_KEY else "queries"
    bad, axes = miss.bad[tokens, head], f"head {head}: {rows} down, head dim across"
    if miss.name == "lse":
        bad, axes = miss.bad[tokens, :, 0].T, "heads down, queries across"
    return Picture("errors", f"{miss.name}, sequence {sequence}, {axes}", (len(bad), bad.shape[1]), _shrink(bad, ".x"))


def recovered_mask(expected: Expected, miss: Miss, recovery: Results) -> Picture:
    """Reads the attended keys off probes that give each key a column of its own."""
    sequence, tokens, head = _place(expected, miss)
    weights = torch.cat([out[tokens, head] for out in recovery.values()], 1)[:, : expected.case.kv[sequence]].float()
    problem, batch = (expected.problems[sequence], 0) if expected.case.ragged else (expected.problems[0], sequence)
    visible = problem.visible(slice(0, len(weights)), slice(0, weights.shape[1]))
    shape = (*problem.q.shape[:2], *weights.shape)
    asked = torch.ones(weights.shape, dtype=torch.bool) if visible is None else visible.expand(shape)[batch, head].cpu()
    attended = weights > 0
    codes = torch.where(asked, torch.where(attended, 1, 3), torch.where(attended, 2, 0))
    codes = codes.masked_fill(~weights.isfinite(), 4)
    caption = f"sequence {sequence}, head {head}: queries down, keys across"
    return Picture("mask", caption, (len(codes), codes.shape[1]), _shrink(codes, ".#+-?"))
