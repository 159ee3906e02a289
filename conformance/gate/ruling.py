"""Decides what is red: a verdict that is worse than what was accepted, or a run that proves too little.

What was accepted is one of three things. With a lock, each check is compared with the lock, and a failure that is
unchanged still needs an entry that covers it. With expectations alone, an entry excuses all that it selects. With
neither, the shipped deviations apply to the built-in backends, held to the shipped locks.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from attn_conformance.cases.compat import StrEnum
from attn_conformance.cases.files import read_text
from attn_conformance.cases.revisions import REVISION
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import coverage, expectations, lock, shipped
from attn_conformance.gate.entry_index import Index
from attn_conformance.gate.expectations import Entry
from attn_conformance.gate.model import of_model
from attn_conformance.gate.remarks import Remark, Weight
from attn_conformance.reports.baseline import FAILING, Change, Move, calls_of
from attn_conformance.reports.phases import harms_the_model
from attn_conformance.reports.records import BROKEN, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.settings import Settings

_FIRST_RUN = "make results with --no-known, then `attn-conformance accept RESULTS --expectations {}`"


class Standing(StrEnum):
    FINE = "fine"
    KNOWN = "known"
    NEW = "new"  # a failure that was not accepted, or an error
    IN_MODEL = "in model"  # a failure that a gate would let by, in the very calls of the model that was asked about
    LOST = "lost"  # judged when accepted, and now declined or without a verdict
    FIXED = "fixed"
    PENDING = "pending"  # a failure that an upgrade of the suite can explain


_RED = frozenset({Standing.NEW, Standing.IN_MODEL, Standing.LOST})
_RED_IF_STRICT = _RED | {Standing.FIXED, Standing.PENDING}


@dataclass
class Ruling:
    red_statuses: frozenset[Standing]
    verdicts: dict[Standing, list[Verdict]] = field(default_factory=lambda: defaultdict(list))
    history: dict[Verdict, str] = field(default_factory=dict)  # what was recorded of each verdict that differs from it
    problems: list[str] = field(default_factory=list)  # these make the gate red
    refusals: list[str] = field(default_factory=list)  # these mean that the run proves nothing
    notes: list[str] = field(default_factory=list)

    @property
    def red(self) -> list[Verdict]:
        return [verdict for status in Standing if status in self.red_statuses for verdict in self.verdicts[status]]

    @property
    def exit_status(self) -> int:
        if self.refusals:
            return 2
        return 1 if self.red or self.problems else 0

    def add(self, remark: Remark) -> None:
        lists = {Weight.NOTE: self.notes, Weight.RED: self.problems, Weight.NO_VERDICT: self.refusals}
        lists[remark.weight].append(remark.text)


class _Accepted(NamedTuple):
    """What applies to one backend."""

    entries: Index
    locked: lock.Locked | None


class _Decision(NamedTuple):
    status: Standing
    entry: Entry | None = None  # the one that covers the failure, if it is known
    history: str = ""


class Gate:
    def __init__(self, settings: Settings, exact: bool = True) -> None:
        """Without `exact` the lock is passed over: it cannot know the cases that a fuzzer will draw."""
        self.has_own_expectations = settings.expectations is not None and not settings.no_known
        self.entries: list[Entry] = []
        self.lock: list[lock.Locked] | None = None
        self.red_statuses = _RED_IF_STRICT if settings.strict else _RED
        self._accepted: dict[BackendInfo, _Accepted] = {}
        if self.has_own_expectations:
            self._read_expectations(Path(settings.expectations or ""), exact)
        elif not settings.no_known:
            self.entries = expectations.shipped()

    def _read_expectations(self, path: Path, exact: bool) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file; to write it, {_FIRST_RUN.format(path)}")
        text = read_text(path)
        self.entries = expectations.parse(path, text)
        lock_path = lock.path_for(path)
        if exact and lock_path.exists():
            self.lock = lock.read(lock_path)
        elif exact and expectations.needs_lock(text):
            raise InputError(f"{lock_path} is missing; commit it beside {path.name}, or {_FIRST_RUN.format(path)}")

    def _accepted_for(self, backend: BackendInfo) -> _Accepted:
        if backend not in self._accepted:
            # The shipped deviations are about the built-in backends, not a user's kernel of the same name.
            usable = self.has_own_expectations or backend.built_in
            entries = Index(entry for entry in self.entries if usable and entry.applies_to(backend))
            self._accepted[backend] = _Accepted(entries, lock.find(self.lock or [], backend))
        return self._accepted[backend]

    def entries_for(self, backend: BackendInfo) -> list[Entry]:
        """The known deviations that name this release of it, whether or not a run shows them."""
        return self._accepted_for(backend).entries.entries

    def status(self, verdict: Verdict, backend: BackendInfo, revision: int = REVISION) -> Standing:
        """`revision` is the one at which the verdict was given. The runner asks this to learn what is news."""
        return self._decide(verdict, backend, revision).status

    def label(self, verdict: Verdict, backend: BackendInfo, revision: int = REVISION) -> Verdict:
        """The verdict, with the known deviation that excuses it, if one does."""
        entry = self._decide(verdict, backend, revision).entry if verdict.outcome in BROKEN else None
        known = entry.known if entry else None
        return verdict if known == verdict.known else replace(verdict, known=known)

    def relabel(self, run: Run) -> Run:
        backends = {backend.name: backend for backend in run.header.backends}
        labelled = [self.label(verdict, backends[verdict.backend], run.header.revision) for verdict in run.verdicts]
        return replace(run, verdicts=labelled)

    def was_unstable(self, verdict: Verdict, backend: BackendInfo) -> bool:
        """Whether this check is known to fail only now and then, so that one failure says nothing new."""
        entries, locked = self._accepted_for(backend)
        if self.has_own_expectations:
            records = [locked] if locked else []
        else:
            records = shipped.records_of(entries.entries, backend, verdict.case)
        earlier = (record.held(verdict.case).get(verdict.clause) for record in records)
        return any(held is not None and held.outcome == Outcome.UNSTABLE for held in earlier)

    def _decide(self, verdict: Verdict, backend: BackendInfo, revision: int) -> _Decision:
        entries, locked = self._accepted_for(backend)
        if locked:
            return _under_lock(locked.compare(verdict, revision), entries, locked)
        if verdict.outcome not in FAILING:
            return _Decision(Standing.FINE)
        if self.lock is not None:
            # A glob in the user's command can pick up a built-in backend that came with a newer suite.
            is_older = bool(self.lock) and all(each.revision < revision for each in self.lock)
            return _Decision(Standing.PENDING if is_older and backend.built_in else Standing.NEW)
        if self.has_own_expectations:
            entry = next(entries.covering(verdict), None)
            return _Decision(Standing.KNOWN if entry else Standing.NEW, entry)
        return _under_shipped_locks(verdict, backend, entries, revision)

    def sort(
        self,
        verdicts: Iterable[Verdict],
        backends: Iterable[BackendInfo],
        clauses: Collection[str],
        revision: int = REVISION,
    ) -> Ruling:
        """Gives each verdict its status. `clauses` are those that were asked for; none means all."""
        ruling = Ruling(self.red_statuses)
        infos = {backend.name: backend for backend in backends}
        for (name, _), call in calls_of(verdicts).items():
            for verdict, decision in self._decide_call(call, infos[name], clauses, revision):
                status = Standing.IN_MODEL if self._is_let_by_in_a_model(verdict, decision) else decision.status
                ruling.verdicts[status].append(verdict)
                if decision.history:
                    ruling.history[verdict] = decision.history
        return ruling

    def _decide_call(
        self, call: list[Verdict], backend: BackendInfo, clauses: Collection[str], revision: int
    ) -> list[tuple[Verdict, _Decision]]:
        entries, locked = self._accepted_for(backend)
        if locked is None:
            return [(verdict, self._decide(verdict, backend, revision)) for verdict in call]
        changes = locked.compare_call(call, backend, revision=revision, clauses=clauses)
        return [(change.verdict, _under_lock(change, entries, locked)) for change in changes]

    def _is_let_by_in_a_model(self, verdict: Verdict, decision: _Decision) -> bool:
        """Only the user's own expectations can say that a wrong result is good enough for their model."""
        is_shipped = decision.status == Standing.KNOWN and not self.has_own_expectations
        if not is_shipped and decision.status != Standing.PENDING:
            return False
        return harms_the_model(verdict, decision.entry.known if decision.entry else None)

    def rule(self, run: Run, asked: Sequence[str] = ()) -> Ruling:
        """`asked` holds the names and globs that chose the run's backends, where they are known."""
        header = run.header
        ruling = self.sort(run.verdicts, header.backends, header.filters.get("clause", ()), header.revision)
        unexpected = ruling.verdicts[Standing.NEW]
        remarks = [*coverage.of_run(run, unexpected), *of_model(run)]
        if self.has_own_expectations:
            remarks += coverage.near_misses(self.entries, header.backends, unexpected)
        if self.lock is not None:
            remarks += coverage.of_lock(run, self.lock, asked)
        elif header.command == "run" and run.is_whole and not header.shard:
            remarks += self._of_unlocked_entries(run, ruling)
        if run.stopped_early and ruling.red:
            remarks.append(Remark(Weight.NOTE, "the run stopped at its first red case, so there may be more"))
        elif run.stopped_early:
            remarks.append(Remark(Weight.NO_VERDICT, "the run stopped early with nothing red; finish it with --resume"))
        for remark in remarks:
            ruling.add(remark)
        return ruling

    def _of_unlocked_entries(self, run: Run, ruling: Ruling) -> Iterator[Remark]:
        # A narrow run can miss every case on which a shipped deviation shows.
        is_broad = run.header.profile != "smoke" and not run.header.filters
        if self.has_own_expectations or is_broad:
            weight = Weight.RED if Standing.FIXED in self.red_statuses else Weight.NOTE
            for entry in self._fixed_entries(run):
                yield Remark(weight, f"fixed, or no longer seen: {entry.known.headline} ({entry.place})")
        if self.has_own_expectations and ruling.verdicts[Standing.KNOWN]:
            yield Remark(Weight.NOTE, "without a lock an entry excuses every case that it selects; `accept` writes one")

    def _fixed_entries(self, run: Run) -> list[Entry]:
        """Without a lock, a deviation counts as fixed when it selects checks that pass and none that fails."""
        passing: set[Entry] = set()
        needed: set[Entry] = set()
        for backend, verdicts in run.by_backend():
            entries = self._accepted_for(backend).entries
            for verdict in verdicts:
                if verdict.outcome == Outcome.PASS:
                    passing.update(entries.selecting(verdict))
                elif verdict.outcome in BROKEN:
                    needed.update(entries.covering(verdict))
        return [entry for entry in self.entries if entry in passing and entry not in needed]


