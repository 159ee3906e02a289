"""Whether a kernel's error shows that it rounds Q or K to 8 bits, though it does not declare that.

Each usual kind of block is tried. The right one accounts for a share of the error, even beside an fp8 P.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.attention import Attention
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Diagnosis

DIAGNOSIS = Diagnosis("int8-rounding", 'Q or K is rounded to 8 bits; if that is meant, declare precision="int8"')
_ERRORS = (1e-3, 0.08)  # the RMS errors that such rounding can be the whole cause of
_DEVIATIONS = 5.5  # by which the error must go with that of the rounding
_QUERIES = 256
_MOST_KEYS = 2**14


def _rounded(x: Tensor, blocks: Tensor) -> Tensor:
    """x is [B, H, S, D], and `blocks` gives each token the number of its block."""
    of_tokens = x.abs().amax(3)
    blocks = blocks.expand_as(of_tokens)
    room = of_tokens.new_zeros(*x.shape[:2], int(blocks.max()) + 1)
    steps = room.scatter_reduce_(2, blocks, of_tokens, "amax").gather(2, blocks)[..., None] / 127
    return ((x / steps).round() * steps).nan_to_num_(0)


def _roundings(x: Tensor) -> Iterator[Tensor]:
    token = torch.arange(x.shape[2], device=x.device)
    for size in dict.fromkeys(min(size, len(token)) for size in (1, 16, 32, 64, 128, 256, len(token))):
        yield _rounded(x, token // size)
    # The tokens that one thread of a tensor core holds, of Q and of K.
    yield _rounded(x, token // 32 * 8 + token % 8)
    yield _rounded(x, token // 64 * 4 + token % 8 // 2)
    if x.shape[3] % 32 == 0:  # ggml's blocks are runs of channels
        runs = x.reshape(*x.shape[:2], -1, 32)
        yield _rounded(runs, torch.arange(runs.shape[2], device=x.device)).view(x.shape)


def _ways(attention: Attention) -> Iterator[Attention]:
    yield from (replace(attention, q=q) for q in _roundings(attention.q))
    yield from (replace(attention, k=k) for k in _roundings(attention.k))
    mean = attention.k.mean(2, keepdim=True)
    yield from (replace(attention, k=k + mean) for k in _roundings(attention.k - mean))


def _freedom(attention: Attention) -> Tensor:
    """In how many directions each row can be wrong: those of the values that carry its weight."""
    freedom = attention.q.new_ones(*attention.q.shape[:3], 1)
    for block in attention.blocks():
        freedom[:, :, block.rows] = block.probs.sum(3, keepdim=True).square() / block.probs.square().sum(3, True)
    return freedom.nan_to_num_(1).clamp_(1, attention.v.shape[3])


def diagnose(comparison: Comparison) -> Diagnosis | None:
    problem = comparison.problem
    section = comparison.section
    sequence = max(section.sequences, key=lambda n: problem.q_lens[n] * min(problem.kv_lens[n], 64))
    if comparison.arithmetic.int8 or not 1 < problem.kv_lens[sequence] <= _MOST_KEYS or not problem.q_lens[sequence]:
        return None
    sample = replace(problem, sample=_QUERIES)
    section = replace(section, problem=sample, sequences=range(sequence, sequence + 1), kv_heads=section.kv_heads[:4])
    expected = Expected(section)
    right, _ = expected.forward()
    error = (section.cut("out", comparison.answer.main["out"]) - right).masked_fill_(expected.empty, 0)
    if not _ERRORS[0] < error.norm() / right.norm() < _ERRORS[1]:
        return None
    freedom = section.pack("out", [_freedom(expected.attentions[0])])[..., 0]
    for attention in _ways(expected.attentions[0]):
        moved = expected.forward([attention])[0] - right
        agreement = (error * moved).sum()
        is_all_there = 0.6 < agreement / moved.square().sum() < 1.4
        by_chance = (error.square().sum(2) * moved.square().sum(2) / freedom).sum().sqrt()
        if is_all_there and agreement > _DEVIATIONS * by_chance:
            return DIAGNOSIS
    return None
