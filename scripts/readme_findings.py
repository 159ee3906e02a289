"""Rewrites the README's table of findings from the published results, so that none of its figures is typed."""

import re
from pathlib import Path

from attn_conformance import Case
from attn_conformance.reports import results

# The findings to show: a public entry point, its version, and how the known deviation's reason begins.
HEADLINES = [
    ("flashinfer-paged-fa2", "0.7", "With causal masking and Sq over"),
    ("flashinfer-paged-fa2", "0.7", "With window_left and no causal"),
    ("flash-attn-2", "2.8", "With Sq > Sk, a window"),
    ("flash-attn-2", "2.8", "The LSE of a row with no keys"),
    ("torch-sdpa-cudnn", "2.11", "Backward reuses the plan"),
    ("jax-cudnn", "0.11", "A window (L, 0)"),
]

runs = [results.read(path) for path in sorted(Path("docs/matrix").glob("*.jsonl.xz"))]
rows = ["| Backend | Finding | Kind | Smallest case |", "|---|---|---|---|"]
for name, release, words in HEADLINES:
    ((run, backend),) = (
        (r, b) for r in runs for b in r.header.backends if b.name == name and (b.version or "").startswith(release)
    )
    found = [v for v in run.verdicts if v.backend == name and v.known and v.known.reason.startswith(words)]
    smallest = min(found, key=lambda verdict: Case.parse(verdict.case).size)
    rows.append(f"| `{name}` {backend.version} | {smallest.known.reason} | {smallest.known.kind} | `{smallest.case}` |")
readme = Path("README.md")
readme.write_text(
    re.sub(
        r"(<!-- findings -->\n).*?(<!-- /findings -->)",
        lambda m: m[1] + "\n".join(rows) + "\n" + m[2],
        readme.read_text(),
        flags=re.S,
    )
)
