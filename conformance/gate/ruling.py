"""Decides what is red: a verdict that is worse than what was accepted, or a run that proves too little."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from attn_conformance.cases import revisions
from attn_conformance.cases.compat import StrEnum
from attn_conformance.cases.files import read_text
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import coverage, expectations, lock, shipped, upgrades
from attn_conformance.gate.entry_index import Index
from attn_conformance.gate.expectations import Entry
from attn_conformance.gate.model import of_model
from attn_conformance.reports.allowances import RECORDED_SINCE, allowances
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Outcome, Reason, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.settings import Settings

_RETURNED = DECLINED | {Outcome.PASS, Outcome.FAIL, Outcome.VARIES}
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
        self._applicable: dict[BackendInfo, tuple[Index, lock.Locked | None]] = {}
        if self.own:
            path = Path(settings.expectations or "")
            if not path.exists():
                raise InputError(f"{path}: no such file; to write it, {_FIRST_RUN.format(path)}")
            text = read_text(path)
            self.entries = expectations.parse(path, text)
            lock_path = lock.path_for(path)
            if exact and lock_path.exists():
                self.lock = lock.read(lock_path)
            elif exact and expectations.needs_lock(text):
                raise InputError(f"{lock_path} is missing; commit it beside {path.name}, or {_FIRST_RUN.format(path)}")
        elif not settings.no_known:
            self.entries = expectations.shipped()

    def _for(self, backend: BackendInfo) -> tuple[Index, lock.Locked | None]:
        if backend not in self._applicable:
            # The shipped deviations are about the built-in backends, not a user's kernel of the same name.
            usable = self.own or backend.built_in
            entries = Index(entry for entry in self.entries if usable and entry.applies_to(backend))
            self._applicable[backend] = entries, lock.find(self.lock or [], backend)
        return self._applicable[backend]

    def _entry(self, verdict: Verdict, backend: BackendInfo) -> Entry | None:
        entries, locked = self._for(backend)
        twin = locked and locked.twin(verdict)
        return next((entry for each in (verdict, twin) if each for entry in entries.covering(each)), None)

    def status(self, verdict: Verdict, backend: BackendInfo, revision: int = revisions.REVISION) -> Status:
        """`revision` is the one at which the verdict was given."""
        bad = verdict.outcome in (*BROKEN, Outcome.ERROR)
        locked = self._for(backend)[1]
        if locked is None:
            if not bad:
                return Status.FINE
            if self.lock and upgrades.explain_backend(backend, max(each.revision for each in self.lock)):
                return Status.PENDING
            entry = self._entry(verdict, backend) if self.lock is None else None
            known = entry and (self.own or shipped.allows(entry, verdict, backend, revision))
            return Status.KNOWN if known else Status.NEW
        before = locked.outcomes(verdict.case)
        changed = revisions.changed_between(locked.revision, revision)
        was = before.get(verdict.clause, "").partition("/")[0]
        if verdict.outcome == Outcome.VARIES:  # the lock holds a property only while it is claimed
            return Status.LOST if was == Outcome.PASS else Status.FINE
        if verdict.outcome in DECLINED:
            if not was or was in DECLINED or verdict.message.startswith(Reason.UNGUARDED.phrase):
                return Status.FINE
            return Status.PENDING if upgrades.explain_decline(changed, verdict, backend) else Status.LOST
        if not bad:
            if was not in BROKEN or was == Outcome.UNSTABLE or verdict.clause == Clause.DETERMINISTIC:
                return Status.FINE
            return Status.PENDING if "budget" in changed and was == Outcome.FAIL else Status.FIXED
        if lock.signature(verdict) == before.get(verdict.clause) or locked.twin(verdict):
            return Status.KNOWN if self._entry(verdict, backend) else Status.NEW
        return Status.PENDING if upgrades.explain_failure(changed, verdict, backend, before) else Status.NEW

    def was_unstable(self, verdict: Verdict, backend: BackendInfo) -> bool:
        """Whether this check is known to fail only now and then, so that one failure says nothing new."""
        return Outcome.UNSTABLE in self._earlier(verdict, backend)

    def _earlier(self, verdict: Verdict, backend: BackendInfo) -> list[str]:
        """What the check gave when it was accepted or, under the shipped deviations, when its release was run."""
        entries, locked = self._for(backend)
        records = (
            [locked] if locked else [] if self.own or not entries.entries else shipped.sightings(backend, verdict.case)
        )
        return [each.outcomes(verdict.case).get(verdict.clause, "no verdict") for each in records]

    def label(self, verdict: Verdict, backend: BackendInfo, revision: int = revisions.REVISION) -> Verdict:
        """The verdict, with the known deviation that excuses it, if one does."""
        excused = verdict.outcome in BROKEN and self.status(verdict, backend, revision) == Status.KNOWN
        entry = self._entry(verdict, backend) if excused else None
        known = entry.known if entry else None
        return verdict if known == verdict.known else replace(verdict, known=known)

    def relabel(self, run: Run) -> Run:
        backends = {backend.name: backend for backend in run.header.backends}
        revision = run.header.revision
        return replace(run, verdicts=[self.label(v, backends[v.backend], revision) for v in run.verdicts])

    def sort(
        self,
        verdicts: Iterable[Verdict],
        backends: Iterable[BackendInfo],
        clauses: Collection[str],
        revision: int = revisions.REVISION,
    ) -> Ruling:
        """Gives each verdict its status. `clauses` are those that were asked for; none means all."""
        ruling = Ruling(self.red_statuses)
        infos = {backend.name: backend for backend in backends}
        calls = defaultdict(list)
        for verdict in verdicts:
            calls[verdict.backend, verdict.case].append(verdict)
        for (name, _), given in calls.items():
            backend = infos[name]
            found = [(verdict, self.status(verdict, backend, revision)) for verdict in given]
            # A call that died says nothing of its other clauses, and is reported in its own right.
            died = (s != Status.KNOWN or v.outcome == Outcome.UNSTABLE for v, s in found if v.outcome not in _RETURNED)
            if (locked := self._for(backend)[1]) and not any(died):
                found += _vanished(given, backend, locked, clauses, revision)
            for verdict, status in found:
                ruling.verdicts[status].append(verdict)
                if status not in (Status.FINE, Status.KNOWN) and (history := self._history(verdict, backend)):
                    ruling.history[verdict] = history
        return ruling

    def _history(self, verdict: Verdict, backend: BackendInfo) -> str:
        was = " or ".join(sorted(set(self._earlier(verdict, backend))))
        if not was:
            return ""
        if not self.own:
            return f"when this release was run for the shipped deviations: {was}"
        orphan = ", but no entry in the expectations covers it" if was == lock.signature(verdict) else ""
        return f"when accepted: {was}{orphan}"

    def rule(self, run: Run, asked: Sequence[str] = ()) -> Ruling:
        """`asked` holds the names and globs that chose the run's backends, where they are known."""
        header = run.header
        ruling = self.sort(run.verdicts, header.backends, header.filters.get("clause", ()), header.revision)
        remarks = [*coverage.of_run(run, ruling.verdicts[Status.NEW]), *of_model(run)]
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
        passing = set[Entry]()
        needed = set[Entry]()
        for backend, verdicts in run.by_backend():
            entries = self._for(backend)[0]
            for verdict in verdicts:
                if verdict.outcome == Outcome.PASS:
                    passing.update(entries.selecting(verdict))
                elif verdict.outcome in BROKEN:
                    needed.update(entries.covering(verdict))
        for entry in filter((passing - needed).__contains__, self.entries):
            yield f"fixed, or no longer seen: {entry.known.reason} ({entry.place})"


def _vanished(
    given: list[Verdict], backend: BackendInfo, locked: lock.Locked, clauses: Collection[str], revision: int
) -> Iterator[tuple[Verdict, Status]]:
    """Stand-ins for the checks of one call that had a verdict when accepted, and have none now."""
    case = given[0].case
    present = {verdict.clause for verdict in given}
    # A lock too old to hold allowances can still show a new one, by the verdicts that the wider budget costs.
    widened = locked.revision < RECORDED_SINCE and not backend.built_in and allowances(backend, given)
    excused = "budget" in revisions.changed_between(locked.revision, revision) and not widened
    for clause, was in locked.outcomes(case).items():
        if clause in SPOT_CHECKS:  # which cases get them depends on how the cases were chosen
            continue
        if clause not in present and (not clauses or clause in clauses) and was not in (*DECLINED, Outcome.UNSTABLE):
            message = "no verdict: the check did not run, or its budget is too wide to prove anything"
            verdict = Verdict(backend.name, case, Clause(clause), Outcome.UNSUPPORTED, message=message)
            yield verdict, Status.PENDING if excused else Status.LOST if was == Outcome.PASS else Status.FIXED
