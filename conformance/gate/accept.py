"""`accept`: records a run's deviations as known, in the expectations file and its lock."""

import glob
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attn_conformance.cases import revisions
from attn_conformance.cases.files import read_text
from attn_conformance.cases.selector import terms
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import editing, expectations, lock
from attn_conformance.gate.entry_index import Index
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports import allowances
from attn_conformance.reports.baseline import Move
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.causes import Cause, causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Kind, Known, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line, plural

_CONVENTIONS = ("lse-plus-inf", "lse-finite", "lse-base-2", "lse-grad-dropped")
# What nearly every case has says nothing of a fault.
_DULL = {"q", "kv", "h", "d", "dv", "b", "seed", "align", "values", "prefill", "noncausal"}


def accept(runs: list[Run], path: Path) -> str:
    """Updates both files, and says what changed."""
    if path.suffix == ".lock":
        raise InputError(f"{path}: give the expectations file; its lock is written beside it")
    for run in runs:
        _check(run)
    text = read_text(path) if path.exists() else editing.PREAMBLE
    entries = expectations.parse(path, text)
    lock_path = lock.path_for(path)
    locked = lock.read(lock_path) if lock_path.exists() else []
    backends = [backend for run in runs for backend in run.header.backends]
    present = [backend for backend in backends if not backend.absent]

    needed_before = _needed(entries, locked, present)
    remarks = []
    for run in runs:
        for backend, verdicts in run.by_backend():
            if verdicts:
                remarks += _relock(_table_for(locked, backend), run, backend, verdicts)
    for gone in [each for each in locked if each.is_gone_from(backends)]:
        remarks.append(f"{gone.name} is dropped from the lock: {gone.library} no longer defines it")
        locked.remove(gone)
    stale = needed_before - _needed(entries, locked, present)

    added = [_entry_for(cause) for cause in causes_of(_uncovered(runs, entries))]
    text = editing.updated(path, text, [entry in stale for entry in entries], added)
    expectations.parse(path, text)  # never write what could not be read back
    if path.exists() and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")
    write_atomically({path: text, lock_path: lock.text(locked)})

    failures = sum(verdict.outcome in BROKEN for run in runs for verdict in run.verdicts)
    changes = f"{plural(len(added), 'entry', 'entries')} added, {len(stale)} removed as fixed"
    return "\n".join(
        [
            f"accepted {plural(failures, 'failing check')}: {changes}",
            *(one_line(f"note: {remark}") for remark in remarks),
            f"wrote {path} and {lock_path}; commit both",
        ]
    )


def _uncovered(runs: list[Run], entries: list[Entry]) -> Iterator[Verdict]:
    for run in runs:
        for backend, verdicts in run.by_backend():
            index = Index(entry for entry in entries if entry.applies_to(backend))
            yield from (v for v in verdicts if v.outcome in BROKEN and not any(index.covering(v)))


def _check(run: Run) -> None:
    name = run.path or "the run"
    for verdict in run.verdicts:
        if verdict.outcome == Outcome.ERROR:
            raise InputError(f"{name} has errors, which cannot be accepted: {verdict.backend}: {verdict.message}")
    if not run.is_whole:
        raise InputError(f"{name} is partial ({run.why_not_whole}); only a finished run can be accepted")
    if run.header.command != "run":
        raise InputError(f"{name} holds random cases; replay its findings.txt with `run --cases`, and accept that")
    if run.header.revision != revisions.REVISION:
        raise InputError(
            f"{name} was judged at revision {run.header.revision} of the suite, and this is revision"
            f" {revisions.REVISION}; run and accept with one version"
        )
    if all(verdict.outcome in DECLINED for verdict in run.verdicts):
        raise InputError(f"{name} checked nothing, so there is nothing to accept")


def _table_for(locked: list[lock.Locked], backend: BackendInfo) -> lock.Locked:
    """The backend's table on its architecture, which is added if the lock has none."""
    for each in locked:
        if (each.name, each.arch) == (backend.name, backend.arch):
            if each.revision > revisions.REVISION:
                raise InputError(f"{each.name} was accepted with a newer suite; upgrade attn-conformance")
            each.library = backend.library
            return each
    locked.append(lock.Locked(revisions.REVISION, name=backend.name, arch=backend.arch, library=backend.library))
    return locked[-1]


