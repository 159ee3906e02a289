"""Decides what is red: a verdict that is worse than what was accepted, or a run that proves too little."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from attn_conformance.cases import revisions
from attn_conformance.cases.compat import StrEnum
from attn_conformance.cases.files import read_text
from attn_conformance.cases.words import InputError
from attn_conformance.gate import coverage, expectations, lock
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Clause, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.settings import Settings

_RETURNED = DECLINED | {Outcome.PASS, Outcome.FAIL}
_FIRST_RUN = "make results with --no-known, then `attn-conformance accept RESULTS --expectations {}`"


class Status(StrEnum):
    FINE = "fine"
    KNOWN = "known"
    NEW = "new"  # a failure that was not accepted, or an error
    LOST = "lost"  # judged when accepted, and now declined or without a verdict
    FIXED = "fixed"
    PENDING = "pending"  # a difference that an upgrade of the suite can explain


@dataclass
class Ruling:
    red_statuses: frozenset[Status]
    verdicts: dict[Status, list[Verdict]] = field(default_factory=lambda: defaultdict(list))
    history: dict[Verdict, str] = field(default_factory=dict)  # what the lock says of each verdict that differs from it
    problems: list[str] = field(default_factory=list)  # these make the gate red
    refusals: list[str] = field(default_factory=list)  # these mean that the run proves nothing
    notes: list[str] = field(default_factory=list)

    @property
    def red(self) -> list[Verdict]:
        return [verdict for status in Status if status in self.red_statuses for verdict in self.verdicts[status]]

    @property
    def exit_status(self) -> int:
        return 2 if self.refusals else 1 if self.red or self.problems else 0


class Gate:
    def __init__(self, settings: Settings, exact: bool = True) -> None:
        """Without `exact` the lock is passed over: it cannot know the cases that a fuzzer will draw."""
        self.own = settings.expectations is not None and not settings.no_known
        self.entries: list[Entry] = []
        self.lock: list[lock.Locked] | None = None
        self.red_statuses = frozenset({Status.NEW, Status.LOST} | ({Status.FIXED} if settings.strict else set()))
        self._applicable: dict[BackendInfo, tuple[list[Entry], lock.Locked | None]] = {}
        if self.own:
            path = Path(settings.expectations or "")
            if not path.exists():
                raise InputError(f"{path}: no such file; to write it, {_FIRST_RUN.format(path)}")
            text = read_text(path)
            self.entries, lock_path = expectations.parse(path, text), lock.path_for(path)
            if exact and lock_path.exists():
                self.lock = lock.read(lock_path)
            elif exact and expectations.needs_lock(text):
                raise InputError(f"{lock_path} is missing; commit it beside {path.name}, or {_FIRST_RUN.format(path)}")
        elif not settings.no_known:
            self.entries = expectations.shipped()

    def _for(self, backend: BackendInfo) -> tuple[list[Entry], lock.Locked | None]:
        if backend not in self._applicable:
            # The shipped deviations are about the built-in backends, not a user's kernel of the same name.
            usable = self.own or backend.built_in
            entries = [entry for entry in self.entries if usable and entry.applies_to(backend)]
            self._applicable[backend] = entries, lock.find(self.lock or [], backend)
        return self._applicable[backend]

    def entry(self, verdict: Verdict, backend: BackendInfo) -> Entry | None:
        return next((entry for entry in self._for(backend)[0] if entry.covers(verdict)), None)

    def status(self, verdict: Verdict, backend: BackendInfo) -> Status:
        if verdict.outcome == Outcome.ERROR:
            return Status.NEW
        broken, locked = verdict.outcome in BROKEN, self._for(backend)[1]
        if self.lock is None:
            return Status.FINE if not broken else Status.KNOWN if self.entry(verdict, backend) else Status.NEW
        if locked is None:
            return Status.NEW if broken else Status.FINE
        outcomes, changed = locked.outcomes(verdict.case), _changed_since(locked)
        was = outcomes.get(verdict.clause, "").partition("/")[0]
        if verdict.outcome in DECLINED:
            return Status.LOST if was and was not in DECLINED else Status.FINE
        if not broken:
            if was not in BROKEN or was == Outcome.UNSTABLE:
                return Status.FINE
            return Status.PENDING if "budget" in changed and was == Outcome.FAIL else Status.FIXED
        verdict = self._as_accepted(verdict, backend)
        if lock.signature(verdict) == outcomes.get(verdict.clause):
            return Status.KNOWN if self.entry(verdict, backend) else Status.NEW
        # A NaN or an inexact zero has no ratio, and fails under any budget.
        by_budget = verdict.outcome == Outcome.FAIL and verdict.ratio is not None
        excused = (
            ("corpus" in changed and not outcomes)
            or ("budget" in changed and by_budget and bool(outcomes) and was in ("", Outcome.PASS))
            or ("diagnoses" in changed and was == verdict.outcome)
        )
        return Status.PENDING if excused else Status.NEW

    def was_unstable(self, verdict: Verdict, backend: BackendInfo) -> bool:
        """Whether this check is known to fail only now and then, so that one failure says nothing new."""
        locked = self._for(backend)[1]
        return locked is not None and locked.outcomes(verdict.case).get(verdict.clause) == Outcome.UNSTABLE

    def _as_accepted(self, verdict: Verdict, backend: BackendInfo) -> Verdict:
        """A check that was accepted as unstable may fail in any way, short of a crash."""
        locked = self._for(backend)[1]
        was = locked and locked.outcomes(verdict.case).get(verdict.clause)
        flaky = was == Outcome.UNSTABLE and verdict.outcome == Outcome.FAIL
        return replace(verdict, outcome=Outcome.UNSTABLE, diagnosis=None) if flaky else verdict

    def label(self, verdict: Verdict, backend: BackendInfo) -> Verdict:
        """The verdict, with the known deviation that excuses it, if one does."""
        excused = verdict.outcome in BROKEN and self.status(verdict, backend) == Status.KNOWN
        entry = self.entry(self._as_accepted(verdict, backend), backend) if excused else None
        known = entry.known if entry else None
        return verdict if known == verdict.known else replace(verdict, known=known)

    def relabel(self, run: Run) -> Run:
        backends = {backend.name: backend for backend in run.header.backends}
        return replace(run, verdicts=[self.label(verdict, backends[verdict.backend]) for verdict in run.verdicts])

    def sort(self, verdicts: Iterable[Verdict], backends: Iterable[BackendInfo], clauses: Collection[str]) -> Ruling:
        """Gives each verdict its status. `clauses` are those that were asked for; none means all."""
        ruling, infos = Ruling(self.red_statuses), {backend.name: backend for backend in backends}
        calls = defaultdict(list)
        for verdict in verdicts:
            calls[verdict.backend, verdict.case].append(verdict)
        for (name, case), given in calls.items():
            locked = self._for(infos[name])[1]
            found = [(verdict, self.status(verdict, infos[name])) for verdict in given]
            # A call that died says nothing of its other clauses, and is reported in its own right.
            died = (s != Status.KNOWN or v.outcome == Outcome.UNSTABLE for v, s in found if v.outcome not in _RETURNED)
            if locked and not any(died):
                found += _vanished(given, locked, clauses)
            for verdict, status in found:
                ruling.verdicts[status].append(verdict)
                if locked and status not in (Status.FINE, Status.KNOWN):
                    was = locked.outcomes(case).get(verdict.clause, "not run")
                    orphan = ", but no entry in the expectations covers it" if was == lock.signature(verdict) else ""
                    ruling.history[verdict] = f"when accepted: {was}{orphan}"
        return ruling

    def rule(self, run: Run, asked: Sequence[str] = ()) -> Ruling:
        """`asked` holds the names and globs that chose the run's backends, where they are known."""
        header = run.header
        ruling = self.sort(run.verdicts, header.backends, header.filters.get("clause", ()))
        remarks = [*coverage.of_run(run, ruling.verdicts[Status.NEW])]
        if self.own:
            remarks += coverage.near_misses(self.entries, header.backends, ruling.verdicts[Status.NEW])
        if self.lock is not None:
            remarks += coverage.of_lock(run, self.lock, asked)
        elif header.command == "run" and not run.partial and not header.shard:
            if self.own or (header.profile != "smoke" and not header.filters):
                weight = coverage.RED if Status.FIXED in self.red_statuses else coverage.NOTE
                remarks += [(weight, said) for said in self._fixed_entries(run)]
            if self.own and ruling.verdicts[Status.KNOWN]:
                remarks.append(
                    (coverage.NOTE, "without a lock an entry excuses every case that it selects; `accept` writes one")
                )
        for exit_status, said in remarks:
            (ruling.notes, ruling.problems, ruling.refusals)[exit_status].append(said)
        return ruling

    def _fixed_entries(self, run: Run) -> Iterator[str]:
        """Without a lock, a deviation counts as fixed when it selects checks that pass and none that fails."""
        by_backend = defaultdict(list)
        for verdict in run.verdicts:
            if verdict.outcome not in DECLINED:
                by_backend[verdict.backend].append(verdict)
        for entry in self.entries:
            ran = [b for b in run.header.backends if by_backend[b.name] and entry in self._for(b)[0]]
            selected = [verdict for backend in ran for verdict in by_backend[backend.name] if entry.selects(verdict)]
            if selected and not any(map(entry.covers, selected)) and any(v.outcome == Outcome.PASS for v in selected):
                yield f"fixed, or no longer seen: {entry.known.reason} ({entry.place})"


def _changed_since(locked: lock.Locked) -> set[str]:
    return {what for revision, whats in revisions.REVISIONS.items() if revision > locked.revision for what in whats}


def _vanished(given: list[Verdict], locked: lock.Locked, clauses: Collection[str]) -> list[tuple[Verdict, Status]]:
    """Stand-ins for the checks of one call that had a verdict when accepted, and have none now."""
    first, present, found = given[0], {verdict.clause for verdict in given}, []
    for clause, was in locked.outcomes(first.case).items():
        if clause not in present and (not clauses or clause in clauses) and was not in (*DECLINED, Outcome.UNSTABLE):
            message = "no verdict: the check did not run, or its budget is too wide to prove anything"
            verdict = Verdict(first.backend, first.case, Clause(clause), Outcome.UNSUPPORTED, message=message)
            status = Status.LOST if was == Outcome.PASS else Status.FIXED
            found.append((verdict, Status.PENDING if "budget" in _changed_since(locked) else status))
    return found
