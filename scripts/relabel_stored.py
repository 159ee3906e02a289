"""Labels the runs under docs/matrix/ with today's known deviations. Run it after changing an entry's words or kind."""

from pathlib import Path

from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.settings import Settings

gate = Gate(Settings())
for path in sorted(Path("docs/matrix").glob("*.jsonl.xz")):
    run = results.read(path)
    labelled = gate.relabel(run)
    if any(new is not old for new, old in zip(labelled.verdicts, run.verdicts, strict=True)):
        results.write(path, labelled, packed=True)
        print(f"wrote {path}")
