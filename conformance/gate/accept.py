"""`accept`: records a run's deviations as known, in the expectations file and its lock."""

import glob
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from attn_conformance.cases.corpus import read_text
from attn_conformance.cases.selector import terms
from attn_conformance.cases.words import InputError
from attn_conformance.files import write_atomically
from attn_conformance.gate import expectations, lock
from attn_conformance.gate.expectations import Entry, parsed_case
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Clause, Kind, Outcome, Verdict
from attn_conformance.reports.results import Run

_PREAMBLE = f"""\
# Known deviations from the attention contract. Edit reasons, kinds and links freely; comments are kept.
{expectations.ACCEPTED_MARK}
format = {expectations.FORMAT}
"""
_CONVENTIONS = ("lse-plus-inf", "lse-finite", "lse-base-2", "lse-grad-dropped")


def accept(runs: list[Run], path: Path) -> str:
    """Updates both files, and says what changed."""
    if path.suffix == ".lock":
        raise InputError(f"{path}: give the expectations file; its lock is written beside it")
    for run in runs:
        _check(run)
    text = read_text(path) if path.exists() else _PREAMBLE
    entries = expectations.parse(path, text)
    locked = lock.read(lock.path_for(path)) if lock.path_for(path).exists() else []
    failures: list[tuple[BackendInfo, Verdict]] = []
    for run in runs:
        by_backend = defaultdict(list)
        for verdict in run.verdicts:
            by_backend[verdict.backend].append(verdict)
        for backend in run.header.backends:
            if verdicts := by_backend[backend.name]:
                _relock(locked, backend, verdicts, run.header.revision)
                failures += [(backend, verdict) for verdict in verdicts if verdict.outcome in BROKEN]
    whole = [run for run in runs if not run.header.filters]
    gone = {backend.library for run in whole for backend in run.header.backends if backend.library.endswith(".py")}
    present = {backend.name for run in runs for backend in run.header.backends}
    locked = [each for each in locked if each.name in present or each.library not in gone]

    stale = [entry for entry in entries if _is_stale(entry, runs, failures, locked)]
    uncovered = [(b, v) for b, v in failures if not any(e.applies_to(b) and e.covers(v) for e in entries)]
    tables = _new_tables(uncovered)
    text = _without(text, stale, entries).rstrip("\n") + "\n"
    text += "".join(f"\n[[deviation]]\n{tomlkit.dumps(table)}" for table in tables)
    expectations.parse(path, text)  # never write what could not be read back
    if path.exists() and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")
    write_atomically({path: text, lock.path_for(path): lock.text(locked)})
    return (
        f"accepted {len(failures):,} failing checks: {len(tables)} entries added, {len(stale)} removed as fixed\n"
        f"wrote {path} and {lock.path_for(path)}; commit both"
    )


def _check(run: Run) -> None:
    name = run.path or "the run"
    if run.partial:
        raise InputError(f"{name} is partial ({run.why_partial}); only a finished run can be accepted")
    for verdict in run.verdicts:
        if verdict.outcome == Outcome.ERROR:
            raise InputError(f"{name} has errors, which cannot be accepted: {verdict.backend}: {verdict.message}")
    if all(verdict.outcome in DECLINED for verdict in run.verdicts):
        raise InputError(f"{name} checked nothing, so there is nothing to accept")


def _relock(locked: list[lock.Locked], backend: BackendInfo, verdicts: list[Verdict], revision: int) -> None:
    """What this run did not cover keeps its locked outcome, so accepting a narrow run loses nothing."""
    own = next((each for each in locked if (each.name, each.arch) == (backend.name, backend.arch)), None)
    if own is None:
        locked.append(own := lock.Locked(backend.name, backend.arch, backend.library, revision))
    own.library = backend.library
    judged = {lock.case_key(verdict.case) for verdict in verdicts}
    if judged >= own.cases.keys():
        own.revision = revision
    for verdict in verdicts:
        key = lock.case_key(verdict.case)
        own.cases[key] = {**own.cases.get(key, {}), verdict.clause: lock.signature(verdict)}


