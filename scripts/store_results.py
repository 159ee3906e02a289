"""Stores a run under docs/matrix/, labelled with today's known deviations and without local paths.

It takes the place of each stored row of the same backend, version, architecture and model. The shipped deviations
are held to it from then on, as after scripts/record_shipped.py. A file that has the name already keeps its other rows,
and rows that share a file take a fraction of the room.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from attn_conformance.gate import shipped
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine
from attn_conformance.reports.records import BackendInfo, Header, Outcome, Verdict
from attn_conformance.settings import Settings

MATRIX = Path("docs/matrix")
FOLDERS = re.compile(r"((?<![\w:/])|(?<=-[IL]))(/[\w.+-]+){2,}/")  # also in a compiler's options


def row_of(backend: BackendInfo, header: Header) -> tuple[object, ...]:
    return backend.name, backend.version, backend.arch, header.model and header.model.name


def as_published(verdict: Verdict) -> Verdict:
    """Without local paths, and without the digits that the page does not show, which would be most of the file."""
    message, trial = (FOLDERS.sub("", text) for text in (verdict.message, verdict.trial))
    verdict = replace(verdict, message=message, trial=trial, seconds=0.0)
    if verdict.outcome != Outcome.PASS:
        return verdict
    ratio = verdict.ratio and round(verdict.ratio, 2)
    catches = verdict.catches and float(f"{verdict.catches:.0e}")
    measured = verdict.measured and float(f"{verdict.measured:.1e}")
    return replace(verdict, ratio=ratio, catches=catches, measured=measured)


def superseded_in(stored: Header, new: Header) -> set[str]:
    rows = {row_of(backend, new) for backend in new.backends}
    return {backend.name for backend in stored.backends if row_of(backend, stored) in rows}


def drop_superseded(new: results.Run) -> None:
    for path in MATRIX.glob("*.jsonl.xz"):
        superseded = superseded_in(next(results.stream(path)), new.header)
        if not superseded:
            continue
        old = results.read(path)
        old.header = replace(old.header, backends=tuple(b for b in old.header.backends if b.name not in superseded))
        old.verdicts = [verdict for verdict in old.verdicts if verdict.backend not in superseded]
        if old.verdicts:
            results.write(path, old, packed=True)
        else:
            path.unlink()


def occasion(header: Header) -> tuple[object, ...]:
    """What the rows of one file must share, since the page says it of each."""
    return header.selection, header.machine, header.started[:10]


def can_share(stored: Header, new: Header) -> bool:
    kept = {backend.name for backend in stored.backends} - superseded_in(stored, new)
    names = {backend.name for backend in new.backends}
    return not kept or (occasion(stored) == occasion(new) and kept.isdisjoint(names))


def joined(old: results.Run, new: results.Run) -> results.Run:
    assert old.closing and new.closing
    header = replace(old.header, backends=old.header.backends + new.header.backends)
    finished = max(old.closing.finished, new.closing.finished)
    closing = replace(old.closing, finished=finished, compiled=(old.closing.compiled + new.closing.compiled).rounded())
    return results.Run(header, old.verdicts + new.verdicts, closing, old.path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", help="of the stored file, without .jsonl.xz")
parser.add_argument("results", nargs="+", help="one run, or its shards")
parser.add_argument("--note", action="append", default=[], help="how the library differed from its release; repeats")
arguments = parser.parse_args()

(run,) = combine([*map(results.read, arguments.results)])
if not run.is_whole:
    parser.error(f"the run is partial: {run.why_not_whole}")
target = MATRIX / f"{arguments.name}.jsonl.xz"
if target.exists() and not can_share(next(results.stream(target)), run.header):
    parser.error(f"{target} holds other rows of another selection, machine or day; choose another name")
shipped.record([run])
run = Gate(Settings()).relabel(run)
backends = (replace(b, path=None, warnings=(*b.warnings, *arguments.note)) for b in run.header.backends)
run.header = replace(run.header, backends=tuple(backends))
run.verdicts = [*map(as_published, run.verdicts)]
drop_superseded(run)
if target.exists():
    run = joined(results.read(target), run)
results.write(target, run, packed=True)
