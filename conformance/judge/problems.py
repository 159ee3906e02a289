"""Between a case's packed tensors and the dense problems that the oracle takes."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from attn_conformance.cases.case import Case
from attn_conformance.cases.tensors import Inputs
from attn_conformance.oracle import Attention


def problems(inputs: Inputs, device: str = "cpu") -> list[Attention]:
    """A uniform batch is one dense problem; a ragged batch is one for each sequence."""
    case = inputs.case
    slopes, sinks = (None if x is None else x.to(device) for x in (inputs.alibi_slopes, inputs.sinks))

    def problem(batch: slice, sq: int, sk: int) -> Attention:
        q, k, v = (
            dense(x, lengths, batch).to(device)
            for x, lengths in ((inputs.q, case.q), (inputs.k, case.kv), (inputs.v, case.kv))
        )
        mask, bias = (
            None if x is None else x[batch if len(x) > 1 else slice(None), :, :sq, :sk].to(device)
            for x in (inputs.mask, inputs.bias)
        )
        return Attention.of(
            q,
            k,
            v,
            align=case.align,
            scale=case.softmax_scale,
            causal=case.causal,
            window=case.window,
            softcap=case.softcap,
            mask=mask,
            bias=bias,
            alibi_slopes=slopes,
            sinks=sinks,
        )

    return [problem(batch, case.q[batch.start], case.kv[batch.start]) for batch in batches(case)]


def batches(case: Case) -> list[slice]:
    return [slice(n, n + 1) for n in range(case.batch)] if case.ragged else [slice(0, case.batch)]


def dense(packed: Tensor, lengths: tuple[int, ...], batch: slice) -> Tensor:
    """Sequences of one length out of a packed tensor, as [B, S, ...]."""
    start, shape = sum(lengths[: batch.start]), (batch.stop - batch.start, lengths[batch.start])
    return packed[start : start + shape[0] * shape[1]].unflatten(0, shape)


def pack(pieces: Iterable[Tensor]) -> Tensor:
    """[B, H, S, ...] pieces to one [T, H, ...] tensor."""
    flat = [piece.transpose(1, 2).flatten(0, 1) for piece in pieces]
    return flat[0].contiguous() if len(flat) == 1 else torch.cat(flat)


def _visible_blocks(problem: Attention) -> Iterator[tuple[slice, slice, Tensor]]:
    for rows, keys in problem.spans():
        visible = problem.visible(rows, keys)
        if visible is None:
            visible = problem.q.new_ones(1, 1, 1, 1, dtype=torch.bool)
        yield rows, keys, visible.expand(-1, -1, rows.stop - rows.start, keys.stop - keys.start)


def visible_counts(problem: Attention) -> tuple[Tensor, Tensor]:
    """How many keys each query sees, and how many queries see each key, as [B, Hq, S, 1]."""
    per_row, per_key = (x.new_zeros(*x.shape[:3], 1, dtype=torch.int64) for x in (problem.q, problem.k))
    for rows, keys, visible in _visible_blocks(problem):
        per_row[:, :, rows, 0] = visible.sum(3)
        per_key[:, :, keys, 0] += visible.sum(2)
    return per_row, per_key


def visible_sums(problem: Attention, values: Tensor) -> Tensor:
    """For each query, the sum of its visible keys' `values` ([Sk, C])."""
    sums = values.new_zeros(*problem.q.shape[:3], values.shape[1])
    for rows, keys, visible in _visible_blocks(problem):
        sums[:, :, rows] = visible.to(values.dtype) @ values[keys]
    return sums
