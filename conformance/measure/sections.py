"""`Section`: some sequences and heads of a problem, few enough to hold in float64. The judge takes one at a time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem, Results, share_of
from attn_conformance.cases.sampling import rows_for_each_head, sample_rows
from attn_conformance.features.mods import Part
from attn_conformance.visibility import Visibility

# Logits at head dim 128 whose reference takes a few seconds.
_SECONDS_OF_SCORES = {"cuda": 2**31, "cpu": 2**26}
# Of Q and K together. Judging takes about 100 bytes for each. One KV head of one sequence is never cut further.
_ELEMENTS = 2**23


class Batch(NamedTuple):
    """Sequences of the same lengths, which the oracle takes together."""

    sequences: list[int]
    queries: int
    keys: int
    rows: Sequence[int]  # the queries that are judged

    def tokens(self, name: str) -> Sequence[int]:
        return range(self.keys) if name in PER_KEY else self.rows


@dataclass(frozen=True)
class Section:
    """Its tensors are packed like the problem's, batch after batch."""

    problem: Problem
    sequences: range
    kv_heads: range
    also: tuple[int, ...] = ()  # queries that are judged beside a sample
    only: int | None = None  # the one query to take

    @classmethod
    def whole(cls, problem: Problem) -> "Section":
        return cls(problem, range(len(problem.q_lens)), range(problem.kv_heads))

    @cached_property
    def batches(self) -> list[Batch]:
        alike: dict[tuple[int, int], list[int]] = {}
        for n in self.sequences:
            alike.setdefault((self.problem.q_lens[n], self.problem.kv_lens[n]), []).append(n)
        return [Batch(members, queries, keys, self._rows(queries)) for (queries, keys), members in alike.items()]

    def _rows(self, queries: int) -> Sequence[int]:
        if self.only is not None:
            return [self.only]
        count = self.problem.sample
        if not count or queries <= count:
            return range(queries)
        suspects = [row for row in self.also if row < queries]
        rows = sample_rows(queries, count, of_heads=self.kv_heads, kv_heads=self.problem.kv_heads)
        return sorted({*rows, *suspects})

    def heads(self, name: str = "") -> slice:
        group = 1 if name in PER_KEY else self.problem.group
        return slice(self.kv_heads.start * group, self.kv_heads.stop * group)

    def tokens(self, name: str) -> slice | Tensor:
        """Where the section's tokens lie among the problem's."""
        return self._key_tokens if name in PER_KEY else self._query_tokens

    def _starts(self, name: str) -> list[int]:
        return [0, *accumulate(self.problem.kv_lens if name in PER_KEY else self.problem.q_lens)]

    @cached_property
    def _query_tokens(self) -> slice | Tensor:
        return self._find_tokens("dq")

    @cached_property
    def _key_tokens(self) -> slice | Tensor:
        return self._find_tokens("dk")

    def _find_tokens(self, name: str) -> slice | Tensor:
        """A slice where one will do, since that copies nothing."""
        starts = self._starts(name)
        whole = slice(starts[self.sequences.start], starts[self.sequences.stop])
        in_order = [n for batch in self.batches for n in batch.sequences] == list(self.sequences)
        if in_order and self.count(name) == whole.stop - whole.start:
            return whole
        pieces = []
        for batch in self.batches:
            firsts = torch.tensor([starts[n] for n in batch.sequences])
            pieces.append((firsts[:, None] + _tensor(batch.tokens(name))).flatten())
        return torch.cat(pieces).to(self.problem.q.device)

    def count(self, name: str) -> int:
        return sum(len(batch.sequences) * len(batch.tokens(name)) for batch in self.batches)

    def cut(self, name: str, x: Tensor) -> Tensor:
        """The section's share of a [..., T, H, n] tensor that is shaped like result `name`."""
        return x[..., self.heads(name), :][..., self.tokens(name), :, :]

    def split(self, name: str, x: Tensor) -> list[Tensor]:
        """A tensor that has been cut, as [B, S, H, n] for each batch."""
        shapes = [(len(batch.sequences), len(batch.tokens(name))) for batch in self.batches]
        pieces = x.split([sequences * tokens for sequences, tokens in shapes])
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def pack(self, name: str, pieces: Iterable[Tensor]) -> Tensor:
        """The reverse of `split`, from pieces that broadcast to [B, H, S, n]."""
        heads = self.heads(name).stop - self.heads(name).start
        flat = [
            piece.expand(len(batch.sequences), heads, len(batch.tokens(name)), -1).transpose(1, 2).flatten(0, 1)
            for piece, batch in zip(pieces, self.batches, strict=True)
        ]
        return flat[0] if len(flat) == 1 else torch.cat(flat)

    def in_problem(self, name: str, tokens: Tensor) -> Tensor:
        where = self.tokens(name)
        return tokens + where.start if isinstance(where, slice) else where[tokens]

    def place(self, name: str, token: int) -> tuple[int, int]:
        """The sequence of one of the problem's tokens, and its position there."""
        starts = self._starts(name)
        sequence = bisect_right(starts, token) - 1
        return sequence, token - starts[sequence]

    def place_of_own(self, name: str, token: int) -> tuple[int, int]:
        """The same for one of the section's tokens."""
        return self.place(name, int(self.in_problem(name, torch.tensor(token))))

    def of_sequence(self, name: str, x: Tensor, sequence: int) -> Tensor:
        """One sequence's share of a tensor that has been cut."""
        for batch, piece in zip(self.batches, self.split(name, x), strict=True):
            if sequence in batch.sequences:
                return piece[batch.sequences.index(sequence)]
        raise ValueError(f"sequence {sequence} is not in the section")

    def visibility(self, batch: Batch) -> Visibility:
        def own(name: str, x: Any) -> Any:
            # Slices come first, since they copy nothing.
            x = share_of(name, x, h=self.heads(), g=self.heads("dk"), q=slice(batch.queries), k=slice(batch.keys))
            return share_of(name, x, q=_index(batch.rows), b=_index(batch.sequences))

        options = {name: own(name, x) if isinstance(x, Tensor) else x for name, x in self.problem.options.items()}
        heads = range(self.problem.heads)[self.heads()]
        has_scores = batch.queries * batch.keys > 0
        options["part"] = Part(batch.sequences, heads, has_scores, self.problem.q.device, self.problem.of_functions)
        return Visibility(options, batch.queries, batch.keys, batch.rows, self.problem.q.device)


