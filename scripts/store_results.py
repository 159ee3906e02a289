"""Stores a run under docs/matrix/, labelled with today's known deviations and without local paths.

The shipped deviations are held to it from then on, as after scripts/record_seen.py.

Usage: python scripts/store_results.py NAME RESULTS...      The results are one run, or its shards.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

from attn_conformance.gate import seen
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine
from attn_conformance.settings import Settings

name, *paths = sys.argv[1:]
(run,) = combine([*map(results.read, paths)])
if run.partial:
    print(f"{name} is partial, and the page will say so: {run.why_partial}")
seen.record([run])
run = Gate(Settings()).relabel(run)
run.header = replace(run.header, backends=tuple(replace(backend, path=None) for backend in run.header.backends))
run.verdicts = [replace(v, message=re.sub(r"(?<![\w:/])(/[\w.+-]+){2,}/", "", v.message)) for v in run.verdicts]
results.write(Path("docs/matrix") / f"{name}.jsonl.xz", run)
