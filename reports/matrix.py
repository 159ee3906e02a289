"""The backend x clause matrix, which every view of it is drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from attn_conformance.reports.findings import TROUBLE, Status
from attn_conformance.reports.records import Clause
from attn_conformance.reports.rows import Row


@dataclass(frozen=True)
class Cell:
    counts: dict[Status, int]  # cases; only statuses that occur, worst first

    @property
    def status(self) -> Status | None:
        """The worst status, or None if nothing was run."""
        return next(iter(self.counts), None)

    @property
    def shown(self) -> dict[Status, int]:
        """Every kind of failure; without any, the passes; without those, the declined cases."""
        return {status: n for status, n in self.counts.items() if status in TROUBLE or status == self.status}

    @property
    def judged(self) -> int:
        return sum(n for status, n in self.counts.items() if status != Status.UNSUPPORTED)


def counts(rows: Sequence[Row]) -> pd.DataFrame:
    """Numbers of cases: a line for each (row position, clause) and a column for each status."""
    records = [(i, str(f.clause), str(f.status), len(f.verdicts)) for i, row in enumerate(rows) for f in row.findings]
    frame = pd.DataFrame(records, columns=["row", "clause", "status", "cases"])
    table = frame.pivot_table(index=["row", "clause"], columns="status", values="cases", aggfunc="sum", fill_value=0)
    lines = pd.MultiIndex.from_product([range(len(rows)), [str(c) for c in Clause]], names=["row", "clause"])
    return table.reindex(index=lines, columns=[str(status) for status in Status], fill_value=0).astype(int)


def cells(rows: Sequence[Row]) -> list[dict[Clause, Cell]]:
    """For each row, its cell under each clause."""
    table = counts(rows).to_numpy().reshape(len(rows), len(Clause), len(Status)).tolist()
    return [
        {
            clause: Cell({status: n for status, n in zip(Status, numbers, strict=True) if n})
            for clause, numbers in zip(Clause, line, strict=True)
        }
        for line in table
    ]
