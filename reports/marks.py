"""How verdicts are marked in a cell of the matrix, and the buckets that a cell's cases fall into."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from attn_conformance.cases.compat import StrEnum
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.causes import Cause
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DECLINED, Verdict


class Mark(StrEnum):
    """What a reader needs kept apart, worst first."""

    NEW = "new"
    BUG = "bug"
    ERROR = "error"
    UNDOCUMENTED = "undocumented"
    CONVENTION = "convention"
    VARIES = "varies"
    PASS = "pass"
    UNJUDGED = "unjudged"
    UNSUPPORTED = "unsupported"


class Look(NamedTuple):
    symbol: str
    word: str  # for plain text
    label: str
    meaning: str


LOOKS = {
    Mark.NEW: Look("✖", "NEW", "new failure", "wrong result or crash that no known deviation covers"),
    Mark.BUG: Look("✕", "bug", "wrong result or crash", "known wrong result or crash on input that the docs allow"),
    Mark.ERROR: Look("!", "ERROR", "suite error", "the adapter or the suite is at fault, not the kernel"),
    Mark.UNDOCUMENTED: Look("?", "undoc", "undocumented use", "fails on a private op, or where the docs are silent"),
    Mark.CONVENTION: Look("≠", "conv", "differs by convention", "breaks this contract, not the library's docs"),
    Mark.VARIES: Look("≈", "varies", "bits vary", "lacks a property that it does not claim, which fails nothing"),
    Mark.PASS: Look("✓", "ok", "pass", "the clause was exercised and held"),
    Mark.UNJUDGED: Look("○", "blunt", "not judged", "the kernel answered, and right could not be told from wrong"),
    Mark.UNSUPPORTED: Look("⊘", "n/a", "unsupported", "the kernel cannot express the case, or refused it"),
}
NOT_RUN = Look("·", ".", "not run", "no case exercised the clause")
NO_EVIDENCE = (Mark.UNJUDGED, Mark.UNSUPPORTED)
TROUBLE = tuple(mark for mark in Mark if mark not in (Mark.VARIES, Mark.PASS, *NO_EVIDENCE))


def mark_of(verdict: Verdict) -> Mark:
    if verdict.outcome in BROKEN:
        return Mark(verdict.known.kind) if verdict.known else Mark.NEW
    if verdict.outcome in DECLINED:
        return Mark.UNSUPPORTED
    return Mark(verdict.outcome)


@dataclass(frozen=True)
class Bucket:
    """The verdicts in one cell that are alike: a cause's share of the clause, the passes, or one reason to decline."""

    clause: Clause
    mark: Mark
    verdicts: list[Verdict]  # smallest case first
    cause: Cause | None
    perhaps: bool = False  # they are of one of its `perhaps`

    @property
    def smallest(self) -> Verdict:
        return self.verdicts[0]


def buckets_of(verdicts: Iterable[Verdict], causes: Iterable[Cause]) -> list[Bucket]:
    """`causes` are those of the failures among `verdicts`. In the order of the clauses, then worst and commonest."""
    untroubled = [verdict for verdict in verdicts if mark_of(verdict) not in TROUBLE]
    untroubled.sort(key=lambda verdict: size_of(verdict.case))
    buckets = _alike(untroubled, None, perhaps=False)
    for cause in causes:
        for part in cause.parts:
            buckets += _alike(part.verdicts, cause, perhaps=part is not cause)
    return sorted(buckets, key=_place)


def _alike(verdicts: list[Verdict], cause: Cause | None, *, perhaps: bool) -> list[Bucket]:
    groups = defaultdict(list)
    for verdict in verdicts:
        detail = verdict.message if verdict.outcome in DECLINED else verdict.diagnosis
        groups[verdict.clause, verdict.outcome, detail].append(verdict)
    return [Bucket(group[0].clause, mark_of(group[0]), group, cause, perhaps) for group in groups.values()]


def _place(bucket: Bucket) -> tuple[object, ...]:
    return list(Clause).index(bucket.clause), list(Mark).index(bucket.mark), -len(bucket.verdicts), bucket.smallest.case
