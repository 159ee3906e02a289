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
    right, bound, variance = totals = option.new_zeros(3, *option.shape, dtype=torch.float64)
    for section in sections(problem):
        assert problem.dout is not None
        expected = Expected(section)
        for batch, *each in zip(section.batches, expected.attentions, expected.wide("out", problem.dout), strict=True):
            for total, piece in zip(totals, _of_batch(name, arithmetic, *each), strict=True):  # type: ignore[arg-type]
                _add(name, total, piece, section, batch)
    # The sum is rounded to the option's dtype. Each of its terms may have been, and may have underflowed.
    terms = max(
        1, problem.heads * len(problem.q) * (max(problem.kv_lens) if option.ndim > 1 else 1) // max(1, option.numel())
    )
    last = max(arithmetic.u, UNIT_ROUNDOFF[option.dtype]) * right.abs() + arithmetic.eta * terms
    limit = ELEMENT_LIMIT * (bound + last)
    if problem.data is Data.INDEPENDENT:
        limit = torch.minimum(limit, ROW_LIMITS["dq"] * (variance + last**2).sqrt())
    return right, limit


def _of_batch(name: str, arithmetic: Arithmetic, attention: Attention, dout: Tensor) -> Tensor:
    """Stacks the gradient, its budget and its variance."""
    meaning = next(each for each in attention.visibility.meanings if isinstance(each, features.MEANINGS[name]))
    totals = meaning.value.new_zeros(3, *meaning.value.shape, dtype=torch.float64)
    results = dict(zip(("out", "lse"), attention.blank(), strict=True))
    gradients = {f"d{x}": torch.zeros_like(getattr(attention, x)) for x in "qkv"}
    budgets = [
        Budget(attention, own, power, results | gradients)
        for power, own in ((1, arithmetic), (2, replace(arithmetic, lined_up=False)))
    ]
    for budget in budgets:
        budget.learned = meaning, totals[budget.power]
    for block in attention.blocks():
        rows = dout[:, :, block.rows]
        dlogits = attention.backward(block, rows, None, *gradients.values())
        meaning.add_gradient(totals[0], block, dlogits)
        meaning.add_row_gradient(totals[0], block.lse, -(rows * block.out).sum(-1, keepdim=True))
        for budget in budgets:
            budget.add(block, rows, dlogits, None)
    return totals


def _add(name: str, total: Tensor, piece: Tensor, section: Section, batch: Batch) -> None:
    own: Any = share_of(name, total, h=section.heads(), q=slice(batch.queries), k=slice(batch.keys))
    if AXES[name][0] == "b" and len(own) > 1:
        own[batch.sequences] += piece
    else:
        own += piece
