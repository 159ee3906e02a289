"""The commonest slips in a loop over tiles of keys: it stops a tile early, forgets to rescale, or attends to padding.

Each comes in several forms and tile sizes. So each is first tried on one wrong row, which costs next to nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from attn_conformance.blocks import Block, per_query
from attn_conformance.cases.problem import Problem
from attn_conformance.features.meaning import Asked, Hypothesis
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.output_rows import OutputRow
from attn_conformance.visibility import Visibility

# The commonest first, since the first that fits is named.
_TILES = (64, 128, 32, 16, 256, 512, 96, 80, 48, 192)
_MOST_TO_COPY = 2**26  # elements of K
_LEFT_OVER = 1 / 3  # of the row's error, for a form to be tried on the whole


class WrongRow(NamedTuple):
    row: OutputRow
    got: Tensor

    def may_be(self, out: Tensor) -> bool:
        return bool((self.got - out).norm() < _LEFT_OVER * (self.got - self.row.out).norm())


class _Drop(NamedTuple):
    tile: int
    even_if_full: bool  # the loop is one short; otherwise it rounds the number of tiles down
    query_tile: int = 0  # if set, the loop of each tile of queries ends at its diagonal

    def first_dropped(self, rows: Tensor | int, own: Visibility) -> Tensor:
        end = torch.as_tensor(own.keys)
        if self.query_tile:
            after_tile = (torch.as_tensor(rows) // self.query_tile + 1) * self.query_tile
            end = (after_tile.clamp(max=own.queries) + own.shift).clamp(min=0, max=own.keys)
        if self.even_if_full:
            end = end - 1
        return end // self.tile * self.tile

    def mask(self, own: Visibility) -> Tensor:
        first = self.first_dropped(own.position - own.shift, own).to(own.device)
        kept = (torch.arange(own.keys, device=own.device) < first.reshape(-1, 1))[None, None]
        given = own.options.get("mask")
        return kept if given is None else kept & given

    def hypothesis(self) -> Hypothesis:
        which = "the last tile of keys" if self.even_if_full else "a last tile of keys that is not full"
        whose = f" for each tile of {self.query_tile} queries" if self.query_tile else ""
        sentence = f"{which} is dropped{whose}; tiles of {self.tile} keys fit"
        return Hypothesis("last-tile-dropped", sentence, {"mask": self.mask})


def dropped_tiles(problem: Problem, wrong: WrongRow | None) -> Iterator[Hypothesis]:
    """The forms that may fit. With no wrong row to try them on, only those that are the same for every query."""
    drops = list(_drops_at_the_end(problem))
    if wrong is None:
        yield from (drop.hypothesis() for drop in drops)
        return
    if problem.options.get("causal") and max(problem.q_lens) > 1:
        for even_if_full, tile, query_tile in product((True, False), _TILES, _TILES):
            drops.append(_Drop(tile, even_if_full, query_tile))
    visibility = wrong.row.attention.visibility
    may_fit: dict[int, bool] = {}  # by the first key that the row loses
    for drop in drops:
        first = int(drop.first_dropped(visibility.rows[0], visibility))
        if first not in may_fit:
            may_fit[first] = wrong.may_be(_without_keys_from(wrong.row, first))
        if may_fit[first]:
            yield drop.hypothesis()


def _drops_at_the_end(problem: Problem) -> Iterator[_Drop]:
    """One for each set of keys that can be dropped."""
    lengths = sorted(set(problem.kv_lens))
    seen = {tuple(lengths)}
    if problem.options.get("causal") and max(problem.q_lens) == 1:
        # For a lone query, losing one key cannot be told from losing its own position.
        seen.add(tuple(max(0, keys - 1) for keys in lengths))
    for even_if_full, tile in product((False, True), _TILES):
        kept = tuple(max(0, keys - even_if_full) // tile * tile for keys in lengths)
        if kept not in seen:
            seen.add(kept)
            yield _Drop(tile, even_if_full)


def _without_keys_from(row: OutputRow, first: int) -> Tensor:
    count = max(0, first - row.block.keys.start)
    logits = row.block.logits[row.index][:count]
    lse = logits.logsumexp(0).expand_as(row.block.lse)
    for meaning in row.attention.visibility.meanings:
        lse = meaning.lse(lse)
    return (logits - lse[row.index]).exp().nan_to_num_(0) @ row.values[:count]


class Unrescaled(NamedTuple):
    """An online softmax whose earlier terms stay as they are when the running maximum grows."""

    tile: int
    backwards: bool  # the loop goes from the last tile to the first
    of_values: bool  # the sum of weighted values is not rescaled
    of_weights: bool  # the sum of weights is not

    def hypothesis(self) -> Hypothesis:
        if self.of_values and self.of_weights:
            what = "neither the accumulator nor the sum of weights is"
        else:
            what = "the accumulator is not" if self.of_values else "the sum of weights is not"
        sentence = f"{what} rescaled when the running maximum grows; tiles of {self.tile} keys fit"
        return Hypothesis("rescale-missing", sentence)

    def weights(self, block: Block, stale: Tensor) -> tuple[Tensor, Tensor]:
        """Of the values; and the sum that they were divided by, over the right one. `stale` is from `_stale_terms`."""
        total = torch.ones_like(block.lse)
        if self.of_weights:
            total += (stale - block.probs).sum(3, keepdim=True)
        return (stale if self.of_values else block.probs) / total, total

    def forward(self, expected: Expected) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""
        outs = []
        lses = []
        for attention in expected.attentions:
            out, lse = attention.blank()
            for block in attention.blocks():
                weights, total = self.weights(block, _stale_terms(block, self.tile, backwards=self.backwards))
                if block.gain is not None:
                    weights = weights * block.gain
                out[:, :, block.rows] = per_query(weights, attention.v[:, :, block.keys])
                lse[:, :, block.rows] = block.lse + total.log()
            outs.append(out)
            lses.append(lse)
        return expected.section.pack("out", outs), expected.section.pack("lse", lses)


def missing_rescales(wrong: WrongRow) -> Iterator[Unrescaled]:
    """The forms that may fit."""
    row = wrong.row
    keys = row.block.keys
    for backwards, tile in product((False, True), _TILES):
        if keys.start // tile == (keys.stop - 1) // tile:  # one tile has nothing to rescale
            continue
        stale = _stale_terms(row.block, tile, backwards=backwards)
        for of_values, of_weights in ((True, False), (False, True), (True, True)):
            form = Unrescaled(tile, backwards, of_values, of_weights)
            weights, _ = form.weights(row.block, stale)
            if wrong.may_be(weights[row.index] @ row.values):
                yield form


def _stale_terms(block: Block, tile: int, *, backwards: bool) -> Tensor:
    """Each probability, had its exponential been taken against the maximum up to its own tile, and left so."""
    logits = block.logits
    before = block.keys.start % tile
    after = -block.keys.stop % tile
    in_tiles = torch.nn.functional.pad(logits, (before, after), value=-math.inf).unflatten(3, (-1, tile))
    of_tiles = in_tiles.amax(4)
    running = of_tiles.flip(3).cummax(3).values.flip(3) if backwards else of_tiles.cummax(3).values
    running = running.repeat_interleave(tile, 3)[..., before : before + logits.shape[3]]
    top = of_tiles.amax(3, keepdim=True)
    return (logits - running + (top - block.lse)).exp_().nan_to_num_(0)


def attended_padding(problem: Problem, may_smooth: bool) -> Iterator[Hypothesis]:
    """Keys past the end that load as 0 and are not masked have a logit of 0 and no value, so they act as one sink."""
    options = problem.options
    if options["causal"] or any(options.get(name) is not None for name in ("sinks", "window", "mask", "bias")):
        return

    def sink(own: Asked, tile: int) -> Tensor:
        return torch.full((1,), -own.keys % tile, dtype=torch.float64, device=problem.q.device).log()

    tiles = [tile for tile in _TILES[:5] if any(keys % tile for keys in problem.kv_lens)]
    for tile, smoothed in product(tiles, [None, *(_smoothed(problem) if may_smooth and tiles else ())]):
        sentence = f"the last tile is filled up to {tile} keys with zeros, and those are attended to"
        sinks = {"sinks": partial(sink, tile=tile)}
        yield Hypothesis("padding-attended", sentence, sinks, counted=False, problem=smoothed)


def _smoothed(problem: Problem) -> Iterator[Problem]:
    """With the mean key of each sequence, or of them all, taken out of K. That changes nothing but what a 0 weighs."""
    if problem.options.get("kv_format") or problem.fp8 or problem.k.numel() > _MOST_TO_COPY:
        return
    k = problem.k.float()
    yield replace(problem, k=torch.cat([own - own.mean(0) for own in k.split(problem.kv_lens)]))
    if len(problem.kv_lens) > 1:
        yield replace(problem, k=k - k.mean(0))
