"""Where the errors of one result lie, gathered over the sections of a problem and put in words."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem
from attn_conformance.measure.sections import Section

_TILES = (512, 256, 128, 64, 32, 16)
_MOST_RANGES = 4


@dataclass
class Spread:
    name: str
    keys: str = ""  # what is known of the keys that a row gets wrong
    sequences: set[int] = field(default_factory=set)
    heads: set[int] = field(default_factory=set)
    positions: set[int] = field(default_factory=set)

    def add(self, section: Section, bad: Tensor) -> None:
        rows = bad.any(2)
        self.heads.update((rows.any(0).nonzero()[:, 0] + section.heads(self.name).start).tolist())
        for batch, own in zip(section.batches, section.split(self.name, rows.any(1).cpu()), strict=True):
            self.sequences.update(torch.tensor(batch.sequences)[own.any(1)].tolist())
            self.positions.update(batch.tokens(self.name)[n] for n in own.any(0).nonzero()[:, 0].tolist())

    def words(self, problem: Problem) -> str:
        among = "among the sampled queries, " if problem.sample and self.name not in PER_KEY else ""
        return "; ".join(filter(None, (f"{among}the errors in {self.name} lie in {self.places(problem)}", self.keys)))

    def places(self, problem: Problem) -> str:
        per_key = self.name in PER_KEY
        lengths = problem.kv_lens if per_key else problem.q_lens
        longest = max(lengths[n] for n in self.sequences)
        first = min(self.positions)
        nouns = ("key", "keys") if per_key else ("query", "queries")
        places = (
            _some(self.sequences, len(lengths), "sequence", "sequences"),
            _some(self.heads, problem.kv_heads if per_key else problem.heads, "head", "heads"),
            _some(self.positions, longest, *nouns) + (edge(first, problem.page if per_key else None)),
        )
        return ", ".join(places)


def edge(first: int, page: int | None) -> str:
    """Says so if a range starts on the edge of a tile or a page."""
    tile = next((tile for tile in _TILES if first % tile == 0), None)
    edges = [f"a page of {page}"] * bool(page and page > 1 and first % page == 0) + [f"a tile of {tile}"] * bool(tile)
    return f" (from the edge of {' and '.join(edges)})" if first and edges else ""


def _some(numbers: Collection[int], count: int, noun: str, nouns: str) -> str:
    if len(numbers) == count:
        return f"every {noun}" if count > 1 else f"the only {noun}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    if len(runs) > _MOST_RANGES:
        return f"{len(numbers):,} of {count:,} {nouns}, from {runs[0][0]} to {runs[-1][-1]}"
    listed = " and ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{nouns if len(numbers) > 1 else noun} {listed} of {count:,}"
