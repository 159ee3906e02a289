"""The packed form of a run's verdicts, for runs that are kept. docs/results-format.md describes the records.

Most verdicts are a pass or a decline, and differ from thousands of others only in their case, clause and figures.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from typing import Any

from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import DECLINED, Outcome, Verdict

_PACKED_OUTCOMES = DECLINED | {Outcome.PASS, Outcome.UNJUDGED}
_FIGURES = {"ratio": None, "catches": None, "measured": None, "seconds": 0.0}  # each with its default
_CASES_IN_A_RECORD = 5000  # keeps a line far below the reader's limit

NamedCase = tuple[str, str]  # an id and its family


@dataclass(frozen=True)
class Cases:
    """Adds to the file's list of cases, by whose positions a batch names them."""

    ids: list[str]
    families: list[str]


@dataclass(frozen=True)
class VerdictBatch:
    """Verdicts that are all `like` one, but for their case, family, clause and figures."""

    like: Verdict
    steps: list[int]  # from each case's position to the next one's, starting at 0
    clauses: list[str]  # for each case, its clauses with spaces between
    figures: dict[str, list[float | None]] = field(default_factory=dict)  # by field, one for each verdict


def pack(verdicts: Iterable[Verdict]) -> Iterator[Cases | VerdictBatch | Verdict]:
    positions: dict[NamedCase, int] = {}
    alike: dict[tuple[object, ...], dict[int, list[Verdict]]] = defaultdict(lambda: defaultdict(list))
    single = []
    shared_fields = [each.name for each in fields(Verdict) if each.name not in ("case", "family", "clause", *_FIGURES)]
    for verdict in verdicts:
        if verdict.outcome in _PACKED_OUTCOMES:
            position = positions.setdefault((verdict.case, verdict.family), len(positions))
            shared = tuple(getattr(verdict, name) for name in shared_fields)
            alike[shared][position].append(verdict)
        else:
            single.append(verdict)
    for cases in _in_pieces(list(positions)):
        yield Cases([case for case, _ in cases], [family for _, family in cases])
    for by_position in alike.values():
        for piece in _in_pieces(sorted(by_position)):
            yield _batch({position: by_position[position] for position in piece})
    yield from single


def _in_pieces(items: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(items), _CASES_IN_A_RECORD):
        yield items[start : start + _CASES_IN_A_RECORD]


def _batch(by_position: dict[int, list[Verdict]]) -> VerdictBatch:
    verdicts = [verdict for call in by_position.values() for verdict in call]
    figures = {}
    for name, default in _FIGURES.items():
        column = [getattr(verdict, name) for verdict in verdicts]
        if any(value != default for value in column):
            figures[name] = column
    return VerdictBatch(
        like=replace(verdicts[0], **_FIGURES),  # type: ignore[arg-type]
        steps=[after - before for before, after in pairwise([0, *by_position])],
        clauses=[" ".join(verdict.clause for verdict in call) for call in by_position.values()],
        figures=figures,
    )


def unpack(batch: VerdictBatch, cases: list[NamedCase]) -> list[Verdict]:
    """`cases` are those that the file has listed so far."""
    positions = list(accumulate(batch.steps))
    if len(positions) != len(batch.clauses) or not all(0 <= position < len(cases) for position in positions):
        raise InputError("the batch's steps do not lead to one listed case for each entry of its clauses")
    parsed = {spelt: [Clause(one_of("clause", word, Clause)) for word in spelt.split()] for spelt in set(batch.clauses)}
    checks = [
        (*cases[position], clause)
        for position, spelt in zip(positions, batch.clauses, strict=True)
        for clause in parsed[spelt]
    ]
    for name, column in batch.figures.items():
        one_of("figure", name, _FIGURES)
        if len(column) != len(checks):
            raise InputError(f"the batch has {len(checks):,} verdicts and {len(column):,} values of {name}")

    values = {each.name: getattr(batch.like, each.name) for each in fields(Verdict)}
    verdicts = []
    for number, check in enumerate(checks):
        values["case"], values["family"], values["clause"] = check
        for name, column in batch.figures.items():
            values[name] = column[number]
        verdicts.append(Verdict(**values))
    return verdicts
