"""Small pictures of a failure: the keys that a kernel really attended to, or where its errors lie."""

import math

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem
from attn_conformance.measure.findings import Lead
from attn_conformance.measure.misses import Miss
from attn_conformance.measure.sections import Section
from attn_conformance.reports.records import Picture

MAX_ROWS = 32
MAX_COLUMNS = 64
_MASK_SYMBOLS = ".#+-?"  # as `Picture` defines them, the most telling last


def _shrink(codes: Tensor, symbols: str) -> tuple[str, ...]:
    """Each cell shows the highest code in its patch, so that one wrong key survives."""
    patch = (math.ceil(codes.shape[0] / MAX_ROWS), math.ceil(codes.shape[1] / MAX_COLUMNS))
    small = torch.nn.functional.max_pool2d(codes[None].float(), patch, ceil_mode=True)[0]
    return tuple("".join(symbols[code] for code in row) for row in small.int().tolist())


def errors(section: Section, miss: Miss) -> Picture | None:
    """Of the sequence and head of the first bad element."""
    if not miss.first:
        return None
    sequence = section.place_of_own(miss.name, miss.first[0])[0]
    head = miss.first[1] + section.heads(miss.name).start
    bad = section.of_sequence(miss.name, miss.bad, sequence)
    if miss.name == "lse":
        bad = bad[..., 0].T
        axes = "heads down, queries across"
    else:
        rows = "keys" if miss.name in PER_KEY else "queries"
        bad = bad[:, miss.first[1]]
        axes = f"head {head}: {rows} down, head dim across"
    return Picture("errors", f"{miss.name}, sequence {sequence}, {axes}", (len(bad), bad.shape[1]), _shrink(bad, ".x"))


def recovered_mask(
    problem: Problem, lead: Lead, weights: Tensor, *, top: int, left: int, too_faint: Tensor | None = None
) -> Picture:
    """`weights` is [queries, keys] of the lead's sequence and head, from query `top` and key `left` on.

    `too_faint` has the same shape, and is true where the right weight may underflow.
    """
    section = Section(problem, lead.sequences, lead.kv_heads)
    head = lead.index[1]
    (batch,) = section.batches
    weights = weights[:, : batch.keys - left]
    rows = range(top, top + len(weights))
    keys = slice(left, left + weights.shape[1])
    asked = section.visibility(batch._replace(rows=rows)).grid(slice(0, len(rows)), keys)[0]
    asked = asked[head % len(asked)]
    attended = weights > 0
    if too_faint is not None:
        attended |= asked & too_faint[:, : weights.shape[1]]
    codes = torch.zeros_like(weights, dtype=torch.int64)
    codes[asked & attended] = _MASK_SYMBOLS.index("#")
    codes[~asked & attended] = _MASK_SYMBOLS.index("+")
    codes[asked & ~attended] = _MASK_SYMBOLS.index("-")
    codes[~weights.isfinite()] = _MASK_SYMBOLS.index("?")
    down = "queries" if len(rows) == batch.queries else f"queries {top}-{rows[-1]}"
    across = "keys" if weights.shape[1] == batch.keys else f"keys {left}-{keys.stop - 1}"
    caption = f"sequence {batch.sequences[0]}, head {head}: {down} down, {across} across"
    return Picture("mask", caption, (len(codes), codes.shape[1]), _shrink(codes, _MASK_SYMBOLS))
