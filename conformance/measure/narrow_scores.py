"""Hypotheses for a kernel that holds its scores in fewer bits than it declares."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attn_conformance.attention import Attention
from attn_conformance.blocks import per_query
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.findings import Diagnosis

# Rounding the scores as the kernel does must take away at least this share of the output's error.
_EXPLAINED = 0.3
_FEWEST_ELEMENTS = 64


def _in_16_bits(attention: Attention, dtype: torch.dtype) -> Iterator[Attention]:
    """Each place where unfused attention rounds: Q x scale, the dot product, and the scaled one."""

    def narrow(x: Tensor) -> Tensor:
        return x.to(dtype).double()

    scale = attention.scale
    ways: list[Callable[[Tensor, Tensor], Tensor]] = [
        lambda q, k: narrow(narrow(per_query(q, k)) * scale),
        lambda q, k: narrow(per_query(q, k)) * scale,
        lambda q, k: narrow(per_query(q, k) * scale),
        lambda q, k: per_query(narrow(q * scale), k),
        lambda q, k: narrow(per_query(narrow(q * scale), k)),
        lambda q, k: per_query(narrow(q), k) * scale,  # where Q is in float32
    ]
    return (replace(attention, dots=way) for way in ways)


def _in_tf32(attention: Attention) -> Iterator[Attention]:
    """Q, K and V cut to 10 bits, or rounded to them."""
    for rounds in (False, True):
        narrowed = partial(_ten_bits, rounds=rounds)
        yield replace(attention, q=narrowed(attention.q), k=narrowed(attention.k), v=narrowed(attention.v))


def _ten_bits(x: Tensor, *, rounds: bool) -> Tensor:
    dropped = 1 << 13  # float32 has 13 bits more
    bits = x.float().view(torch.int32)
    if rounds:
        bits = bits + dropped // 2
    return (bits & -dropped).view(torch.float32).double()


def diagnose(comparison: Comparison) -> Diagnosis | None:
    expected = comparison.expected
    got = comparison.got["out"]
    dtype = comparison.problem.dtype
    if comparison.arithmetic.us or got.numel() < _FEWEST_ELEMENTS:
        return None
    if dtype == torch.float32:
        ways = [_in_tf32(each) for each in expected.attentions]
        sentence = 'the scores are computed in TF32; if that is meant, declare precision="tf32"'
    else:
        ways = [_in_16_bits(each, dtype) for each in expected.attentions]
        sentence = 'the scores are rounded to 16 bits; if that is meant, declare precision="scores16"'
    along = torch.nn.functional.normalize(comparison.right["out"], dim=2)

    def distance(out: Tensor) -> Tensor:
        """But for a factor on each row: cutting bits off shrinks a row, and so do many other faults."""
        error = (got - out).masked_fill_(expected.empty, 0)
        return (error - along * (error * along).sum(2, keepdim=True)).norm()

    bar = (1 - _EXPLAINED) * distance(comparison.right["out"])
    for attentions in zip(*ways, strict=True):
        out, _ = expected.forward(list(attentions))
        if distance(out) < bar:
            return Diagnosis("narrow-scores", sentence)
    return None
