"""Which keys each query sees, for sequences of one shape. It needs no Q, K or V."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from attn_conformance import features
from attn_conformance.blocks import Block
from attn_conformance.cases.problem import share_of
from attn_conformance.features.align import shift


class Visibility:
    """`rows` are the queries to work on, in order. The tensors in `options` are already cut down to them."""

    def __init__(
        self, options: Mapping[str, Any], queries: int, keys: int, rows: Sequence[int], device: torch.device
    ) -> None:
        self.options = options
        self.queries = queries
        self.keys = keys
        self.rows = rows
        self.device = device
        self.meanings = features.in_use(options)
        self.shift = shift(options["align"], queries, keys)
        # Without an explicit mask, each query sees one range of keys.
        self.masks = [meaning for meaning in self.meanings if meaning.hides]
        self._banded = any(meaning.reach(0) != (None, None) for meaning in self.meanings)
        self._widening = [meaning for meaning in self.meanings if meaning.widens]
        self._sparse = any(meaning.is_sparse for meaning in self.masks)

    def but(self, **options: Any) -> "Visibility":
        made = {name: x(self) if callable(x) else x for name, x in options.items()}
        return Visibility({**self.options, **made}, self.queries, self.keys, self.rows, self.device)

    def of_some(self, places: list[int]) -> "Visibility":
        """For the rows at these places among its own."""
        options = {name: share_of(name, x, q=places) for name, x in self.options.items()}
        return Visibility(options, self.queries, self.keys, [self.rows[place] for place in places], self.device)

    def unmasked(self) -> "Visibility":
        return Visibility({"align": "tl"}, self.queries, self.keys, self.rows, self.device)

    @cached_property
    def position(self) -> Tensor:
        """[rows, 1]."""
        if len(self.rows) == self.queries:
            return torch.arange(self.shift, self.shift + self.queries, device=self.device)[:, None]
        return torch.tensor(self.rows, device=self.device)[:, None] + self.shift

    def _reach(self, position: Any) -> tuple[list[Any], list[Any]]:
        """The first keys and the last keys that the features let a position see."""
        ends = [meaning.reach(position) for meaning in self.meanings]
        firsts = [first for first, _ in ends if first is not None]
        lasts = [last for _, last in ends if last is not None]
        return firsts, lasts

    def _span(self, start: int, stop: int) -> slice:
        """The keys that some of these rows may see."""
        if self._widening:
            return slice(0, self.keys)
        firsts = self._reach(self.rows[start] + self.shift)[0]
        lasts = self._reach(self.rows[stop - 1] + self.shift)[1]
        return slice(max([0, *firsts]), min([self.keys - 1, *lasts]) + 1)

    def spans(self, scores: int) -> Iterator[tuple[slice, slice]]:
        """Rows and keys for blocks of about this many scores a head. Those out of reach are left out."""
        for rows, keys in self._spans_in_reach(scores, are_short=self._banded or self._sparse):
            if self._sparse:
                keys = self._seen_by(rows)
            if keys.start < keys.stop:
                yield rows, keys

    def _seen_by(self, rows: slice) -> slice:
        """From the first to the last key that any of these rows sees."""
        firsts, stops = self._survey[2]
        return slice(min(firsts[rows]), max(stops[rows]))

    def _spans_in_reach(self, scores: int, *, are_short: bool) -> Iterator[tuple[slice, slice]]:
        tallest = len(self.rows)
        if are_short:  # a tall block would be mostly outside the band
            tallest = 512 if self.device.type == "cuda" else 256
        rows = range(len(self.rows))
        # A reach never falls, so the rows with a key in reach are one run.
        start = bisect_left(rows, True, key=lambda row: self._span(row, row + 1).stop > 0)
        end = bisect_left(rows, True, key=lambda row: self._span(row, row + 1).start >= self.keys)
        while start < end:
            stop = min(start + tallest, end)
            widest = self._span(start, stop)
            stop = min(stop, start + max(1, scores // max(1, widest.stop - widest.start)))
            keys = self._span(start, stop)
            if keys.start < keys.stop:
                yield slice(start, stop), keys
            start = stop

    def block(self, rows: slice, keys: slice) -> Block:
        block = Block(rows, keys, self.position[rows], self.shift)
        kept = [meaning.keeps(block) for meaning in self.masks]
        if self._banded:
            key = torch.arange(keys.start, keys.stop, device=self.device)
            firsts, lasts = self._reach(block.position)
            band = [key >= first for first in firsts] + [key <= last for last in lasts]
            for meaning in self._widening:
                band = [reduce(torch.logical_and, band) | meaning.opens(block)]
            kept = band + kept
        if kept:
            visible = reduce(torch.logical_and, kept)
            block.visible = visible if visible.ndim == 4 else visible[None, None]
        return block

    def grid(self, rows: slice, keys: slice) -> Tensor:
        """The block's visible keys, as [B or 1, Hq or 1, rows, keys]."""
        visible = self.block(rows, keys).visible
        if visible is None:
            visible = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)
        return visible.expand(-1, -1, rows.stop - rows.start, keys.stop - keys.start)

    @cached_property
    def counts(self) -> tuple[Tensor, Tensor]:
        """How many keys each query sees, and how many queries see each key, as [B or 1, Hq or 1, S, 1]."""
        return self._survey[:2] if self.masks else self._band_counts()

    @cached_property
    def _survey(self) -> tuple[Tensor, Tensor, list[list[int]]]:
        """`counts` under an explicit mask. If that is sparse, also the start and the stop of each row's keys."""
        shape = torch.broadcast_shapes(*(meaning.planes() for meaning in self.masks))
        per_row = self.position.new_zeros(*shape, len(self.rows), 1)
        per_key = self.position.new_zeros(*shape, self.keys, 1)
        ends = self.position.new_tensor([[self.keys], [0]]).repeat(1, len(self.rows) * self._sparse)
        # A function's intermediate values are large, and a CPU is faster while they fit its cache.
        scores = 2**20 if self._sparse and self.device.type == "cpu" else 2**25
        for rows, keys in self._spans_in_reach(scores // shape.numel(), are_short=self._banded):
            visible = self.grid(rows, keys)
            per_row[:, :, rows, 0] = _count(visible, 3)
            per_key[:, :, keys, 0] += _count(visible, 2)
            if self._sparse:
                seen = visible.flatten(0, 1).view(torch.uint8).amax(0)
                sees_any, first = seen.max(1)
                found = torch.stack([keys.start + first, keys.stop - seen.flip(1).argmax(1)])
                ends[:, rows] = torch.where(sees_any > 0, found, ends[:, rows])
        return per_row, per_key, ends.tolist()

    def _band_counts(self) -> tuple[Tensor, Tensor]:
        position = self.position[:, 0]
        if not self._banded:
            rows = len(position)
            return position.new_full((1, 1, rows, 1), self.keys), position.new_full((1, 1, self.keys, 1), rows)
        firsts, lasts = self._reach(position)
        start = reduce(torch.maximum, firsts, torch.zeros_like(position)).clamp_(max=self.keys)
        last = reduce(torch.minimum, lasts, torch.full_like(position, self.keys - 1))
        stop = (last + 1).clamp_(min=start)
        # Both ends rise with the rows, so a key's viewers are the rows that have started, less those that have stopped.
        key = torch.arange(self.keys, device=self.device)
        per_key = torch.searchsorted(start, key, right=True) - torch.searchsorted(stop, key, right=True)
        return (stop - start)[None, None, :, None], per_key[None, None, :, None]


def _count(visible: Tensor, axis: int) -> Tensor:
    """A mask that is broadcast along `axis` is read once."""
    if visible.stride(axis) == 0:
        return visible.select(axis, 0) * visible.shape[axis]
    return visible.sum(axis)
