"""Rewrites the README's table of findings from the published results and the shipped deviations."""

import re
from pathlib import Path

from attn_conformance import Case
from attn_conformance.gate import expectations
from attn_conformance.reports import results

# The findings to show: a public entry point, its version, and how the known deviation's reason begins.
HEADLINES = [
    ("vllm-fa3-varlen", "0.35", "With several queries and more keys"),
    ("ort-gqa-cuda-flash", "1.32", "When KV is split, each split"),
    ("cudnn-ragged", "1.35", "When Q is not contiguous"),
    ("flashinfer-paged-fa2", "0.7", "With window_left and no causal"),
    ("flash-attn-2", "2.8", "With Sq > Sk, a window"),
    ("flash-attn-2", "2.8", "The LSE of a row with no keys"),
    ("torch-sdpa-cudnn", "2.11", "Backward reuses the plan"),
    ("jax-cudnn", "0.11", "A window (L, 0)"),
]

headers = {path: next(results.stream(path)) for path in sorted(Path("docs/matrix").glob("*.jsonl.xz"))}
rows = ["| Backend | Finding | Kind | Smallest case |", "|---|---|---|---|"]
for name, release, words in HEADLINES:
    ((path, backend),) = (
        (p, b)
        for p, h in headers.items()
        for b in h.backends
        if b.name == name and (b.version or "").startswith(release)
    )
    run = results.read(path)
    entries = [entry for entry in expectations.shipped() if entry.applies_to(backend)]
    labels = {v: next((e.known for e in entries if e.covers(v)), None) for v in run.verdicts if v.backend == name}
    found = [verdict for verdict, known in labels.items() if known and known.reason.startswith(words)]
    smallest = min(found, key=lambda verdict: Case.parse(verdict.case).size)
    known = labels[smallest]
    link = known.link or (known.kind == "bug" and "docs/upstream.md")
    kind = f"[{known.kind}]({link})" if link else known.kind
    rows.append(f"| `{name}` {backend.version} | {known.reason} | {kind} | `{smallest.case}` |")
readme = Path("README.md")
readme.write_text(
    re.sub(
        r"(<!-- findings -->\n).*?(<!-- /findings -->)",
        lambda m: m[1] + "\n".join(rows) + "\n" + m[2],
        readme.read_text(),
        flags=re.S,
    )
)
