"""What each backend did, as a line or as the matrix, in plain text for a terminal or a CI log."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from textwrap import fill

from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.marks import LOOKS, NOT_RUN, TROUBLE, Mark
from attn_conformance.reports.matrix import Cell, cells
from attn_conformance.reports.records import Outcome, Reason
from attn_conformance.reports.results import Run
from attn_conformance.reports.rows import Row, absent_of, rows_of
from attn_conformance.reports.shapes import is_judged
from attn_conformance.reports.text import one_line, plural

WIDTH = 140
# All the clauses do not fit one table of that width.
_APART = (tuple(clause for clause in Clause if clause.declared.of_one_feature), SPOT_CHECKS)
# Worst first.
_SPOT_WORDS: dict[Mark, str] = {mark: "error" if mark == Mark.ERROR else "broken" for mark in TROUBLE}
_SPOT_WORDS |= {Mark.VARIES: "varies", Mark.PASS: "held"}


def backends_text(runs: Sequence[Run], with_matrix: bool = False) -> str:
    rows = rows_of(runs)
    blocks = [_lines(rows)]
    if rows and with_matrix:
        matrix = cells(rows)
        blocks += [*_tables(rows, matrix), _legend(matrix)]
    blocks.append(_notes(rows))
    if absent := absent_of(runs):
        lines = (_wrap(f"{reason}: {', '.join(names)}", "  ") for reason, names in absent.items())
        blocks.append("\n".join(["Not run:", *lines]))
    return "\n\n".join(block for block in blocks if block) or "No backends."


def _lines(rows: list[Row]) -> str:
    sections: dict[str, list[str]] = {}
    for row in rows:
        judged = len({verdict.case for verdict in row.verdicts if is_judged(verdict)})
        said = "; ".join([f"{plural(judged, 'case')} judged", *_measured(row), *_unjudged(row), *_spot_checks(row)])
        sections.setdefault(_title(row), []).append(f"  {one_line(row.info.name)}: {said}")
    return "\n".join(line for title, lines in sections.items() for line in (title, *lines))


def _measured(row: Row) -> list[str]:
    return [f"RMS error where `output` passes: {row.measured_error}"] if row.measured_error else []


def _unjudged(row: Row) -> list[str]:
    """Such as `too blunt to judge: output (12), grad (3)`, in numbers of cases."""
    counts = [f"{bucket.clause} ({len(bucket.verdicts):,})" for bucket in row.buckets if bucket.mark == Mark.UNJUDGED]
    return [f"too blunt to judge: {', '.join(counts)}"] if counts else []


def _spot_checks(row: Row) -> list[str]:
    """Such as `held: bounds, stream` and `varies: deterministic`. A check that was not made is not named."""
    marks = {(bucket.clause, bucket.mark) for bucket in row.buckets}
    clauses: dict[str, list[str]] = {word: [] for word in _SPOT_WORDS.values()}
    for clause in SPOT_CHECKS:
        if worst := next((mark for mark in _SPOT_WORDS if (clause, mark) in marks), None):
            clauses[_SPOT_WORDS[worst]].append(_as_far_as_held(row, clause) if worst == Mark.PASS else clause)
    return [f"{word}: {', '.join(names)}" for word, names in reversed(clauses.items()) if names]


def _as_far_as_held(row: Row, clause: Clause) -> str:
    """Where results cannot be guarded, only a call with empty ones passes, and that vouches for little."""
    verdicts = [verdict for bucket in row.buckets if bucket.clause == clause for verdict in bucket.verdicts]
    passed = sum(verdict.outcome == Outcome.PASS for verdict in verdicts)
    unguarded = sum(verdict.reason is Reason.UNGUARDED for verdict in verdicts)
    return f"{clause} (on {passed:,} of {passed + unguarded:,} cases)" if unguarded else clause


def _tables(rows: list[Row], matrix: list[dict[Clause, Cell]]) -> Iterator[str]:
    """One for the usual clauses, and one for each of `_APART` that any case exercised."""
    usual = [clause for clause in Clause if not any(clause in group for group in _APART)]
    for group in (usual, *_APART):
        if group is usual or any(line[clause].counts for line in matrix for clause in group):
            yield _table(rows, [{clause: line[clause] for clause in group} for line in matrix])


def _table(rows: list[Row], matrix: list[dict[Clause, Cell]]) -> str:
    # Hyphenated clause names take two lines, which keeps the columns narrow.
    heads = [clause.rpartition("-") for clause in matrix[0]]
    lines = [["", *(first + dash for first, dash, _ in heads)], ["", *(last for _, _, last in heads)]]
    sections: dict[str, list[list[str]]] = {}
    for row, line in zip(rows, matrix, strict=True):
        columns = [[f"  {one_line(row.info.name)}"], *map(_words, line.values())]
        sections.setdefault(_title(row), []).extend(map(list, zip_longest(*columns, fillvalue="")))
    body = [line for section in sections.values() for line in section]
    widths = [max(map(len, column)) for column in zip(*lines, *body, strict=True)]
    room = max(WIDTH - sum(widths[1:]) - 2 * len(heads), 16)
    widths[0] = min(widths[0], room)

    def draw(line: list[str]) -> str:
        name = line[0].ljust(widths[0]) if len(line[0]) <= room else f"{line[0]}\n{'':{room}}"
        return "  ".join([name, *map(str.rjust, line[1:], widths[1:])]).rstrip()

    text = [*map(draw, lines)]
    for title, section in sections.items():
        text += [title, *map(draw, section)]
    return "\n".join(text)


def _title(row: Row) -> str:
    info = row.info
    labels = ", ".join(label.word for label in row.labels if label.word != "private")
    parts = (info.library, info.version, info.device and f"on {info.device}", labels and f"({labels})")
    return one_line(" ".join(part for part in parts if part))


def _words(cell: Cell) -> list[str]:
    return [f"{count} {LOOKS[mark].word}" for mark, count in cell.shown.items()] or [NOT_RUN.word]


def _legend(matrix: list[dict[Clause, Cell]]) -> str:
    used = {mark for line in matrix for cell in line.values() for mark in cell.shown or [None]}
    looks = [look for mark, look in [*LOOKS.items(), (None, NOT_RUN)] if mark in used]
    lines = (f"  {look.word:<6} {look.meaning}" for look in looks)
    return "\n".join(["Numbers are cases. A cell with failures shows only those.", *lines])


def _notes(rows: list[Row]) -> str:
    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        for word, detail in row.labels:
            if word in ("partial", "private"):
                notes.setdefault(f"{word.capitalize()} ({detail})", {})[row.info.name] = None
    return "\n".join(_wrap(f"{note}: {', '.join(names)}") for note, names in notes.items())


def _wrap(text: str, indent: str = "") -> str:
    return fill(one_line(text), WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False)
