"""The right gradient of a bias or of sinks, and how far rounding can put it from that. It sums over every section."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.attention import Attention
from attn_conformance.cases.features import AXES
from attn_conformance.cases.problem import Data, Problem, share_of
from attn_conformance.measure.budget import ELEMENT_LIMIT, ROW_LIMITS, Budget
from attn_conformance.measure.expected import Expected, arithmetic_of
from attn_conformance.measure.sections import Batch, Section, sections
from attn_conformance.rounding import UNIT_ROUNDOFF, Arithmetic


def gradient(problem: Problem, precision: str) -> tuple[Tensor, Tensor]:
    """The gradient for the loss on the output, and the largest error that each element may have."""
    name = str(problem.learned)
    arithmetic = arithmetic_of(problem, precision)
    option = problem.options[name]
    totals = option.new_zeros(4, *option.shape, dtype=torch.float64)
    for section in sections(problem):
        assert problem.dout is not None
        expected = Expected(section)
        douts = expected.wide("out", problem.dout)
        for batch, attention, dout in zip(section.batches, expected.attentions, douts, strict=True):
            pieces = _of_batch(name, arithmetic, attention, dout)
            copies = len(pieces[0]) if AXES[name][0] == "b" else 1
            sharers = torch.full_like(pieces[0], len(batch.sequences) / copies)
            for total, piece in zip(totals, (*pieces, sharers), strict=True):
                _add(name, total, piece, section=section, batch=batch)
    right, bound, variance, sharers = totals
    # The sum is rounded to the option's dtype. Each of its terms may have been, and may have underflowed.
    keys = max(problem.kv_lens) if option.ndim > 1 else 1
    terms = max(1, problem.heads * len(problem.q) * keys // max(1, option.numel()))
    last = max(arithmetic.u, UNIT_ROUNDOFF[option.dtype]) * right.abs() + arithmetic.eta * terms
    # Autograd adds one sequence's share at a time, and rounds each partial sum to the option's dtype. A rounding has
    # a third of its largest square as its variance, and the partial sums' squares average a third of the last one's.
    coarseness = min(1.0, UNIT_ROUNDOFF[option.dtype] / arithmetic.u)
    growth = 1 + coarseness**2 * (sharers - 1).clamp(min=0) / 9
    limit = ELEMENT_LIMIT * (bound + last * growth.sqrt())
    if problem.data is Data.INDEPENDENT:
        limit = torch.minimum(limit, ROW_LIMITS["dq"] * ((variance + last**2) * growth).sqrt())
    return right, limit


def _of_batch(name: str, arithmetic: Arithmetic, attention: Attention, dout: Tensor) -> Tensor:
    """Stacks the gradient, its budget and its variance."""
    meaning = next(each for each in attention.visibility.meanings if isinstance(each, features.MEANINGS[name]))
    totals = meaning.value.new_zeros(3, *meaning.value.shape, dtype=torch.float64)
    out, lse = attention.blank()
    gradients = {f"d{x}": torch.zeros_like(getattr(attention, x)) for x in "qkv"}
    results = {"out": out, "lse": lse, **gradients}
    bound = Budget(attention, arithmetic, power=1, right=results)
    bound.learned = (meaning, totals[1])
    variance = Budget(attention, replace(arithmetic, lined_up=False), power=2, right=results)
    variance.learned = (meaning, totals[2])
    for block in attention.blocks():
        rows = dout[:, :, block.rows]
        dlogits = attention.backward(block, rows, None, *gradients.values())
        meaning.add_gradient(totals[0], block, attention.gradient_after(meaning, block, dlogits))
        meaning.add_row_gradient(totals[0], block.lse, -(rows * block.out).sum(-1, keepdim=True))
        for budget in (bound, variance):
            budget.add(block, dout=rows, dlogits=dlogits, dlse=None)
    return totals


def _add(name: str, total: Tensor, piece: Tensor, *, section: Section, batch: Batch) -> None:
    own: Any = share_of(name, total, h=section.heads(), q=slice(batch.queries), k=slice(batch.keys))
    if AXES[name][0] == "b" and len(own) > 1:
        own[batch.sequences] += piece
    else:
        own += piece