def _relock(own: lock.Locked, run: Run, backend: BackendInfo, verdicts: list[Verdict]) -> list[str]:
    """What the run did not cover keeps its locked outcome, so accepting a narrow run loses nothing."""
    clauses = set(run.header.filters.get("clause") or Clause)
    ran = {lock.case_key(verdict.case) for verdict in verdicts}
    judged_before = own.judged()
    grown = sum(own.compare(verdict, own.revision).move == Move.GROWN for verdict in verdicts)

    # Cases that the corpus has retired can never run again.
    own.cases = {key: checks for key, checks in own.cases.items() if own.case_named(key) or key in ran}
    not_run = own.cases.keys() - ran
    standing = {
        (each.case, each.clause): own.held(each.case)[each.clause] for each in filter(own.knows_better, verdicts)
    }
    for key in ran & own.cases.keys():
        own.cases[key] = {clause: held for clause, held in own.cases[key].items() if clause not in clauses}
    own.add(backend, verdicts)
    for (case, clause), held in standing.items():
        own.held(case)[clause] = held

    remarks = []
    if lost := sum(key in ran for key, _ in judged_before - own.judged()):
        remarks.append(f"{own.name}: {plural(lost, 'check')} that had a verdict before now have none")
    if grown:
        remarks.append(f"{own.name}: the lock now allows a far larger error in {plural(grown, 'check')}")
    if gained := judged_before and allowances.gained(own.allowances, backend, verdicts):
        remarks.append(f"{own.name}: the lock now allows a wider budget, for {gained}")

    if backend.aims:
        own.declares = backend.declares
    if own.revision < revisions.REVISION:
        own.aims = {}
    if backend.aims and run.header.profile and not run.header.filters:
        own.aims[run.header.profile] = sum(family.asked for family in backend.aims)

    every_clause = clauses == set(Clause)
    used = allowances.allowances(backend, verdicts)
    own.allowances = used if every_clause and not not_run else own.allowances | used
    if every_clause and not_run <= own.ids.keys():
        own.revision = revisions.REVISION
    elif own.revision < revisions.REVISION:
        remarks.append(f"{own.name} stays at revision {own.revision} until a run of all its cases is accepted")
    return remarks


def _needed(entries: list[Entry], locked: list[lock.Locked], backends: list[BackendInfo]) -> set[Entry]:
    """The entries that cover a locked failure. One about other backends or versions cannot be judged, and counts."""
    needed = {entry for entry in entries if not any(map(entry.applies_to, backends))}
    for each in locked:
        index = Index(entry for entry in entries if entry.names(each.name, each.arch))
        needed.update(entry for verdict, _ in each.failures() for entry in index.covering(verdict))
    return needed


def _entry_for(cause: Cause) -> dict[str, Any]:
    first = cause.smallest
    outcomes = sorted({str(verdict.outcome) for verdict in cause.verdicts})
    diagnoses = {verdict.diagnosis or "" for verdict in cause.verdicts}
    known = first.known or Known(_kind(first), _reason(cause))
    entry = {
        "backend": glob.escape(first.backend),
        "clause": _one_or_list([*map(str, cause.clauses)]),
        "outcome": None if outcomes == [Outcome.FAIL] else _one_or_list(outcomes),
        "diagnosis": None if "" in diagnoses else _one_or_list(sorted(diagnoses)),
        "cases": _selector(cause),
        "kind": str(known.kind),
        "reason": known.reason,
    }
    # An empty link is written, to invite one.
    return {key: value for key, value in entry.items() if value} | {"link": known.link or ""}


def _one_or_list(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values


def _kind(verdict: Verdict) -> Kind:
    return Kind.CONVENTION if verdict.diagnosis in _CONVENTIONS else Kind.BUG


def _reason(cause: Cause) -> str:
    first = cause.smallest
    own = [verdict for verdict in cause.verdicts if not verdict.follows or verdict is first]
    commonest = Counter(verdict.explanation or verdict.message for verdict in own).most_common(1)[0][0]
    return f"{one_line(commonest)[:200] or first.outcome}, as on {first.case}"


def _selector(cause: Cause) -> str:
    """The terms that all its cases have."""
    if len(cause.cases) == 1:
        return cause.smallest.case
    shared = frozenset.intersection(*(terms(case_of(case)) for case in cause.cases))
    telling = {term for term in shared if term != "dtype" and term.partition("=")[0] not in _DULL}
    bare_keys = {term.partition("=")[0] for term in telling if "=" in term}  # which say less than their key=value
    return ",".join(sorted(telling - bare_keys))
