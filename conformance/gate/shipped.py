"""What the built-in backends were seen to do. It holds the shipped deviations as a lock holds a user's own.

The file has a line for each recorded run of a backend: its name, version and architecture, a tab, and its lock table.
"""

import json
import lzma
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from attn_conformance.cases import revisions
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import expectations, lock, upgrades
from attn_conformance.reports.clauses import SPOT_CHECKS
from attn_conformance.reports.records import DECLINED, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run

PATH = expectations.SHIPPED / "seen.xz"


def sightings(backend: BackendInfo, case: str) -> list[lock.Locked]:
    """The runs of this release on this architecture that had the case, at the latest revision that did."""
    found = [each for each in _recorded(PATH, row_of(backend)) if each.outcomes(case)]
    return [each for each in found if each.revision == max(other.revision for other in found)]


def allows(entry: expectations.Entry, verdict: Verdict, backend: BackendInfo, revision: int) -> bool:
    """False only if runs of this very release judged the check, and none of them failed in this way."""
    found = sightings(backend, verdict.case)
    # A fault that comes and goes strikes other cases in each run. Only an entry that names `unstable` covers it.
    # Whether a spot check fails can depend on the GPU's size, which decides how keys are split.
    if (
        not found
        or verdict.outcome == Outcome.UNSTABLE
        or verdict.clause in SPOT_CHECKS
        or found[0].revision > revision
    ):
        return True
    changed = revisions.changed_between(found[0].revision, revision)
    was_seen = any(
        before.get(verdict.clause) in (lock.signature(verdict), *DECLINED)
        or upgrades.explain_failure(changed, verdict, backend, before)
        for before in (each.outcomes(verdict.case) for each in found)
    )
    # Memory that a kernel never writes holds something else in each run, which can even be the right answer.
    return was_seen or any(map(entry.covers, _unwritten(PATH, row_of(backend))))


def record(runs: Iterable[Run]) -> None:
    """Adds the runs. They replace each earlier run of the same release whose cases they all ran again."""
    new: dict[str, list[lock.Locked]] = {}
    for run in runs:
        if "clause" in run.header.filters:
            raise InputError(f"{run.path} left clauses out, which would be recorded as never failing")
        for backend, verdicts in run.by_backend():
            locked = lock.Locked(backend.name, backend.arch, backend.library, run.header.revision)
            for verdict in verdicts:
                if (key := lock.case_key(verdict.case)) in lock.corpus_ids() and verdict.clause not in SPOT_CHECKS:
                    locked.cases.setdefault(key, {})[verdict.clause] = lock.signature(verdict)
            if backend.built_in and locked.cases:
                new.setdefault(row_of(backend), []).append(locked)
    lines = {line for line in _lines(PATH) if line.partition("\t")[0] not in new}
    for row, added in new.items():
        kept = [
            old
            for old in _recorded(PATH, row)
            if old.cases.keys() - {key for each in added if each.revision >= old.revision for key in each.cases}
        ]
        lines |= {f"{row}\t{json.dumps(lock.table(each))}" for each in kept + added}
    PATH.write_bytes(lzma.compress("\n".join(sorted(lines)).encode(), preset=6 | lzma.PRESET_EXTREME))
    _lines.cache_clear()
    _recorded.cache_clear()
    _unwritten.cache_clear()


def row_of(backend: BackendInfo) -> str:
    return f"{backend.name} {backend.version} {backend.arch}"


@cache
def _lines(path: Path) -> list[str]:
    return lzma.decompress(path.read_bytes()).decode().splitlines()


@cache
def _recorded(path: Path, row: str) -> list[lock.Locked]:
    return [lock.from_table(json.loads(line[len(row) :])) for line in _lines(path) if line.startswith(f"{row}\t")]


@cache
def _unwritten(path: Path, row: str) -> list[Verdict]:
    return [v for each in _recorded(path, row) for v in each.failures() if v.diagnosis == "uninitialised"]
