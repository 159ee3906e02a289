"""Rewrites the table in docs/budget.md of how much of the budget the published runs use."""

import re
from collections import defaultdict
from pathlib import Path

from attn_conformance.reports import results
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome

worst = defaultdict(dict)
for path in sorted(Path("docs/matrix").glob("*.jsonl.xz")):
    for backend, verdicts in results.read(path).by_backend():
        ratios = worst[backend.library]
        for verdict in verdicts:
            if verdict.outcome == Outcome.PASS and verdict.ratio:
                ratios[verdict.clause] = max(verdict.ratio, ratios.get(verdict.clause, 0))

columns = [clause for clause in Clause if any(clause in ratios for ratios in worst.values())]
rows = [["Library", *(f"`{clause}`" for clause in columns)], ["---"] * (1 + len(columns))]
for library in sorted(worst, key=str.lower):
    rows.append([library, *(f"{worst[library][c]:.2f}" if c in worst[library] else "" for c in columns)])
table = "".join(f"| {' | '.join(row)} |\n" for row in rows)

page = Path("docs/budget.md")
page.write_text(re.sub(r"(?s)(?<=<!-- ratios -->\n).*?(?=<!-- /ratios -->)", table, page.read_text()))