def _is_stale(
    entry: Entry, runs: list[Run], failures: list[tuple[BackendInfo, Verdict]], locked: list[lock.Locked]
) -> bool:
    """An entry goes only when these runs tried it, and nothing in them or left in the lock could need it."""
    tried = any(
        verdict.backend == backend.name and verdict.outcome not in DECLINED and entry.selects(verdict)
        for run in runs
        for backend in filter(entry.applies_to, run.header.backends)
        for verdict in run.verdicts
    )
    if not tried or any(entry.applies_to(backend) and entry.covers(verdict) for backend, verdict in failures):
        return False
    anywhere = replace(entry, cases=(), versions=None)
    rerun = {
        (backend.name, backend.arch, lock.case_key(case), clause)
        for run in runs
        for backend in run.header.backends
        for case, clause in {(v.case, v.clause) for v in run.verdicts if v.backend == backend.name}
    }
    return not any(
        anywhere.covers(Verdict(each.name, "", Clause(clause), Outcome(outcome), diagnosis or None))
        for each in locked
        if anywhere.applies_to(BackendInfo(each.name, each.library, arch=each.arch))
        for key, outcomes in each.cases.items()
        for clause, (outcome, _, diagnosis) in ((c, o.partition("/")) for c, o in outcomes.items())
        if (each.name, each.arch, key, clause) not in rerun
    )


def _without(text: str, stale: list[Entry], entries: list[Entry]) -> str:
    """Drops the lines of stale entries, and keeps every comment among them."""
    lines = text.split("\n")
    starts = [int(entry.place.rpartition(":")[2]) - 1 for entry in entries]
    for entry, start, stop in reversed(list(zip(entries, starts, [*starts[1:], len(lines)], strict=False))):
        if entry in stale:
            table: Any = tomlkit.parse("\n".join(lines[start:stop]))["deviation"][0]  # type: ignore[index]
            items = [table, *(item for _, item in table.value.body)]
            comments = [item.trivia.comment for item in items if not isinstance(item, tomlkit.items.Whitespace)]
            lines[start:stop] = [*filter(None, comments)]
    return "\n".join(lines)


def _new_tables(failures: Iterable[tuple[BackendInfo, Verdict]]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for backend, verdict in failures:
        groups[backend.name, verdict.outcome, verdict.diagnosis or "", verdict.known].append(verdict)
    tables = []
    for (name, outcome, diagnosis, known), verdicts in groups.items():
        cases = {parsed_case(verdict.case) for verdict in verdicts}
        smallest = min(cases, key=lambda case: case.size)
        clauses = [str(clause) for clause in Clause if any(verdict.clause == clause for verdict in verdicts)]
        shared = frozenset.intersection(*map(terms, cases))
        # What nearly every case has says nothing, and a bare key says less than its key=value.
        dull = {"q", "kv", "h", "d", "dtype", "dv", "b", "seed", "align", "values", "prefill", "noncausal"}
        telling = {t for t in shared if t not in dull and t.partition("=")[0] not in dull - {"dtype"}}
        telling -= {term.partition("=")[0] for term in telling if "=" in term}
        said = Counter(verdict.explanation or verdict.message for verdict in verdicts).most_common(1)[0][0]
        table = {
            "backend": glob.escape(name),
            "clause": clauses[0] if len(clauses) == 1 else clauses,
            "outcome": None if outcome == Outcome.FAIL else str(outcome),
            "diagnosis": diagnosis,
            "cases": smallest.id if len(cases) == 1 else ",".join(sorted(telling)),
            "kind": str(known.kind if known else Kind.CONVENTION if diagnosis in _CONVENTIONS else Kind.BUG),
            "reason": known.reason if known else f"{said[:200] or outcome}, as on {smallest}",
        }
        tables.append({key: value for key, value in table.items() if value} | {"link": (known and known.link) or ""})
    return sorted(tables, key=lambda table: (table["backend"], str(table["clause"]), table.get("diagnosis", "")))
