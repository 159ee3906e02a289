"""Records what built-in backends did, which is what the shipped deviations are held to. Other rows are kept.

Usage: python scripts/record_shipped.py RESULTS...      Give several runs of one row together to allow what any showed.
"""

import sys

from attn_conformance.gate import shipped
from attn_conformance.reports import results
from attn_conformance.reports.combine import combine

for path in shipped.record(combine([*map(results.read, sys.argv[1:])])):
    print(f"wrote {path}")
