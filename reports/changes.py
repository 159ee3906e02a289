"""What changed between two runs, or two versions of a backend, cause by cause."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_conformance.reports.baseline import Change, Move
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.causes import Cause, title_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.diff import Diff, compare
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.marks import TROUBLE, mark_of
from attn_conformance.reports.records import DECLINED, Outcome, Verdict
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.results import Run
from attn_conformance.reports.rows import Row, predecessors
from attn_conformance.reports.text import one_line, plural

Check = tuple[str, str, Clause]


class Sort(NamedTuple):
    heading: str
    one: str  # these two follow a count
    many: str
    tone: str = "none"  # the page's class for the heading


SORT_OF = {
    Move.REGRESSED: Sort("Regression", "regression", "regressions", "bug"),
    Move.FIXED: Sort("Fix", "fix", "fixes", "pass"),
    Move.GROWN: Sort("Failed before, far worse now", "fault that has grown", "faults that have grown", "bug"),
    Move.TAKEN_ON: Sort(
        "Declined before, fails now", "fault on cases it declined before", "faults on cases it declined before"
    ),
    Move.ALTERED: Sort("Failed before, in another way", "fault that looks different", "faults that look different"),
    Move.UNSEEN: Sort("Not run before, fails now", "fault on cases not run before", "faults on cases not run before"),
    Move.LOST: Sort("No longer judged", "loss of coverage", "losses of coverage"),
}
PENDING = Sort("Found by a newer suite", "fault that a newer suite found", "faults that a newer suite found")
NARROWED = Sort("Mended on some checks", "fault mended on some checks", "faults mended on some checks")
SORTS = (*SORT_OF.values(), NARROWED, PENDING)
_FIX = SORT_OF[Move.FIXED]
_ALWAYS_COUNTED = (SORT_OF[Move.REGRESSED], _FIX)


class Shift(NamedTuple):
    """The checks that one cause moved in one way."""

    sort: Sort
    verdicts: list[Verdict]  # smallest case first: the new ones if they fail, or else the old
    cause: Cause | None  # the old row's if the checks pass now; None for lost coverage
    note: str
    telling: Verdict  # the one that shows the fault best

    @property
    def title(self) -> str:
        return title_of(self.telling) if self.cause else ""

    @property
    def passes_now(self) -> bool:
        return self.sort in (_FIX, NARROWED)

    @property
    def cases(self) -> int:
        return len({verdict.case for verdict in self.verdicts})


class Upgrade(NamedTuple):
    old: Row
    new: Row
    shifts: list[Shift]
    notes: list[str]

    @property
    def span(self) -> str:
        """Such as "0.6.8 → 0.7.8", with whatever else it takes to tell the two runs apart."""
        old = self.old.info
        new = self.new.info
        pairs = [(old.version, new.version)]
        if self.old.release == self.new.release:
            pairs.append((f"(run {self.old.run_number})", f"(run {self.new.run_number})"))
        if old.version == new.version and old.commit != new.commit:
            pairs.append(((old.commit or "")[:10], (new.commit or "")[:10]))
        for before, after in ((old.underneath_release, new.underneath_release), (old.device, new.device)):
            if before != after:
                pairs.append((before and f"on {before}", after and f"on {after}"))
        return " → ".join(" ".join(filter(None, side)) for side in zip(*pairs, strict=True))

    @property
    def summary(self) -> str:
        return tally(self.shifts)


def tally(shifts: list[Shift]) -> str:
    counts = {sort: sum(shift.sort == sort for shift in shifts) for sort in SORTS}
    return ", ".join(plural(n, sort.one, sort.many) for sort, n in counts.items() if n or sort in _ALWAYS_COUNTED)


def upgrade_of(old: Row, new: Row) -> Upgrade:
    diff = compare(old.alone, new.alone)
    before = old.run.header.profile
    after = new.run.header.profile
    if before and after and before != after:
        ran = {verdict.case for verdict in new.verdicts}
        diff.changes = [change for change in diff.changes if change.verdict.case in ran]
        diff.notes.append(f"The profile went from {before} to {after}, so a fix shows only on a case that both ran.")
        diff.notes += [_not_compared(cause, old) for cause in old.causes if ran.isdisjoint(cause.cases)]
    return Upgrade(old, new, _shifts(diff, old.verdicts, old.causes, new.causes), diff.widened + diff.notes)


def _not_compared(cause: Cause, old: Row) -> str:
    known = cause.smallest.known
    note = f"Not compared, since the later run has none of its cases: {title_of(cause.smallest):.300}".rstrip(".")
    if known and known.fixed:
        return f"{note}. It is on record as fixed in {with_library(known.fixed, old.info.library)}."
    return f"{note}."


def upgrades_among(rows: Sequence[Row]) -> list[Upgrade]:
    """Without the runs of the same code in which nothing moved."""
    upgrades = (upgrade_of(old, new) for old, new in predecessors(rows))
    return [each for each in upgrades if each.shifts or each.old.release != each.new.release]


def changes_text(diff: Diff, old: Run, new: Run) -> str:
    """What `diff` prints: a block for each cause that moved, and last their numbers."""
    before = faults_of(verdict for verdict in old.verdicts if mark_of(verdict) in TROUBLE)
    after = faults_of(verdict for verdict in new.verdicts if mark_of(verdict) in TROUBLE)
    shifts = _shifts(diff, old.verdicts, before, after)
    counts = tally(shifts)
    if diff.widened:
        counts += f", {plural(len(diff.widened), 'wider budget')}"
    blocks = ["\n".join(_block(shift)) for shift in shifts]
    return "\n\n".join([*blocks, "\n".join([*diff.widened, *diff.notes, f"{counts}."])])


def _block(shift: Shift) -> Iterator[str]:
    first = shift.telling
    broken = {verdict.clause for verdict in shift.verdicts}
    clauses = ", ".join(f"`{clause}`" for clause in Clause if clause in broken)
    look = f" [{first.diagnosis or first.outcome}]" if shift.cause else ""
    yield one_line(f"{shift.sort.heading}: {first.backend}: {shift.title or shift.note:.300}{look}")
    yield f"  {clauses} on {plural(shift.cases, 'case')}, from {first.case}"
    if shift.cause:
        details = [shift.note] if shift.passes_now else [first.message, shift.note]
        yield from (f"  {one_line(detail):.300}" for detail in details if detail not in ("", shift.title))


def _shifts(diff: Diff, old_verdicts: list[Verdict], before: list[Cause], after: list[Cause]) -> list[Shift]:
    changes = {_check(change.verdict): change for change in diff.changes}
    shifts = [*_fixes(changes, before, after), *_worsenings(changes, after), *_losses(changes, old_verdicts)]

    def place(shift: Shift) -> tuple[object, ...]:
        gravity = shift.cause.gravity if shift.cause else 0
        first = shift.telling
        return SORTS.index(shift.sort), first.backend, -gravity, -shift.cases, _place(first), shift.note

    return sorted(shifts, key=place)


def _fixes(changes: dict[Check, Change], before: list[Cause], after: list[Cause]) -> Iterator[Shift]:
    fixed = {check for check, change in changes.items() if change.move == Move.FIXED}
    lost = {check for check, change in changes.items() if change.move == Move.LOST}
    unproved = {check for check in fixed if changes[check].verdict.outcome == Outcome.UNJUDGED}
    failing = {_check(verdict) for cause in after for verdict in _all_of(cause)}
    for cause in before:
        verdicts = _all_of(cause)
        mended = [verdict for verdict in verdicts if _check(verdict) in fixed]
        if not mended:
            continue
        still = _cases_among(verdicts, failing)
        given_up = _cases_among(verdicts, lost)
        unjudged = {verdict.case for verdict in verdicts} - still - _cases_among(verdicts, fixed)
        left = {
            "Still failing": still,
            "No longer judged": unjudged | given_up,
            "Not proved right": _cases_among(verdicts, unproved),
        }
        note = " ".join(f"{words}: {plural(len(cases), 'case')}." for words, cases in left.items() if cases)
        sort = NARROWED if still or given_up else _FIX
        yield Shift(sort, sorted(mended, key=_place), cause, note, mended[0])


def _cases_among(verdicts: list[Verdict], checks: set[Check]) -> set[str]:
    return {verdict.case for verdict in verdicts if _check(verdict) in checks}


def _worsenings(changes: dict[Check, Change], after: list[Cause]) -> Iterator[Shift]:
    for cause in after:
        by_sort = defaultdict(list)
        for verdict in _all_of(cause):
            if change := changes.get(_check(verdict)):
                by_sort[PENDING if change.pending else SORT_OF[change.move]].append(change)
        for sort, moved in by_sort.items():
            verdicts = [change.verdict for change in moved]
            note = _growth(moved) if sort == SORT_OF[Move.GROWN] else ""
            yield Shift(sort, sorted(verdicts, key=_place), cause, note, verdicts[0])


def _growth(changes: list[Change]) -> str:
    verdict, _, was, _ = max(changes, key=lambda change: change.verdict.error or 0)
    if was is None or verdict.error is None:
        return ""
    return f"On {verdict.case} it was {was.size}, and is now {error_words(verdict.error)}."


def _losses(changes: dict[Check, Change], old_verdicts: list[Verdict]) -> Iterator[Shift]:
    by_reason = defaultdict(list)
    for verdict in old_verdicts:
        change = changes.get(_check(verdict))
        if change and change.move == Move.LOST:
            now = change.verdict
            reason = f"Declined: {now.message}" if now.outcome in DECLINED else "No verdict now"
            by_reason[verdict.backend, reason].append(verdict)
    for (_, reason), verdicts in by_reason.items():
        verdicts.sort(key=_place)
        yield Shift(SORT_OF[Move.LOST], verdicts, None, reason, verdicts[0])


def _check(verdict: Verdict) -> Check:
    return verdict.backend, verdict.case, verdict.clause


def _all_of(cause: Cause) -> list[Verdict]:
    return [verdict for part in cause.parts for verdict in part.verdicts]


def _place(verdict: Verdict) -> tuple[object, ...]:
    return size_of(verdict.case), list(Clause).index(verdict.clause)
