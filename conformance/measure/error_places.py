"""Where the errors of one result lie, gathered over the sections of a problem and put in words."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attn_conformance.cases.problem import PER_KEY, Problem
from attn_conformance.measure.sections import Section

_TILES = (512, 256, 128, 64, 32, 16)
_MOST_RANGES = 4


@dataclass
class Spread:
    """The sequences, heads and positions in which a result is wrong."""

    name: str
    keys: str = ""  # what is known of the keys that a row gets wrong
    sequences: set[int] = field(default_factory=set)
    heads: set[int] = field(default_factory=set)
    positions: set[int] = field(default_factory=set)

    def add(self, section: Section, bad: Tensor) -> None:
        rows = bad.any(2)
        heads = rows.any(0).nonzero()[:, 0] + section.heads(self.name).start
        self.heads.update(heads.tolist())
        for batch, own in zip(section.batches, section.split(self.name, rows.any(1).cpu()), strict=True):
            self.sequences.update(torch.tensor(batch.sequences)[own.any(1)].tolist())
            tokens = batch.tokens(self.name)
            self.positions.update(tokens[n] for n in own.any(0).nonzero()[:, 0].tolist())

    def words(self, problem: Problem) -> str:
        among = "among the sampled queries, " if problem.sample and self.name not in PER_KEY else ""
        said = f"{among}the errors in {self.name} lie in {self.places(problem)}"
        return f"{said}; {self.keys}" if self.keys else said

    def places(self, problem: Problem) -> str:
        per_key = self.name in PER_KEY
        lengths = problem.kv_lens if per_key else problem.q_lens
        longest = max(lengths[n] for n in self.sequences)
        nouns = ("key", "keys") if per_key else ("query", "queries")
        sequences = _some(self.sequences, len(lengths), "sequence", "sequences")
        heads = _some(self.heads, problem.kv_heads if per_key else problem.heads, "head", "heads")
        positions = _some(self.positions, longest, *nouns)
        start = edge(min(self.positions), problem.page if per_key else None)
        return f"{sequences}, {heads}, {positions}{start}"


def edge(first: int, page: int | None) -> str:
    """Says so if a range starts on the edge of a tile or a page."""
    edges = []
    if page and page > 1 and first % page == 0:
        edges.append(f"a page of {page}")
    if tiles := [tile for tile in _TILES if first % tile == 0]:
        edges.append(f"a tile of {tiles[0]}")
    return f" (from the edge of {' and '.join(edges)})" if first and edges else ""


def _some(numbers: Collection[int], count: int, noun: str, nouns: str) -> str:
    if len(numbers) == count:
        return f"every {noun}" if count > 1 else f"the only {noun}"
    runs = _runs(numbers)
    if len(runs) > _MOST_RANGES:
        return f"{len(numbers):,} of {count:,} {nouns}, from {min(numbers)} to {max(numbers)}"
    listed = " and ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{nouns if len(numbers) > 1 else noun} {listed} of {count:,}"


def _runs(numbers: Collection[int]) -> list[range]:
    """Of consecutive numbers."""
    runs: list[range] = []
    for number in sorted(numbers):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
