"""What the built-in backends were seen to do, which holds the shipped deviations as a lock holds a user's own.

Each file of shipped deviations has a lock beside it, with a table for each recorded run of a backend that it names.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import expectations, lock
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports.baseline import Change, Held, Move
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.error_sizes import ErrorSize
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run


def records_of(entries: Iterable[Entry], backend: BackendInfo, case: str) -> list[lock.Locked]:
    """The runs of this release on this architecture that judged the case, at the latest revision that did."""
    found = [
        locked
        for path in {entry.path for entry in entries}
        for locked in _lock_beside(path)
        if _is_of(locked, backend) and locked.held(case)
    ]
    latest = max((locked.revision for locked in found), default=0)
    return [locked for locked in found if locked.revision == latest]


def objection(entry: Entry, verdict: Verdict, backend: BackendInfo, revision: int) -> Change | None:
    """Why the records do not let `entry` excuse a failure that it covers, or None if they do."""
    # A fault that comes and goes strikes other cases in each run. Only an entry that names `unstable` covers it.
    # Whether a spot check fails can depend on the GPU's size, which decides how keys are split.
    if verdict.outcome == Outcome.UNSTABLE or verdict.clause.declared.spot_check:
        return None
    # A kernel that gives other values from call to call passes by luck, so a recorded pass promises nothing.
    if Clause.DETERMINISTIC in entry.clauses:
        return None
    failures = _failures_under(entry, backend.name)
    # Memory that a kernel never writes holds something else in each run, which can even be the right answer.
    if any(failure.diagnosis == "uninitialised" for failure, _ in failures):
        return None
    records = [locked for locked in records_of([entry], backend, verdict.case) if locked.revision <= revision]
    changes = [locked.compare(verdict, revision) for locked in records]
    if any(change.move == Move.SAME for change in changes):
        return None
    if changes and not any(change.pending or change.move == Move.TAKEN_ON for change in changes):
        return changes[0]
    return _past_every_record(verdict, failures)


def _past_every_record(verdict: Verdict, failures: Sequence[tuple[Verdict, ErrorSize]]) -> Change | None:
    """Holds a check that no record speaks of to the worst that its entry was seen to cover, in any release."""
    dtype = case_of(verdict.case).dtype
    alike = [
        (failure, size)
        for failure, size in failures
        if failure.clause == verdict.clause and (size.ratio is None or case_of(failure.case).dtype == dtype)
    ]
    if not alike or not all(size.is_outgrown_by(verdict) for _, size in alike):
        return None
    failure, size = max(alike, key=lambda pair: (pair[1].share or 0, pair[1].ratio or 0))
    return Change(verdict, Move.GROWN, Held(failure.outcome, failure.diagnosis, size))


@cache
def _failures_under(entry: Entry, name: str) -> list[tuple[Verdict, ErrorSize]]:
    """Those of this backend, or of the others that the entry names if this one has none on record."""
    covered = [
        (locked.name, failure, size)
        for locked in _lock_beside(entry.path)
        if entry.names(locked.name, locked.arch)
        for failure, size in locked.failures()
        if entry.covers(failure)
    ]
    own = [each for each in covered if each[0] == name]
    return [(failure, size) for _, failure, size in own or covered]


@cache
def _lock_beside(path: Path) -> list[lock.Locked]:
    lock_path = lock.path_for(path)
    return lock.read(lock_path) if lock_path.exists() else []


def _is_of(locked: lock.Locked, backend: BackendInfo) -> bool:
    row = (backend.name, backend.version, backend.arch)
    return _is_of_row(locked, row, backend.underneath_release)


def _is_of_row(locked: lock.Locked, row: tuple[object, ...], underneath: str) -> bool:
    """An earlier suite did not record what lay underneath, so a record or a run may not say."""
    differs = underneath and locked.underneath and underneath != locked.underneath
    return (locked.name, locked.version, locked.arch) == row and not differs


def record(runs: Iterable[Run]) -> list[Path]:
    """Adds the runs, and returns the locks that changed. They replace each run whose cases they all ran again."""
    new = []
    for run in runs:
        if "clause" in run.header.filters:
            raise InputError(f"{run.path} left clauses out, which would be recorded as never failing")
        new += [_locked(run, backend, verdicts) for backend, verdicts in run.by_backend() if backend.built_in]
    entries = expectations.shipped()
    texts = {}
    for path in {entry.path for entry in entries}:
        own_entries = [entry for entry in entries if entry.path == path]
        added = [each for each in new if each.cases and any(e.names(each.name, each.arch) for e in own_entries)]
        if added:
            kept = [old for old in _lock_beside(path) if not _is_superseded(old, added)]
            texts[lock.path_for(path)] = lock.text(kept + added, writer="scripts/record_shipped.py")
    write_atomically(texts)
    _lock_beside.cache_clear()
    _failures_under.cache_clear()
    return sorted(texts)


def _locked(run: Run, backend: BackendInfo, verdicts: list[Verdict]) -> lock.Locked:
    """Without the cases that were declined, of which a record would say no more than its silence does."""
    verdicts = [verdict for verdict in verdicts if not verdict.clause.declared.spot_check]
    judged = {verdict.case for verdict in verdicts if verdict.outcome not in DECLINED and verdict.family != "custom"}
    if run.header.model:  # its ids are long, and lie outside the corpus, so each would be spelt out
        judged &= {verdict.case for verdict in verdicts if verdict.outcome in BROKEN}
    locked = lock.Locked(
        name=backend.name,
        arch=backend.arch,
        library=backend.library,
        version=backend.version,
        underneath=backend.underneath_release,
        revision=run.header.revision,
    )
    locked.add(backend, (verdict for verdict in verdicts if verdict.case in judged))
    return locked


def _is_superseded(old: lock.Locked, added: list[lock.Locked]) -> bool:
    row = (old.name, old.version, old.arch)
    later = [each for each in added if _is_of_row(each, row, old.underneath) and each.revision >= old.revision]
    still_asked = {key for key in old.cases if key in lock.corpus_by_key()} or old.cases.keys()
    return bool(later) and still_asked <= {key for each in later for key in each.cases}
