"""Groups one backend's verdicts by cause, and says how each group is shown."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from attn_conformance.cases.case import Case
from attn_conformance.cases.compat import StrEnum
from attn_conformance.reports.records import BROKEN, DECLINED, Clause, Outcome, Verdict


class Status(StrEnum):
    """What a reader needs kept apart, worst first."""

    NEW = "new"
    BUG = "bug"
    ERROR = "error"
    UNDOCUMENTED = "undocumented"
    CONVENTION = "convention"
    PASS = "pass"
    UNSUPPORTED = "unsupported"


class Look(NamedTuple):
    symbol: str
    word: str  # for plain text
    label: str
    meaning: str


LOOKS = {
    Status.NEW: Look("✖", "NEW", "new failure", "wrong result or crash that no known deviation covers"),
    Status.BUG: Look("✕", "bug", "wrong result or crash", "known wrong result or crash on input that the docs allow"),
    Status.ERROR: Look("!", "ERROR", "suite error", "the adapter or the suite is at fault, not the kernel"),
    Status.UNDOCUMENTED: Look("?", "undoc", "undocumented use", "fails on a private op, or where the docs are silent"),
    Status.CONVENTION: Look("≠", "conv", "differs by convention", "breaks this contract, not the library's docs"),
    Status.PASS: Look("✓", "ok", "pass", "the clause was exercised and held"),
    Status.UNSUPPORTED: Look("⊘", "n/a", "unsupported", "the kernel cannot express the case, or refused it"),
}
NOT_RUN = Look("·", ".", "not run", "no case exercised the clause")
TROUBLE = tuple(status for status in Status if status not in (Status.PASS, Status.UNSUPPORTED))


@lru_cache(maxsize=2**16)
def case_of(case_id: str) -> Case:
    return Case.parse(case_id)


@lru_cache(maxsize=2**16)
def size_of(case_id: str) -> tuple[int, int, int, str]:
    return case_of(case_id).size


def status_of(verdict: Verdict) -> Status:
    if verdict.outcome in BROKEN:
        return Status(verdict.known.kind) if verdict.known else Status.NEW
    if verdict.outcome in DECLINED:
        return Status.UNSUPPORTED
    return Status.PASS if verdict.outcome == Outcome.PASS else Status.ERROR


@dataclass(frozen=True)
class Finding:
    """Verdicts on one clause with one cause. The passes are one finding, and so is each reason to decline."""

    clause: Clause
    status: Status
    verdicts: list[Verdict]  # smallest case first

    @property
    def smallest(self) -> Verdict:
        return self.verdicts[0]


def findings_of(verdicts: Iterable[Verdict]) -> list[Finding]:
    """In the order of the clauses, then worst and commonest first."""
    groups: dict[Hashable, list[Verdict]] = {}
    for v in verdicts:
        cause = v.message if v.outcome in DECLINED else (v.diagnosis, v.known)
        groups.setdefault((v.clause, v.outcome, cause), []).append(v)
    for group in groups.values():
        group.sort(key=lambda verdict: size_of(verdict.case))
    clauses, statuses = list(Clause), list(Status)
    return sorted(
        (Finding(group[0].clause, status_of(group[0]), group) for group in groups.values()),
        key=lambda f: (clauses.index(f.clause), statuses.index(f.status), -len(f.verdicts), f.smallest.case),
    )
