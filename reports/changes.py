"""What changed between two versions of a backend, cause by cause."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from attn_conformance.reports.causes import Cause, size_of
from attn_conformance.reports.diff import Change, compare
from attn_conformance.reports.marks import TROUBLE, mark_of
from attn_conformance.reports.records import DECLINED, Clause, Verdict
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import plural


class Sort(NamedTuple):
    heading: str
    one: str  # these two follow a count
    many: str


REGRESSED = Sort("Regression", "regression", "regressions")
FIXED = Sort("Fix", "fix", "fixes")
ACCEPTED = Sort("Declined before, fails now", "fault on cases it declined before", "faults on cases it declined before")
ALTERED = Sort("Failed before, in another way", "fault that looks different", "faults that look different")
UNSEEN = Sort("Not run before, fails now", "fault on cases not run before", "faults on cases not run before")
LOST = Sort("No longer judged", "loss of coverage", "losses of coverage")
SORTS = (REGRESSED, FIXED, ACCEPTED, ALTERED, UNSEEN, LOST)


class Shift(NamedTuple):
    """The checks that one cause moved in one way."""

    sort: Sort
    verdicts: list[Verdict]  # smallest case first: the new ones if they fail, or else the old
    cause: Cause | None  # the old row's for a fix; None for lost coverage
    note: str

    @property
    def cases(self) -> int:
        return len({verdict.case for verdict in self.verdicts})


class Upgrade(NamedTuple):
    old: Row
    new: Row
    shifts: list[Shift]
    notes: list[str]

    @property
    def summary(self) -> str:
        counts = {sort: sum(shift.sort == sort for shift in self.shifts) for sort in SORTS}
        return ", ".join(plural(n, sort.one, sort.many) for sort, n in counts.items() if n or sort in SORTS[:2])


def upgrade_of(old: Row, new: Row) -> Upgrade:
    diff = compare(old.alone, new.alone)
    cause_of = {id(verdict): cause for row in (old, new) for cause in row.causes for verdict in cause.verdicts}
    moved = [(_worsening(change), change.new) for change in diff.regressions]
    moved += [(UNSEEN, change.new) for change in diff.unseen] + [(FIXED, change.old) for change in diff.fixes]
    by_cause: dict[Hashable, tuple[Sort, list[Verdict]]] = {}
    for sort, verdict in moved:
        if verdict:
            by_cause.setdefault((sort, cause_of[id(verdict)].fault), (sort, []))[1].append(verdict)
    by_reason = defaultdict(list)
    for change in diff.lost:
        if change.old:
            by_reason[f"Declined: {change.new.message}" if change.new else "No verdict now"].append(change.old)

    shifts = [Shift(LOST, _in_order(verdicts), None, reason) for reason, verdicts in by_reason.items()]
    failing = {(verdict.case, verdict.clause) for verdict in new.verdicts if mark_of(verdict) in TROUBLE}
    for sort, verdicts in by_cause.values():
        cause = cause_of[id(verdicts[0])]
        note = _remainder(cause, verdicts, failing) if sort == FIXED else ""
        shifts.append(Shift(sort, _in_order(verdicts), cause, note))
    shifts.sort(key=lambda shift: (SORTS.index(shift.sort), -shift.cases, _place(shift.verdicts[0]), shift.note))
    return Upgrade(old, new, shifts, diff.widened + diff.notes)


def _worsening(change: Change) -> Sort:
    if change.old is None:
        return REGRESSED
    if change.old.outcome in DECLINED:
        return ACCEPTED
    return ALTERED if mark_of(change.old) in TROUBLE else REGRESSED


def _remainder(cause: Cause, mended: list[Verdict], failing: set[tuple[str, Clause]]) -> str:
    """Keeps a fix of some cases from reading as a fix of the fault."""
    still = {verdict.case for verdict in cause.verdicts if (verdict.case, verdict.clause) in failing}
    unjudged = cause.cases - still - {verdict.case for verdict in mended}
    counts = {"Still failing": len(still), "No longer judged": len(unjudged)}
    return " ".join(f"{words}: {plural(count, 'case')}." for words, count in counts.items() if count)


def _in_order(verdicts: list[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=_place)


def _place(verdict: Verdict) -> tuple[object, ...]:
    return size_of(verdict.case), list(Clause).index(verdict.clause)
