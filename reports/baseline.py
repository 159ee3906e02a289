"""The one answer to "did this check get worse?". The gate, the shipped deviations, `diff` and the page all ask here.

A *baseline* is what one backend's checks gave earlier: in a user's lock, in a shipped lock, or in another run.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from attn_conformance.cases.compat import StrEnum
from attn_conformance.reports import allowances
from attn_conformance.reports.case_ids import corpus_ids
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.error_sizes import ErrorSize
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, BackendInfo, Outcome, Reason, Verdict

FAILING = BROKEN | {Outcome.ERROR}


class Held(NamedTuple):
    """What a baseline holds for one check."""

    outcome: Outcome
    diagnosis: str | None = None
    size: ErrorSize = ErrorSize()

    @classmethod
    def of(cls, verdict: Verdict) -> "Held":
        return cls(verdict.outcome, verdict.diagnosis, ErrorSize.of(verdict))

    @property
    def signature(self) -> str:
        return f"{self.outcome}/{self.diagnosis}" if self.diagnosis else str(self.outcome)

    def __str__(self) -> str:
        return f"{self.signature}, {self.size}" if self.size.is_known else self.signature


class Move(StrEnum):
    """How a check differs from its baseline."""

    SAME = "same"  # or different in a way that says nothing of the kernel
    FIXED = "fixed"
    REGRESSED = "regressed"  # it fails, and did not when the case was run
    GROWN = "grown"  # it failed before, and its error is now far larger
    ALTERED = "altered"  # it failed before, with another outcome or diagnosis
    TAKEN_ON = "taken on"  # it was declined, and now fails
    UNSEEN = "unseen"  # it fails, and was never run
    LOST = "lost"  # it was judged, and now is not


class Change(NamedTuple):
    verdict: Verdict  # today's; a stand-in if the check has none
    move: Move
    was: Held | None
    pending: bool = False  # a newer suite can explain it, with the kernel unchanged


@dataclass
class Baseline:
    revision: int
    cases: dict[str, dict[Clause, Held]] = field(default_factory=dict)  # by `key`
    allowances: set[str] = field(default_factory=set)
    clauses: Collection[str] = ()  # those that were asked for; none means all
    ran_every_case: bool = False  # under a filter on clauses, a case can run and leave no verdict

    def key(self, case: str) -> str:
        return case

    def case_named(self, key: str) -> str | None:
        """The id behind a key, if it can be found."""
        return key

    def held(self, case: str) -> dict[Clause, Held]:
        return self.cases.get(self.key(case), {})

    def add(self, backend: BackendInfo, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            entries = self.cases.setdefault(self.key(verdict.case), {})
            if is_worth_holding(verdict, backend):
                entries[verdict.clause] = Held.of(verdict)

    def failures(self) -> Iterator[tuple[Verdict, ErrorSize]]:
        """Each as a verdict with no backend and no message."""
        for key, entries in self.cases.items():
            for clause, entry in entries.items():
                if entry.outcome in BROKEN and (case := self.case_named(key)):
                    yield Verdict("", case, clause, entry.outcome, entry.diagnosis), entry.size

    def twins(self, verdict: Verdict) -> list[tuple[Verdict, ErrorSize]]:
        """The same failure on other cases, for a spot check whose entry on this case cannot speak against it.

        Which cases get a spot check depends on how they were chosen, so it may never have been made on this one.
        """
        was = self.held(verdict.case).get(verdict.clause)
        if was and was.outcome not in DECLINED and not verdict.clause.declared.passes_by_luck:
            return []
        return self._spot_failures.get((verdict.clause, verdict.outcome, verdict.diagnosis), [])

    @cached_property
    def _spot_failures(self) -> dict[tuple[object, ...], list[tuple[Verdict, ErrorSize]]]:
        found: dict[tuple[object, ...], list[tuple[Verdict, ErrorSize]]] = {}
        for failure, size in self.failures():
            if failure.clause.declared.spot_check:
                found.setdefault((failure.clause, failure.outcome, failure.diagnosis), []).append((failure, size))
        return found

    def compare(self, verdict: Verdict, revision: int) -> Change:
        """`revision` is the one at which the verdict was given."""
        was = self.held(verdict.case).get(verdict.clause)
        if verdict.outcome not in FAILING:
            return Change(verdict, self._move_of_no_failure(verdict, was, revision), was)
        move = self._move_of_failure(verdict, was)
        pending = self.revision < revision and _an_upgrade_explains(verdict, move, was)
        return Change(verdict, move, was, pending)

    def _move_of_failure(self, verdict: Verdict, was: Held | None) -> Move:
        if twins := self.twins(verdict):
            outgrown = all(size.is_outgrown_by(verdict) for _, size in twins)
            return Move.GROWN if outgrown else Move.SAME
        if was is None:
            return Move.REGRESSED if self._ran(verdict) else Move.UNSEEN
        if was.outcome in DECLINED:
            return Move.TAKEN_ON
        if was.outcome not in FAILING:
            return Move.REGRESSED
        if was.outcome != verdict.outcome:
            return Move.ALTERED
        if was.size.is_outgrown_by(verdict):
            return Move.GROWN
        return Move.SAME if was.diagnosis == verdict.diagnosis else Move.ALTERED

    def _ran(self, verdict: Verdict) -> bool:
        """Whether a check with no entry was made all the same. A right answer that proved nothing left none."""
        if verdict.clause.declared.spot_check:
            return False
        asked = not self.clauses or verdict.clause in self.clauses or verdict.outcome in DIED
        return self.ran_every_case or (asked and self.key(verdict.case) in self.cases)

    def knows_better(self, verdict: Verdict) -> bool:
        """Whether it holds a failure that the verdict's check could not have shown."""
        return False

    def _move_of_no_failure(self, verdict: Verdict, was: Held | None, revision: int) -> Move:
        if was is None or was.outcome in DECLINED or self.knows_better(verdict):
            return Move.SAME
        if verdict.outcome == Outcome.VARIES:  # the claim was dropped
            return Move.LOST if was.outcome == Outcome.PASS else Move.SAME
        if verdict.outcome in DECLINED:
            # A guard is left off after another case has overrun it, which that case reports.
            excused = verdict.reason == Reason.UNGUARDED or was.outcome == Outcome.ERROR
            return Move.SAME if excused else Move.LOST
        if was.outcome in FAILING:
            by_luck = was.outcome == Outcome.UNSTABLE or verdict.clause.declared.passes_by_luck
            return Move.SAME if by_luck else Move.FIXED
        # What can be judged depends on the suite and on the kernel's allowances, which are compared apart.
        lost = verdict.outcome == Outcome.UNJUDGED and self.revision >= revision
        return Move.LOST if lost else Move.SAME

    def compare_call(
        self, call: Sequence[Verdict], backend: BackendInfo, *, revision: int, clauses: Collection[str] = ()
    ) -> list[Change]:
        """All of a backend's verdicts on one case, and the checks that have lost theirs. `clauses` were asked for."""
        changes = [self.compare(verdict, revision) for verdict in call]
        if any(map(_cuts_the_call_short, changes)):
            return changes
        changes += [self.compare(stand_in, revision) for stand_in in self._stand_ins(call, clauses)]
        if self.revision < allowances.RECORDED_SINCE and _has_own_allowances(backend, call):
            # This baseline cannot say whether they are new, except by the verdicts that a wider budget costs.
            return [_with_lost_verdict(change) for change in changes]
        return changes

    def _stand_ins(self, call: Sequence[Verdict], clauses: Collection[str]) -> Iterator[Verdict]:
        """For each check that has an entry and no verdict. One decline speaks for a call that has nothing else."""
        first = call[0]
        present = {verdict.clause for verdict in call}
        declined = all(verdict.outcome in DECLINED for verdict in call)
        for clause in self.held(first.case):
            if clause in present or clause.declared.spot_check or (clauses and clause not in clauses):
                continue
            yield Verdict(
                first.backend,
                first.case,
                clause,
                first.outcome if declined else Outcome.UNJUDGED,
                family=first.family,
                message=first.message if declined else "no verdict: the check did not run, or could prove nothing",
            )

    def wider_budget(self, backend: BackendInfo, verdicts: Iterable[Verdict]) -> str:
        """In words, the allowances that the backend has gained on checks that this baseline holds; or empty."""
        held = (verdict for verdict in verdicts if self._was_judged(verdict))
        return allowances.gained(self.allowances, backend, held)

    def _was_judged(self, verdict: Verdict) -> bool:
        was = self.held(verdict.case).get(verdict.clause)
        return was is not None and was.outcome not in DECLINED


