"""What changed between two runs, or two versions of a backend, cause by cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from attn_conformance.reports.causes import Cause, size_of, title_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.diff import Change, Diff, compare
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.marks import TROUBLE, mark_of
from attn_conformance.reports.records import DECLINED, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.rows import Row
from attn_conformance.reports.text import one_line, plural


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
    telling: Verdict  # the one that shows the fault best

    @property
    def title(self) -> str:
        return title_of(self.telling) if self.cause else ""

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
        return tally(self.shifts)


def tally(shifts: list[Shift]) -> str:
    counts = {sort: sum(shift.sort == sort for shift in shifts) for sort in SORTS}
    return ", ".join(plural(n, sort.one, sort.many) for sort, n in counts.items() if n or sort in SORTS[:2])


def upgrade_of(old: Row, new: Row) -> Upgrade:
    diff = compare(old.alone, new.alone)
    return Upgrade(old, new, _shifts(diff, old.causes, new.causes), diff.widened + diff.notes)


def changes_text(diff: Diff, old: Run, new: Run) -> str:
    """What `diff` prints: a block for each cause that moved, and last their numbers."""
    before, after = (faults_of(v for v in run.verdicts if mark_of(v) in TROUBLE) for run in (old, new))
    shifts = _shifts(diff, before, after)
    counts = [tally(shifts), *([plural(len(diff.widened), "wider budget")] if diff.widened else [])]
    ending = [*diff.widened, *diff.notes, f"{', '.join(counts)}."]
    return "\n\n".join([*("\n".join(_block(shift)) for shift in shifts), "\n".join(ending)])


def _block(shift: Shift) -> Iterator[str]:
    first = shift.telling
    clauses = ", ".join(f"`{clause}`" for clause in Clause if any(v.clause == clause for v in shift.verdicts))
    look = f" [{first.diagnosis or first.outcome}]" if shift.cause else ""
    yield one_line(f"{shift.sort.heading}: {first.backend}: {shift.title or shift.note:.300}{look}")
    yield f"  {clauses} on {plural(shift.cases, 'case')}, from {first.case}"
    if shift.cause and (more := shift.note if shift.sort == FIXED else first.message) not in ("", shift.title):
        yield f"  {one_line(more):.300}"


def _shifts(diff: Diff, before: list[Cause], after: list[Cause]) -> list[Shift]:
    moved = {id(change.new): _worsening(change) for change in diff.regressions}
    moved |= {id(change.new): UNSEEN for change in diff.unseen} | {id(change.old): FIXED for change in diff.fixes}
    failing = {(v.backend, v.case, v.clause) for cause in after for v in _all_of(cause)}
    shifts = []
    for cause in (*before, *after):
        by_sort = defaultdict(list)
        for verdict in (verdict for verdict in _all_of(cause) if id(verdict) in moved):
            by_sort[moved[id(verdict)]].append(verdict)
        for sort, verdicts in by_sort.items():
            note = _remainder(cause, verdicts, failing) if sort == FIXED else ""
            shifts.append(Shift(sort, _in_order(verdicts), cause, note, verdicts[0]))
    by_reason = defaultdict(list)
    for change in diff.lost:
        if change.old:
            reason = f"Declined: {change.new.message}" if change.new else "No verdict now"
            by_reason[change.backend, reason].append(change.old)
    for (_, reason), verdicts in by_reason.items():
        shifts.append(Shift(LOST, _in_order(verdicts), None, reason, min(verdicts, key=_place)))
    return sorted(shifts, key=lambda s: (SORTS.index(s.sort), s.telling.backend, -s.cases, _place(s.telling), s.note))


def _all_of(cause: Cause) -> Iterable[Verdict]:
    return (verdict for part in cause.parts for verdict in part.verdicts)


def _worsening(change: Change) -> Sort:
    if change.old is None:
        return REGRESSED
    if change.old.outcome in DECLINED:
        return ACCEPTED
    return ALTERED if mark_of(change.old) in TROUBLE else REGRESSED


def _remainder(cause: Cause, mended: list[Verdict], failing: set[tuple[str, str, Clause]]) -> str:
    """Keeps a fix of some cases from reading as a fix of the fault."""
    still = {v.case for v in _all_of(cause) if (v.backend, v.case, v.clause) in failing}
    unjudged = {v.case for v in _all_of(cause)} - still - {verdict.case for verdict in mended}
    counts = {"Still failing": len(still), "No longer judged": len(unjudged)}
    return " ".join(f"{words}: {plural(count, 'case')}." for words, count in counts.items() if count)


def _in_order(verdicts: list[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=_place)


def _place(verdict: Verdict) -> tuple[object, ...]:
    return size_of(verdict.case), list(Clause).index(verdict.clause)
