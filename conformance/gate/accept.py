"""`accept`: records a run's deviations as known, in the expectations file and its lock."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomlkit

from attn_conformance.cases import corpus
from attn_conformance.cases.files import read_text
from attn_conformance.cases.selector import terms
from attn_conformance.cases.words import InputError
from attn_conformance.gate import expectations, lock
from attn_conformance.gate.expectations import Entry
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.findings import case_of
from attn_conformance.reports.records import BROKEN, DECLINED, BackendInfo, Clause, Kind, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line, plural

_PREAMBLE = f"""\
# Known deviations from the attention contract. Edit reasons, kinds and links freely; comments are kept.
format = {expectations.FORMAT}
"""
_LOCKED = "locked = true  # `attn-conformance accept` keeps the exact outcomes in the .lock file beside this one\n"
_STRINGS = (r'"""(?:\\.|[^\\])*?"{3,5}', r"'{3}.*?'{3,5}", r'"(?:\\.|[^"\\])*"', r"'[^']*'")
_STRING_OR_COMMENT = re.compile("|".join([*_STRINGS, r"(#[^\n]*)"]), re.DOTALL)
_CONVENTIONS = ("lse-plus-inf", "lse-finite", "lse-base-2", "lse-grad-dropped")


def accept(runs: list[Run], path: Path) -> str:
    """Updates both files, and says what changed."""
    if path.suffix == ".lock":
        raise InputError(f"{path}: give the expectations file; its lock is written beside it")
    for run in runs:
        _check(run)
    text, lock_path = read_text(path) if path.exists() else _PREAMBLE, lock.path_for(path)
    entries = expectations.parse(path, text)
    locked = lock.read(lock_path) if lock_path.exists() else []
    backends = [backend for run in runs for backend in run.header.backends if not backend.absent]

    needed_before = _needed(entries, locked, backends)
    remarks = [remark for run in runs for remark in _relock(locked, run)]
    gone = [each for each in locked if each.is_gone_from([b for run in runs for b in run.header.backends])]
    remarks += [f"{each.name} is dropped from the lock: {each.library} no longer defines it" for each in gone]
    locked = [each for each in locked if each not in gone]
    stale = needed_before - _needed(entries, locked, backends)

    failures = [(b, v) for run in runs for b, verdicts in _by_backend(run) for v in verdicts if v.outcome in BROKEN]
    tables = _new_tables((b, v) for b, v in failures if not any(e.applies_to(b) and e.covers(v) for e in entries))
    text = _marked_as_locked(_without(text, stale, entries).rstrip("\n") + "\n")
    text += "".join(f"\n[[deviation]]\n{tomlkit.dumps(table)}" for table in tables)
    try:  # never write what could not be read back
        whole = len(expectations.parse(path, text)) == len(entries) - len(stale) + len(tables)
    except InputError:
        whole = False
    if not whole:
        raise InputError(f"{path}: cannot update this file; start each entry with a [[deviation]] line of its own")
    if path.exists() and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")
    write_atomically({path: text, lock_path: lock.text(locked)})
    changes = f"{plural(len(tables), 'entry', 'entries')} added, {len(stale)} removed as fixed"
    return "\n".join(
        [
            f"accepted {plural(len(failures), 'failing check')}: {changes}",
            *(f"note: {remark}" for remark in remarks),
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
    if run.header.revision != corpus.REVISION:
        raise InputError(
            f"{name} was judged at revision {run.header.revision} of the suite, and this is revision {corpus.REVISION};"
            " run and accept with one version"
        )
    if all(verdict.outcome in DECLINED for verdict in run.verdicts):
        raise InputError(f"{name} checked nothing, so there is nothing to accept")


def _by_backend(run: Run) -> list[tuple[BackendInfo, list[Verdict]]]:
    verdicts = defaultdict(list)
    for verdict in run.verdicts:
        verdicts[verdict.backend].append(verdict)
    return [(backend, verdicts[backend.name]) for backend in run.header.backends if backend.name in verdicts]


def _relock(locked: list[lock.Locked], run: Run) -> list[str]:
    """What the run did not cover keeps its locked outcome, so accepting a narrow run loses nothing."""
    clauses, remarks = set(run.header.filters.get("clause") or Clause), []
    for backend, verdicts in _by_backend(run):
        own = next((each for each in locked if (each.name, each.arch) == (backend.name, backend.arch)), None)
        if own is None:
            locked.append(own := lock.Locked(backend.name, backend.arch, backend.library, corpus.REVISION))
        if own.revision > corpus.REVISION:
            raise InputError(f"{own.name} was accepted with a newer suite; upgrade attn-conformance")
        judged_before, ran = own.judged(), {lock.case_key(verdict.case): verdict.case for verdict in verdicts}
        own.library = backend.library
        own.ids = {key: case for key, case in (own.ids | ran).items() if key not in lock.corpus_ids()}
        # Cases that the corpus has retired can never run again.
        old = {key: outcomes for key, outcomes in own.cases.items() if key in own.ids or key in lock.corpus_ids()}
        own.cases = old | {key: {c: o for c, o in old.get(key, {}).items() if c not in clauses} for key in ran}
        for verdict in verdicts:
            own.outcomes(verdict.case)[verdict.clause] = lock.signature(verdict)
        if lost := sum(key in ran for key, _ in judged_before - own.judged()):
            remarks.append(f"{own.name}: {plural(lost, 'check')} that had a verdict before now have none")
        if clauses == set(Clause) and ran.keys() >= old.keys() - own.ids.keys():
            own.revision = corpus.REVISION
        elif own.revision < corpus.REVISION:
            remarks.append(f"{own.name} stays at revision {own.revision} until a run of all its cases is accepted")
    return remarks


def _needed(entries: list[Entry], locked: list[lock.Locked], backends: list[BackendInfo]) -> set[Entry]:
    """The entries that cover a locked failure. One about other backends or versions cannot be judged, and counts."""
    failures = [(each, verdict) for each in locked for verdict in each.failures()]
    return {
        entry
        for entry in entries
        if not any(map(entry.applies_to, backends))
        or any(entry.names(each.name, each.arch) and entry.covers(verdict) for each, verdict in failures)
    }


def _marked_as_locked(text: str) -> str:
    if expectations.needs_lock(text):
        return text
    text = re.sub(r"(?m)^[ \t]*locked[ \t]*=[ \t]*false.*\n", "", text, count=1)
    after = re.search(r"(?m)^format[ \t]*=.*\n", text)
    return text[: after.end()] + _LOCKED + text[after.end() :] if after else f"{_LOCKED}\n{text}"


def _without(text: str, stale: set[Entry], entries: list[Entry]) -> str:
    """Drops the lines of stale entries, and keeps every comment among them."""
    lines = text.split("\n")
    starts = [entry.line - 1 for entry in entries]
    for entry, start, stop in reversed(list(zip(entries, starts, [*starts[1:], len(lines)], strict=False))):
        if entry in stale:
            while not lines[stop - 1].partition("#")[0].strip():  # these lines lead into the next entry
                stop -= 1
            comments = [*filter(None, _STRING_OR_COMMENT.findall("\n".join(lines[start:stop])))]
            gap = not comments and lines[stop : stop + 1] == [""]
            lines[start : stop + gap] = comments
    return "\n".join(lines)


def _new_tables(failures: Iterable[tuple[BackendInfo, Verdict]]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for backend, verdict in failures:
        groups[backend.name, verdict.outcome, verdict.diagnosis or "", verdict.known].append(verdict)
    tables = []
    for (name, outcome, diagnosis, known), verdicts in groups.items():
        cases = {case_of(verdict.case) for verdict in verdicts}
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
            "reason": known.reason if known else f"{one_line(said)[:200] or outcome}, as on {smallest}",
        }
        tables.append({key: value for key, value in table.items() if value} | {"link": (known and known.link) or ""})
    return sorted(tables, key=lambda table: (table["backend"], str(table["clause"]), table.get("diagnosis", "")))
