"""Decides what is red: a verdict that is worse than what was accepted, or a run that proves too little."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from attn_conformance.cases.corpus import REVISIONS
from attn_conformance.cases.words import InputError
from attn_conformance.gate import expectations, lock
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Header, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.settings import Settings


class Status(StrEnum):
    FINE = "fine"
    KNOWN = "known"
    NEW = "new"  # a failure that was not accepted, or an error
    LOST = "lost"  # judged when accepted, and now declined
    FIXED = "fixed"
    PENDING = "pending"  # a difference that an upgrade of the suite can explain


@dataclass
class Ruling:
    red_statuses: frozenset[Status]
    verdicts: dict[Status, list[Verdict]] = field(default_factory=lambda: defaultdict(list))
    problems: list[str] = field(default_factory=list)  # these make the gate red
    refusals: list[str] = field(default_factory=list)  # these mean that the run proves nothing
    notes: list[str] = field(default_factory=list)

    @property
    def red(self) -> list[Verdict]:
        return [verdict for status in sorted(self.red_statuses) for verdict in self.verdicts[status]]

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
                raise InputError(
                    f"{path}: no such file; `attn-conformance accept RESULTS --expectations {path}` writes it"
                )
            self.entries = expectations.read(path)
            if exact and lock.path_for(path).exists():
                self.lock = lock.read(lock.path_for(path))
            elif exact and expectations.was_accepted(path):
                raise InputError(
                    f"{lock.path_for(path)} is missing; commit it beside {path.name}, or run `accept` again"
                )
        elif not settings.no_known:
            self.entries = expectations.shipped()

    def _for(self, backend: BackendInfo) -> tuple[list[Entry], lock.Locked | None]:
        if backend not in self._applicable:
            # The shipped deviations are about the built-in backends, not a user's kernel of the same name.
            usable = self.own or bool(backend.entry_point)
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
        before = locked and locked.outcome(verdict)
        was, now = (before or "").partition("/")[0], lock.signature(verdict)
        if not broken:
            if verdict.outcome in DECLINED:
                return Status.LOST if before and was not in DECLINED else Status.FINE
            return Status.FIXED if was in BROKEN and was != Outcome.UNSTABLE else Status.FINE
        if was == Outcome.UNSTABLE and verdict.outcome in (Outcome.FAIL, Outcome.UNSTABLE):
            verdict, now = replace(verdict, outcome=Outcome.UNSTABLE, diagnosis=None), was
        if now == before:
            return Status.KNOWN if self.entry(verdict, backend) else Status.NEW
        changed = {
            what for revision, whats in REVISIONS.items() if locked and revision > locked.revision for what in whats
        }
        by_budget = verdict.outcome == Outcome.FAIL and verdict.ratio is not None
        excused = (
            (not before and bool(changed))
            or ("budget" in changed and was == Outcome.PASS and by_budget)
            or ("diagnoses" in changed and was == verdict.outcome)
        )
        return Status.PENDING if excused else Status.NEW

    def label(self, verdict: Verdict, backend: BackendInfo) -> Verdict:
        """The verdict, with the known deviation that excuses it, if one does."""
        known = None
        if verdict.outcome in BROKEN and self.status(verdict, backend) == Status.KNOWN:
            entry = self.entry(verdict, backend) or self.entry(
                replace(verdict, outcome=Outcome.UNSTABLE, diagnosis=None), backend
            )
            known = entry and entry.known
        return verdict if known == verdict.known else replace(verdict, known=known)

    def relabel(self, run: Run) -> Run:
        backends = {backend.name: backend for backend in run.header.backends}
        return replace(run, verdicts=[self.label(verdict, backends[verdict.backend]) for verdict in run.verdicts])

    def rule(self, run: Run) -> Ruling:
        ruling, header = Ruling(self.red_statuses), run.header
        backends = {backend.name: backend for backend in header.backends}
        for verdict in run.verdicts:
            ruling.verdicts[self.status(verdict, backends[verdict.backend])].append(verdict)
        ruling.notes += [f"{backend.name}: {warning}" for backend in header.backends for warning in backend.warnings]
        self._check_coverage(run, ruling)
        if self.lock is not None:
            self._check_lock(header, ruling)
        elif header.command == "run" and not run.partial and not header.shard:
            if self.own or (header.profile != "smoke" and not header.filters):
                (ruling.problems if Status.FIXED in self.red_statuses else ruling.notes).extend(
                    self._fixed_entries(run)
                )
        return ruling

    def _check_coverage(self, run: Run, ruling: Ruling) -> None:
        judged = Counter(verdict.backend for verdict in run.verdicts if verdict.outcome not in DECLINED)
        errors = {verdict.backend for verdict in run.verdicts if verdict.outcome == Outcome.ERROR}
        if run.closing is None:
            ruling.refusals.append("the run is partial; finish it with --resume")
        for name, reason in (run.closing.abandoned if run.closing else {}).items():
            ran = any(v.backend == name and v.outcome in BROKEN for v in run.verdicts)
            (ruling.problems if ran and name not in errors else ruling.refusals).append(f"{name}: {reason}")
        if run.header.shard:
            return
        if not judged and run.closing is not None:
            reasons = Counter(f"{verdict.backend} {verdict.message}" for verdict in run.verdicts).most_common(3)
            why = "; ".join(reason for reason, _ in reasons) or "no selected case exercises the selected clauses"
            ruling.refusals.append(f"nothing was checked: {why}")
        elif not run.header.filters and run.header.profile and not run.partial:
            idle = (b for b in run.header.backends if not b.absent and not b.entry_point and b.name not in judged)
            ruling.refusals += [f"nothing was checked on {backend.name}: it declined every case" for backend in idle]

    def _check_lock(self, header: Header, ruling: Ruling) -> None:
        backends = {backend.name: backend for backend in header.backends}
        files = {backend.library for backend in header.backends if backend.library.endswith(".py")}
        for locked in self.lock or ():
            backend = backends.get(locked.name)
            if backend and backend.absent:
                ruling.refusals.append(f"{locked.name} was accepted, and now cannot run: {backend.absent}")
            elif backend is None and locked.library in files:
                ruling.problems.append(f"{locked.name} was accepted, and {locked.library} no longer defines it")
            elif backend and locked.revision > max(REVISIONS):
                ruling.refusals.append(f"{locked.name} was accepted with a newer suite; upgrade attn-conformance")

    def _fixed_entries(self, run: Run) -> list[str]:
        """Without a lock, a deviation counts as fixed when it selects checks that pass and none that fails."""
        by_backend, fixed = defaultdict(list), []
        for verdict in run.verdicts:
            if verdict.outcome not in DECLINED:
                by_backend[verdict.backend].append(verdict)
        for entry in self.entries:
            ran = [b for b in run.header.backends if by_backend[b.name] and entry in self._for(b)[0]]
            selected = [verdict for backend in ran for verdict in by_backend[backend.name] if entry.selects(verdict)]
            if selected and not any(map(entry.covers, selected)) and any(v.outcome == Outcome.PASS for v in selected):
                fixed.append(f"fixed, or no longer seen: {entry.known.reason} ({entry.place})")
        return fixed
