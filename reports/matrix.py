"""The backend x clause matrix, which every view of it is drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.marks import NO_EVIDENCE, TROUBLE, Mark
from attn_conformance.reports.rows import Row


@dataclass(frozen=True)
class Cell:
    counts: dict[Mark, int]  # cases; only marks that occur, worst first

    @property
    def mark(self) -> Mark | None:
        """The worst mark, or None if nothing was run."""
        return next(iter(self.counts), None)

    @property
    def shown(self) -> dict[Mark, int]:
        """Every kind of failure; without any, the passes; without those, the declined cases."""
        return {mark: n for mark, n in self.counts.items() if mark in TROUBLE or mark == self.mark}

    @property
    def judged(self) -> int:
        return sum(n for mark, n in self.counts.items() if mark not in NO_EVIDENCE)


def counts(rows: Sequence[Row]) -> pd.DataFrame:
    """Numbers of cases: a line for each (row position, clause) and a column for each mark."""
    records = [(i, str(b.clause), str(b.mark), len(b.verdicts)) for i, row in enumerate(rows) for b in row.buckets]
    frame = pd.DataFrame(records, columns=["row", "clause", "mark", "cases"])
    table = frame.pivot_table(index=["row", "clause"], columns="mark", values="cases", aggfunc="sum", fill_value=0)
    lines = pd.MultiIndex.from_product([range(len(rows)), [str(c) for c in Clause]], names=["row", "clause"])
    return table.reindex(index=lines, columns=[str(mark) for mark in Mark], fill_value=0).astype(int)


def cells(rows: Sequence[Row]) -> list[dict[Clause, Cell]]:
    """For each row, its cell under each clause."""
    table = counts(rows).to_numpy().reshape(len(rows), len(Clause), len(Mark)).tolist()
    return [
        {
            clause: Cell({mark: n for mark, n in zip(Mark, numbers, strict=True) if n})
            for clause, numbers in zip(Clause, line, strict=True)
        }
        for line in table
    ]
