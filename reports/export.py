"""Writes a report: the page, and the matrix as CSV and Markdown."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from attn_conformance.reports import matrix
from attn_conformance.reports.choosing.faults import DeviationsOf
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.marks import LOOKS, NOT_RUN, TROUBLE, Mark
from attn_conformance.reports.render import render
from attn_conformance.reports.results import Run
from attn_conformance.reports.rows import Row, absent_of, rows_of
from attn_conformance.reports.text import csv_text, markdown_text

_CSV_TEXT = ["library", "backend", "version", "device", "date", "underneath", "notes", "clause", "status"]
# Programs may read these columns by their places, so a mark that is added goes last.
_CSV_MARKS = [*(mark for mark in Mark if mark not in (Mark.VARIES, Mark.UNJUDGED)), Mark.VARIES, Mark.UNJUDGED]


def write_report(
    runs: Sequence[Run], out: Path, *, tables: bool = True, deviations_of: DeviationsOf = lambda backend: ()
) -> None:
    """Writes `index.html` into `out`, and with `tables` also `matrix.csv` and `matrix.md`.

    `deviations_of` gives the known deviations that name a backend, so that the page tells of those that a run missed.
    """
    rows = rows_of(runs)
    absent = absent_of(runs)
    files = {"index.html": render(runs, rows, absent, deviations_of)}
    if tables:
        files |= {"matrix.csv": _csv(rows, absent), "matrix.md": _markdown(rows, absent)}
    write_atomically({out / name: text for name, text in files.items()})


def markdown(runs: Sequence[Run]) -> str:
    return _markdown(rows_of(runs), absent_of(runs))


def _csv(rows: list[Row], absent: dict[str, list[str]]) -> str:
    lines: list[list[str | int]] = []
    for row, cells in zip(rows, matrix.cells(rows), strict=True):
        info = row.info
        notes = "; ".join(f"{word}: {detail}" for word, detail in row.labels)
        about = (info.library, info.name, info.version or "", info.device, row.date, info.what_is_underneath, notes)
        for clause, cell in cells.items():
            numbers = (cell.counts.get(mark, 0) for mark in _CSV_MARKS)
            lines.append([*map(csv_text, about), clause, cell.mark or NOT_RUN.label, *numbers])
    for reason, names in absent.items():
        for name in names:
            lines.append(["", csv_text(name), "", "", "", "", csv_text(reason), "", NOT_RUN.label, *[0] * len(Mark)])
    return pd.DataFrame(lines, columns=[*_CSV_TEXT, *map(str, _CSV_MARKS)]).to_csv(index=False, lineterminator="\n")


def _markdown(rows: list[Row], absent: dict[str, list[str]]) -> str:
    blocks = []
    if rows:
        table = [["Backend", "Version", "Device", *Clause], ["---"] * 3 + ["---:"] * len(Clause)]
        for row, cells in zip(rows, matrix.cells(rows), strict=True):
            labels = ", ".join(row.model if label.word == "model" else label.word for label in row.labels)
            name = f"{row.info.name} ({labels})" if labels else row.info.name
            about = (name, row.info.version or "", row.info.device)
            table.append([*map(markdown_text, about), *map(_markdown_cell, cells.values())])
        legend = ", ".join(f"{look.symbol} {look.label}" for look in [*LOOKS.values(), NOT_RUN])
        blocks += ["\n".join(f"| {' | '.join(line)} |" for line in table), f"Numbers are cases. {legend}."]
    if absent:
        items = (markdown_text(f"{', '.join(names)}: {reason}") for reason, names in absent.items())
        blocks += ["Not run:", "\n".join(f"- {item}" for item in items)]
    return "\n\n".join(blocks or ["No backends."]) + "\n"


def _markdown_cell(cell: matrix.Cell) -> str:
    parts = [
        f"**{LOOKS[mark].symbol} {count} new**" if mark == Mark.NEW else f"{LOOKS[mark].symbol} {count}"
        for mark, count in cell.shown.items()
    ]
    text = ", ".join(parts) or NOT_RUN.symbol
    return f"{text} of {cell.judged}" if cell.mark in (*TROUBLE, Mark.VARIES) else text
