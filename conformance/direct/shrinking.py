"""Cuts a failing problem down, for as long as it still fails in the same way."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from attn_conformance.cases.problem import Problem, share_of

_SECONDS = 300.0


def shrunk(problem: Problem, fails: Callable[[Problem], bool]) -> tuple[Problem, bool]:
    """Also says whether it got to the end, where no cut that it knows leaves a failure, before its time was up."""
    deadline = time.monotonic() + _SECONDS
    while True:
        before = problem
        for count, cuts in _AXES:
            # Powers of two keep a length's remainder in a tile, on which many faults depend.
            size = 1 << count(problem).bit_length()
            while size:
                if time.monotonic() > deadline:
                    return problem, False
                candidates = cuts(problem, size) if size < count(problem) else ()
                smaller = next(filter(fails, candidates), None)
                if smaller:
                    problem = smaller
                else:
                    size //= 2
        if problem is before:
            return problem, True


def _without_a_run(count: int, size: int) -> Iterator[list[int]]:
    """What is left without each run of `size` in turn. Where the runs are many, only those at the ends are tried."""
    starts = range(0, count, size) if count <= 16 * size else (0, count - size)
    return ([*range(start), *range(start + size, count)] for start in reversed(starts))


def _sequences(problem: Problem, size: int) -> Iterator[Problem]:
    return (_part(problem, sequences=kept) for kept in _without_a_run(len(problem.q_lens), size))


def _kv_heads(problem: Problem, size: int) -> Iterator[Problem]:
    return (_part(problem, kv_heads=kept) for kept in _without_a_run(problem.kv_heads, size))


def _group(problem: Problem, size: int) -> Iterator[Problem]:
    return (_part(problem, group=kept) for kept in _without_a_run(problem.group, size))


def _ends(size: int) -> tuple[slice, slice]:
    return slice(-size), slice(size, None)


def _tokens(problem: Problem, size: int) -> Iterator[Problem]:
    """Queries and keys together, which leaves the diagonal where it is."""
    return (_part(problem, queries=kept, keys=kept) for kept in _ends(size))


def _queries(problem: Problem, size: int) -> Iterator[Problem]:
    return (_part(problem, queries=kept) for kept in _ends(size))


def _keys(problem: Problem, size: int) -> Iterator[Problem]:
    return (_part(problem, keys=kept) for kept in _ends(size))


# For each axis: its length in a problem, and the problems that are shorter along it by some size.
_AXES: list[tuple[Callable[[Problem], int], Callable[[Problem, int], Iterator[Problem]]]] = [
    (lambda problem: len(problem.q_lens), _sequences),
    (lambda problem: problem.kv_heads, _kv_heads),
    (lambda problem: problem.group, _group),
    (lambda problem: min(max(problem.q_lens), max(problem.kv_lens)), _tokens),
    (lambda problem: max(problem.q_lens), _queries),
    (lambda problem: max(problem.kv_lens), _keys),
]


def _no_longer_than(cut: slice, length: int) -> slice:
    """A mask is as long as the longest sequence, so a cut from its end would be wrong once that one is gone."""
    start = cut.start or 0
    return slice(start, start + length)


def _part(
    problem: Problem,
    *,
    sequences: Sequence[int] = (),
    kv_heads: Sequence[int] = (),
    group: Sequence[int] = (),
    queries: slice = slice(None),
    keys: slice = slice(None),
) -> Problem:
    """What is not named is kept whole. `queries` and `keys` cut each sequence."""
    sequences = [*(sequences or range(len(problem.q_lens)))]
    kv_heads = [*(kv_heads or range(problem.kv_heads))]
    members = group or range(problem.group)
    heads = [kv_head * problem.group + member for kv_head in kv_heads for member in members]

    def kept(lengths: tuple[int, ...], cut: slice) -> tuple[Tensor, tuple[int, ...]]:
        starts = [0, *accumulate(lengths)]
        each = [torch.arange(starts[n], starts[n + 1])[cut] for n in sequences]
        return torch.cat(each), tuple(map(len, each))

    rows, q_lens = kept(problem.q_lens, queries)
    columns, kv_lens = kept(problem.kv_lens, keys)

    def option(name: str, x: Tensor) -> Tensor:
        q = _no_longer_than(queries, max(q_lens))
        k = _no_longer_than(keys, max(kv_lens))
        x = share_of(name, x, b=sequences, h=heads, q=q, k=k).clone(memory_format=torch.contiguous_format)
        if name == "indices":  # they count from the first key, and those that are cut away become padding
            x -= keys.start or 0
            x.masked_fill_((x < 0) | (x >= x.new_tensor(kv_lens)[:, None, None]), -1)
        return x

    return replace(
        problem,
        q=problem.q[rows][:, heads],
        k=problem.k[columns][:, kv_heads],
        v=problem.v[columns][:, kv_heads],
        dout=None if problem.dout is None else problem.dout[rows][:, heads],
        q_lens=q_lens,
        kv_lens=kv_lens,
        options={name: option(name, x) if isinstance(x, Tensor) else x for name, x in problem.options.items()},
    )
