"""What changed between two runs, check by check. The older run is the baseline."""

from dataclasses import dataclass, field

from attn_conformance.reports import allowances
from attn_conformance.reports.baseline import (
    Baseline,
    Change,
    Held,
    Move,
    calls_of,
    is_worth_holding,
    was_chosen_by_the_suite,
)
from attn_conformance.reports.case_ids import corpus_ids
from attn_conformance.reports.records import BROKEN, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line

# A failure on a case that the older run never had is listed, and says nothing of the change.
_WORSE = frozenset(Move) - {Move.SAME, Move.FIXED, Move.UNSEEN}


@dataclass
class Diff:
    changes: list[Change] = field(default_factory=list)  # without those that stayed the same
    widened: list[str] = field(default_factory=list)  # in words, each backend whose budget has grown
    notes: list[str] = field(default_factory=list)  # why the runs may not be comparable

    @property
    def is_worse(self) -> bool:
        return bool(self.widened) or any(change.move in _WORSE and not change.pending for change in self.changes)


def compare(old: Run, new: Run) -> Diff:
    diff = Diff(notes=_caveats(old, new))
    earlier = {backend.name: (backend, verdicts) for backend, verdicts in old.by_backend()}
    asked = new.header.filters.get("clause", ())
    for backend, verdicts in new.by_backend():
        before = earlier.get(backend.name)
        baseline = _baseline(old, new, *before) if before else Baseline(new.header.revision)
        for call in calls_of(verdicts).values():
            changes = baseline.compare_call(call, backend, revision=new.header.revision, clauses=asked)
            diff.changes += [change for change in changes if change.move != Move.SAME]
        gained = baseline.wider_budget(backend, verdicts)
        if gained and baseline.revision >= allowances.RECORDED_SINCE:
            diff.widened.append(one_line(f"{backend.name} now has a wider budget, for {gained}."))
    if not new.stopped_early:
        diff.changes += _not_run_again(old, new)
    return diff


def _baseline(old: Run, new: Run, backend: BackendInfo, verdicts: list[Verdict]) -> Baseline:
    clauses = old.header.filters.get("clause", ())
    baseline = Baseline(
        old.header.revision,
        allowances=allowances.allowances(backend, verdicts),
        clauses=clauses,
        ran_every_case=bool(clauses) and old.is_whole and old.header.selection == new.header.selection,
    )
    baseline.add(backend, verdicts)
    return baseline


def _not_run_again(old: Run, new: Run) -> list[Change]:
    """The judged checks whose case or clause the new run left out. A gate notes the like, since it may run less."""
    calls = {(verdict.backend, verdict.case) for verdict in new.verdicts}
    asked = new.header.filters.get("clause", ())
    backends = {backend.name: backend for backend in old.header.backends}
    lost = []
    for was in old.verdicts:
        judged = was.outcome in (*BROKEN, Outcome.PASS) and is_worth_holding(was, backends[was.backend])
        if not judged or ((was.backend, was.case) in calls and (not asked or was.clause in asked)):
            continue
        if old.header.revision < new.header.revision and _is_retired(was):
            continue
        stand_in = Verdict(was.backend, was.case, was.clause, Outcome.UNJUDGED, family=was.family)
        lost.append(Change(stand_in, Move.LOST, Held.of(was)))
    return lost


def _is_retired(verdict: Verdict) -> bool:
    """Whether an older suite chose the case, and today's corpus does not have it."""
    return was_chosen_by_the_suite(verdict) and verdict.case not in corpus_ids()


def _caveats(old: Run, new: Run) -> list[str]:
    notes = [f"The {name} run is partial." for name, run in (("old", old), ("new", new)) if not run.is_whole]
    before = old.header.revision
    after = new.header.revision
    if before != after:
        notes.append(f"The suite's revision went from {before} to {after}, so a change may not be the kernel's.")
    return notes
