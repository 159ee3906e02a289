"""`accept`: records a run's deviations as known, in the expectations file and its lock."""

import glob
from collections import Counter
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
from attn_conformance.reports.causes import Cause, case_of, causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Kind, Outcome
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line, plural

_CONVENTIONS = ("lse-plus-inf", "lse-finite", "lse-base-2", "lse-grad-dropped")


def accept(runs: list[Run], path: Path) -> str:
    """Updates both files, and says what changed."""
    if path.suffix == ".lock":
        raise InputError(f"{path}: give the expectations file; its lock is written beside it")
    for run in runs:
        _check(run)
    text = read_text(path) if path.exists() else editing.PREAMBLE
    lock_path = lock.path_for(path)
    entries = expectations.parse(path, text)
    locked = lock.read(lock_path) if lock_path.exists() else []
    backends = [backend for run in runs for backend in run.header.backends if not backend.absent]

    needed_before = _needed(entries, locked, backends)
    remarks = [remark for run in runs for remark in _relock(locked, run)]
    gone = [each for each in locked if each.is_gone_from([b for run in runs for b in run.header.backends])]
    remarks += [f"{each.name} is dropped from the lock: {each.library} no longer defines it" for each in gone]
    locked = [each for each in locked if each not in gone]
    stale = needed_before - _needed(entries, locked, backends)

    failures = 0
    uncovered = []
    for backend, verdicts in (pair for run in runs for pair in run.by_backend()):
        index = Index(entry for entry in entries if entry.applies_to(backend))
        broken = [verdict for verdict in verdicts if verdict.outcome in BROKEN]
        failures += len(broken)
        uncovered += [verdict for verdict in broken if not any(index.covering(verdict))]
    tables = [_table(cause) for cause in causes_of(uncovered)]
    text = editing.updated(path, text, [entry in stale for entry in entries], tables)
    expectations.parse(path, text)  # never write what could not be read back
    if path.exists() and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")
    write_atomically({path: text, lock_path: lock.text(locked)})
    changes = f"{plural(len(tables), 'entry', 'entries')} added, {len(stale)} removed as fixed"
    return "\n".join(
        [
            f"accepted {plural(failures, 'failing check')}: {changes}",
            *(one_line(f"note: {remark}") for remark in remarks),
            f"wrote {path} and {lock_path}; commit both",
        ]
    )


def _check(run: Run) -> None:
    name = run.path or "the run"
    for verdict in run.verdicts:
        if verdict.outcome == Outcome.ERROR:
            raise InputError(f"{name} has errors, which cannot be accepted: {verdict.backend}: {verdict.message}")
    if run.partial:
        raise InputError(f"{name} is partial ({run.why_partial}); only a finished run can be accepted")
    if run.header.command != "run":
        raise InputError(f"{name} holds random cases; replay its findings.txt with `run --cases`, and accept that")
    if run.header.revision != revisions.REVISION:
        raise InputError(
            f"{name} was judged at revision {run.header.revision} of the suite, and this is revision"
            f" {revisions.REVISION}; run and accept with one version"
        )
    if all(verdict.outcome in DECLINED for verdict in run.verdicts):
        raise InputError(f"{name} checked nothing, so there is nothing to accept")


def _relock(locked: list[lock.Locked], run: Run) -> list[str]:
    """What the run did not cover keeps its locked outcome, so accepting a narrow run loses nothing."""
    clauses = set(run.header.filters.get("clause") or Clause)
    remarks = []
    for backend, verdicts in (pair for pair in run.by_backend() if pair[1]):
        own = next((each for each in locked if (each.name, each.arch) == (backend.name, backend.arch)), None)
        if own is None:
            locked.append(own := lock.Locked(backend.name, backend.arch, backend.library, revisions.REVISION))
        if own.revision > revisions.REVISION:
            raise InputError(f"{own.name} was accepted with a newer suite; upgrade attn-conformance")
        judged_before = own.judged()
        ran = {lock.case_key(verdict.case): verdict.case for verdict in verdicts}
        own.library = backend.library
        own.ids = {key: case for key, case in (own.ids | ran).items() if key not in lock.corpus_ids()}
        # Cases that the corpus has retired can never run again.
        old = {key: outcomes for key, outcomes in own.cases.items() if key in own.ids or key in lock.corpus_ids()}
        own.cases = old | {key: {c: o for c, o in old.get(key, {}).items() if c not in clauses} for key in ran}
        for verdict in (verdict for verdict in verdicts if backend.is_held_to(verdict.clause)):
            own.outcomes(verdict.case)[verdict.clause] = lock.signature(verdict)
        if lost := sum(key in ran for key, _ in judged_before - own.judged()):
            remarks.append(f"{own.name}: {plural(lost, 'check')} that had a verdict before now have none")
        if gained := judged_before and allowances.gained(own.allowances, backend, verdicts):
            remarks.append(f"{own.name}: the lock now allows a wider budget, for {gained}")
        own.allowances |= (now := allowances.allowances(backend, verdicts))
        if clauses == set(Clause) and ran.keys() >= old.keys() - own.ids.keys():
            own.revision = revisions.REVISION
            own.allowances = now if ran.keys() >= old.keys() else own.allowances
        elif own.revision < revisions.REVISION:
            remarks.append(f"{own.name} stays at revision {own.revision} until a run of all its cases is accepted")
    return remarks


def _needed(entries: list[Entry], locked: list[lock.Locked], backends: list[BackendInfo]) -> set[Entry]:
    """The entries that cover a locked failure. One about other backends or versions cannot be judged, and counts."""
    needed = {entry for entry in entries if not any(map(entry.applies_to, backends))}
    for each in locked:
        index = Index(entry for entry in entries if entry.names(each.name, each.arch))
        needed.update(entry for verdict in each.failures() for entry in index.covering(verdict))
    return needed


def _table(cause: Cause) -> dict[str, Any]:
    """The entry that covers a cause."""
    first = cause.smallest
    verdicts = cause.verdicts
    outcomes = sorted({str(v.outcome) for v in verdicts})
    diagnoses = {v.diagnosis or "" for v in verdicts}
    shared = frozenset.intersection(*(terms(case_of(case)) for case in cause.cases))
    # What nearly every case has says nothing, and a bare key says less than its key=value.
    dull = {"q", "kv", "h", "d", "dtype", "dv", "b", "seed", "align", "values", "prefill", "noncausal"}
    telling = {t for t in shared if t not in dull and t.partition("=")[0] not in dull - {"dtype"}}
    telling -= {term.partition("=")[0] for term in telling if "=" in term}
    said = Counter(v.explanation or v.message for v in verdicts if not v.follows or v is first).most_common(1)[0][0]
    known = first.known
    table = {
        "backend": glob.escape(first.backend),
        "clause": [*map(str, cause.clauses)],
        "outcome": None if outcomes == [Outcome.FAIL] else outcomes,
        "diagnosis": None if "" in diagnoses else sorted(diagnoses),
        "cases": first.case if len(cause.cases) == 1 else ",".join(sorted(telling)),
        "kind": str(known.kind if known else Kind.CONVENTION if first.diagnosis in _CONVENTIONS else Kind.BUG),
        "reason": known.reason if known else f"{one_line(said)[:200] or first.outcome}, as on {first.case}",
    }
    table = {key: v[0] if isinstance(v, list) and len(v) == 1 else v for key, v in table.items() if v}
    return table | {"link": (known and known.link) or ""}