def is_worth_holding(verdict: Verdict, backend: BackendInfo) -> bool:
    """A check that could not be judged promises nothing. A property that is not claimed counts only if it broke."""
    if verdict.outcome in BROKEN:
        return True
    return backend.is_held_to(verdict.clause) and verdict.outcome != Outcome.UNJUDGED


def _an_upgrade_explains(verdict: Verdict, move: Move, was: Held | None) -> bool:
    if move in (Move.SAME, Move.GROWN):
        return False
    if was is None:
        # No upgrade adds a case that the user named, though it can add a check to one.
        return move == Move.REGRESSED or verdict.clause.declared.spot_check or was_chosen_by_the_suite(verdict)
    # Every revision can tell a NaN, so a failure that has become one is not the same failure.
    return was.outcome == verdict.outcome and verdict.diagnosis != "nan"


def was_chosen_by_the_suite(verdict: Verdict) -> bool:
    return verdict.family not in ("", "custom") or verdict.case in corpus_ids()


def _cuts_the_call_short(change: Change) -> bool:
    """A call that died is reported in its own right, and says nothing of its other clauses."""
    outcome = change.verdict.outcome
    return outcome == Outcome.UNSTABLE or (outcome in (*DIED, Outcome.ERROR) and change.move != Move.SAME)


def _has_own_allowances(backend: BackendInfo, call: Sequence[Verdict]) -> bool:
    return not backend.built_in and bool(allowances.allowances(backend, call))


def _with_lost_verdict(change: Change) -> Change:
    passed = change.was is not None and change.was.outcome == Outcome.PASS
    return change._replace(move=Move.LOST) if passed and change.verdict.outcome == Outcome.UNJUDGED else change


def calls_of(verdicts: Iterable[Verdict]) -> dict[tuple[str, str], list[Verdict]]:
    """The verdicts by backend and case."""
    calls: dict[tuple[str, str], list[Verdict]] = {}
    for verdict in verdicts:
        calls.setdefault((verdict.backend, verdict.case), []).append(verdict)
    return calls
