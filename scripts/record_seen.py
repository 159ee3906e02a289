"""Records what built-in backends did, which is what the shipped deviations are held to. Other rows are kept.

Usage: python scripts/record_seen.py RESULTS...      Give several runs of one row together to allow what any showed.
"""

import sys

from attn_conformance.gate import seen
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine

runs = combine([*map(results.read, sys.argv[1:])])
for run in runs:
    if "clause" in run.header.filters:
        sys.exit(f"{run.path} left clauses out, and they would be recorded as never failing")
seen.record(runs)
print(f"wrote {seen.PATH}, {seen.PATH.stat().st_size:,} bytes")