def _under_lock(change: Change, entries: Index, locked: lock.Locked) -> _Decision:
    verdict = change.verdict
    if change.move == Move.SAME and verdict.outcome not in FAILING:
        return _Decision(Standing.FINE)
    history = f"when accepted: {change.was or 'no verdict'}"
    if change.move == Move.SAME:
        # `accept` may have written the entry for the one case on which a spot check was made.
        for failure in (verdict, *(twin for twin, _ in locked.twins(verdict))):
            if entry := next(entries.covering(failure), None):
                return _Decision(Standing.KNOWN, entry)
        return _Decision(Standing.NEW, history=f"{history}, but no entry in the expectations covers it")
    if change.pending:
        return _Decision(Standing.PENDING, history=history)
    if change.move == Move.GROWN:
        history = f"the error has grown; {history}"
    status = {Move.FIXED: Standing.FIXED, Move.LOST: Standing.LOST}.get(change.move, Standing.NEW)
    return _Decision(status, history=history)


def _under_shipped_locks(verdict: Verdict, backend: BackendInfo, entries: Index, revision: int) -> _Decision:
    history = ""
    for entry in entries.covering(verdict):
        objection = shipped.objection(entry, verdict, backend, revision)
        if objection is None:
            return _Decision(Standing.KNOWN, entry)
        was = objection.was or "no verdict"
        if objection.move == Move.GROWN:
            history = f"far larger than the shipped deviation that looks like it ({was}): {entry.known.headline}"
        else:
            history = f"when this release was run for the shipped deviations: {was}"
    return _Decision(Standing.NEW, history=history)
