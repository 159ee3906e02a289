"""Stores a run under docs/matrix/, labelled with today's known deviations and without local paths.

It takes the place of each stored row of the same backend, version and architecture. The shipped deviations are held to
it from then on, as after scripts/record_seen.py.
"""

import argparse
import json
import lzma
import re
from dataclasses import replace
from pathlib import Path

from attn_conformance.gate import shipped
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine
from attn_conformance.reports.records import Verdict
from attn_conformance.settings import Settings

MATRIX = Path("docs/matrix")


def in_columns(record: results.Record) -> str:
    """The record's line, padded so that what a case's verdicts share always lies the same distance back.

    xz pays for each change of that distance, so the spaces make a stored run about 40% smaller.
    """
    line = results.encode(record)
    if not isinstance(record, Verdict):
        return line
    shared = json.loads(line)
    own = {name: shared.pop(name) for name in ("clause", "ratio", "seconds") if name in shared}
    left, right = (json.dumps(part, separators=(",", ":"))[1:-1] for part in (shared, own))
    return f"{{{left + ',':240}{right:28}}}\n"


def store(path: Path, run: results.Run) -> None:
    """Far smaller than `results.write` makes it, and too slow for a user's run."""
    tuned = {"id": lzma.FILTER_LZMA2, "preset": 6 | lzma.PRESET_EXTREME, "pb": 0}
    path.write_bytes(lzma.compress("".join(map(in_columns, run.records)).encode(), filters=[tuned]))


def drop_superseded(new: results.Run) -> None:
    rows = set(map(shipped.row_of, new.header.backends))
    for path in MATRIX.glob("*.jsonl.xz"):
        superseded = {b.name for b in next(results.stream(path)).backends if shipped.row_of(b) in rows}
        if not superseded:
            continue
        old = results.read(path)
        old.header = replace(old.header, backends=tuple(b for b in old.header.backends if b.name not in superseded))
        old.verdicts = [verdict for verdict in old.verdicts if verdict.backend not in superseded]
        if old.verdicts:
            store(path, old)
        else:
            path.unlink()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", help="of the stored file, without .jsonl.xz")
parser.add_argument("results", nargs="+", help="one run, or its shards")
parser.add_argument("--note", action="append", default=[], help="how the library differed from its release; repeats")
arguments = parser.parse_args()

(run,) = combine([*map(results.read, arguments.results)])
if run.partial:
    parser.error(f"the run is partial: {run.why_partial}")
shipped.record([run])
run = Gate(Settings()).relabel(run)
backends = (replace(b, path=None, warnings=(*b.warnings, *arguments.note)) for b in run.header.backends)
run.header = replace(run.header, backends=tuple(backends))
run.verdicts = [replace(v, message=re.sub(r"(?<![\w:/])(/[\w.+-]+){2,}/", "", v.message)) for v in run.verdicts]
drop_superseded(run)
store(MATRIX / f"{arguments.name}.jsonl.xz", run)
