"""What changed between two runs, check by check."""

from dataclasses import dataclass, field
from typing import NamedTuple

from attn_conformance.reports import allowances
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, Outcome, Reason, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line

_BAD = BROKEN | {Outcome.ERROR}
_JUDGED = BROKEN | {Outcome.PASS}


class Change(NamedTuple):
    backend: str
    case: str
    clause: Clause
    old: Verdict | None
    new: Verdict | None


@dataclass
class Diff:
    regressions: list[Change] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    lost: list[Change] = field(default_factory=list)  # judged before; now declined or missing
    unseen: list[Change] = field(default_factory=list)  # failing now, and never run before
    widened: list[str] = field(default_factory=list)  # in words, each backend whose budget has grown
    notes: list[str] = field(default_factory=list)  # why the runs may not be comparable


def _caveats(old: Run, new: Run) -> list[str]:
    notes = [f"The {name} run is partial." for name, run in (("old", old), ("new", new)) if run.partial]
    if (before := old.header.revision) != (after := new.header.revision):
        notes.append(f"The suite's revision went from {before} to {after}, so a change may not be the kernel's.")
    return notes


def compare(old: Run, new: Run) -> Diff:
    diff = Diff(widened=_widened(old, new), notes=_caveats(old, new))
    earlier = {(v.backend, v.case, v.clause): v for v in _binding(old)}
    # A right answer gets no verdict where the budget is too wide to prove anything, so a call that ran speaks for
    # every clause that was asked for. Under a clause filter such a call can leave no verdict at all.
    calls = {(v.backend, v.case) for v in old.verdicts}
    asked = old.header.filters.get("clause") or list(Clause)
    repeated = "clause" in old.header.filters and not old.partial and _selection(old) == _selection(new)
    ran_all = {backend.name for backend in old.header.backends if repeated and not backend.absent}
    for now in _binding(new):
        key = now.backend, now.case, now.clause
        was = earlier.pop(key, None)
        if was is None:
            if now.outcome in _BAD:
                tried = now.backend in ran_all or (key[:2] in calls and (now.clause in asked or now.outcome in DIED))
                tried = tried and now.clause not in SPOT_CHECKS  # these always leave a verdict where they are made
                (diff.regressions if tried else diff.unseen).append(Change(*key, None, now))
        elif now.outcome in _BAD:
            if (was.outcome, was.diagnosis) != (now.outcome, now.diagnosis):
                diff.regressions.append(Change(*key, was, now))
        elif now.outcome in DECLINED:
            if was.outcome in _JUDGED and not now.message.startswith(Reason.UNGUARDED.phrase):
                diff.lost.append(Change(*key, was, now))
        elif was.outcome in _BAD:
            diff.fixes.append(Change(*key, was, now))
    whole = not new.header.filters.get("clause")
    ran = {(v.backend, v.case) for v in new.verdicts if whole and (v.clause, v.outcome) == ("completes", "pass")}
    for key, was in earlier.items():
        if was.outcome in _JUDGED:
            mended = was.outcome in BROKEN and key[:2] in ran and was.clause not in SPOT_CHECKS
            (diff.fixes if mended else diff.lost).append(Change(*key, was, None))
    return diff


def _binding(run: Run) -> list[Verdict]:
    """Without the properties that a backend does not claim."""
    backends = {backend.name: backend for backend in run.header.backends}
    return [verdict for verdict in run.verdicts if backends[verdict.backend].is_held_to(verdict.clause)]


def _selection(run: Run) -> tuple[object, ...]:
    header = run.header
    return header.command, header.revision, header.profile, header.model, header.filters, header.shard


def _widened(old: Run, new: Run) -> list[str]:
    if old.header.revision < allowances.RECORDED_SINCE:
        return []
    before = {backend.name: allowances.allowances(backend, verdicts) for backend, verdicts in old.by_backend()}
    judged = {(v.backend, v.case, v.clause) for v in old.verdicts if v.outcome in _JUDGED}
    found = []
    for backend, verdicts in new.by_backend():
        again = (v for v in verdicts if (v.backend, v.case, v.clause) in judged)
        if backend.name in before and (gained := allowances.gained(before[backend.name], backend, again)):
            found.append(one_line(f"{backend.name} now has a wider budget, for {gained}."))
    return found