def _tensor(numbers: Sequence[int]) -> Tensor:
    return torch.arange(len(numbers)) if isinstance(numbers, range) else torch.tensor(numbers)


def _index(ascending: Sequence[int]) -> Any:
    """A slice where one will do, since that copies nothing."""
    if not ascending:
        return slice(0)
    has_no_gap = ascending[-1] - ascending[0] < len(ascending)
    return slice(ascending[0], ascending[-1] + 1) if has_no_gap else ascending


def sections(problem: Problem, also: tuple[int, ...] = ()) -> Iterator[Section]:
    """Runs of whole sequences, or where one sequence is too large, runs of its KV heads."""
    width = max(problem.k.shape[2], problem.v.shape[2])
    heads = problem.kv_heads
    sizes = []  # of one KV head of each sequence
    for queries, keys in zip(problem.q_lens, problem.kv_lens, strict=True):
        judged = rows_for_each_head(queries, problem.sample, heads) if problem.sample else queries
        sizes.append(width * (judged * problem.group + keys))
    start = 0
    while start < len(sizes):
        stop = start + 1
        size = sizes[start]
        while stop < len(sizes) and (size + sizes[stop]) * heads <= _ELEMENTS:
            size += sizes[stop]
            stop += 1
        # Each KV head of a sampled problem has other rows.
        step = 1 if problem.sample else max(1, _ELEMENTS // max(1, size))
        for first in range(0, heads, step):
            yield Section(problem, range(start, stop), range(first, min(first + step, heads)), also)
        start = stop


def sample_size(problem: Problem) -> int | None:
    """How many queries of each sequence to judge, where all would take too long or too much memory."""
    _, heads, d = problem.q.shape
    # The logits of each head that there is time for.
    affordable = _SECONDS_OF_SCORES.get(problem.q.device.type, 2**26) * 128 // (heads * max(64, d))
    fits = max(problem.q_lens) * problem.group * d <= 2 * _ELEMENTS
    scores = sum(queries * keys for queries, keys in zip(problem.q_lens, problem.kv_lens, strict=True))
    if fits and (scores <= affordable or _scores_in_reach(problem) <= affordable):
        return None
    count = max(48, min(512, affordable // 4 // max(1, sum(problem.kv_lens))))
    return count if count < max(problem.q_lens) else None


def _scores_in_reach(problem: Problem) -> int:
    """Of one head. The oracle skips what lies outside a window."""
    whole = Section.whole(problem)
    scores = 0
    for batch in whole.batches:
        for rows, keys in whole.visibility(batch).spans(2**40):
            scores += len(batch.sequences) * (rows.stop - rows.start) * (keys.stop - keys.start)
    return scores


def suspect_rows(problem: Problem, results: Results) -> tuple[int, ...]:
    """Of a sampled problem, the first and the last query of each result that is wrong on its face."""
    if not problem.sample:
        return ()
    whole = Section.whole(problem)
    found = []
    for name, x in results.items():
        if name in PER_KEY:
            continue
        tokens = _wrong_on_its_face(problem, name, x).nonzero()[:, 0]
        for token in (*tokens[:1], *tokens[-1:]):
            found.append(whole.place(name, int(token))[1])
    return tuple(found)


def _wrong_on_its_face(problem: Problem, name: str, x: Tensor) -> Tensor:
    """The queries with NaN or an infinity, with zeros though they have keys, or with a gradient and no loss."""
    total = x.flatten(1).sum(1, dtype=torch.float32)
    if name == "lse":
        return total.isnan() | total.isposinf()
    bad = ~total.isfinite()
    nonzero = x.any(2)
    if name == "out" and not nonzero.all():
        bad |= (~nonzero & _has_keys(problem)).any(1)
    upstream = {"dq": problem.dout, "dq_lse": problem.dlse}.get(name)
    if upstream is not None:
        bad |= (nonzero & ~upstream.any(2)).any(1)
    return bad


def _has_keys(problem: Problem) -> Tensor:
    """For every query and head, sampled or not."""
    whole = Section.whole(replace(problem, sample=None))
    has_keys = torch.zeros(problem.q.shape[:2], dtype=torch.bool, device=problem.q.device)
    of_batches = [whole.visibility(batch).counts[0] > 0 for batch in whole.batches]
    has_keys[whole.tokens("out")] = whole.pack("out", of_batches)[..., 0]
    return has_keys
