"""A ruling in words: for the terminal, and as a Markdown summary."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from attn_conformance.gate.coverage import is_miswired
from attn_conformance.gate.ruling import Ruling, Status
from attn_conformance.reports.findings import size_of
from attn_conformance.reports.records import DECLINED, BackendInfo, Header, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.text import one_line, plural

MAX_GROUPS = 25
_HEADINGS = {
    Status.NEW: "Not expected",
    Status.LOST: "Judged when accepted, and not now",
    Status.FIXED: "Fixed since they were accepted (run `accept` to record that)",
    Status.PENDING: "Found by a newer suite than the one accepted with (not red until you `accept`)",
}
_MASK_LEGEND = "# attended as asked   + attended, not asked   - asked, not attended   ? not finite"


def replay(verdict: Verdict, backend: BackendInfo) -> str:
    """The command that runs one case again."""
    source = backend.name
    if backend.library.endswith(".py") and backend.path:
        path = Path(backend.path)
        source = f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{backend.name}"
    return shlex.join(["attn-conformance", "run", "--backend", source, "--case", verdict.case])


def describe(verdict: Verdict, backend: BackendInfo, history: str | None = None) -> str:
    lines = [f"{verdict.backend}: `{verdict.clause}` {verdict.outcome} on {verdict.case}"]
    if verdict.message:
        lines.append(f"  {one_line(verdict.message)}")
    if verdict.diagnosis:
        follows = f"; follows from `{verdict.follows}`" if verdict.follows else ""
        lines.append(f"  diagnosis: {verdict.explanation} [{verdict.diagnosis}]{follows}")
    if history:
        lines.append(f"  {history}")
    if verdict.known:
        lines.append(f"  known {verdict.known.kind}: {verdict.known.reason}")
    if verdict.picture and verdict.picture.kind == "mask":
        lines += [
            f"  {verdict.picture.caption}",
            *(f"    {row}" for row in verdict.picture.rows),
            f"    {_MASK_LEGEND}",
        ]
    return "\n".join([*lines, f"  replay: {replay(verdict, backend)}"])


def groups(verdicts: Iterable[Verdict]) -> list[list[Verdict]]:
    """Verdicts with one cause, the smallest case first. Causes come before their consequences."""
    found = defaultdict(list)
    for verdict in verdicts:
        cause = verdict.diagnosis or re.sub(r"[\d.]+", "", verdict.message)[:80]
        clause = "" if verdict.outcome in DECLINED else verdict.clause
        found[verdict.backend, clause, verdict.outcome, cause].append(verdict)
    ordered = [sorted(group, key=lambda verdict: size_of(verdict.case)) for group in found.values()]
    return sorted(ordered, key=lambda group: (all(verdict.follows for verdict in group), group[0].backend))


def findings(verdicts: list[Verdict], ruling: Ruling, header: Header) -> str:
    backends = {backend.name: backend for backend in header.backends}
    found, texts = groups(v for v in verdicts if not is_miswired(v, backends[v.backend])), []
    for group in found[:MAX_GROUPS]:
        others = len({verdict.case for verdict in group}) - 1
        more = f"\n  and {plural(others, 'more case')}" if others else ""
        texts.append(describe(group[0], backends[group[0].backend], ruling.history.get(group[0])) + more)
    if len(found) > MAX_GROUPS:
        texts.append(f"and {len(found) - MAX_GROUPS} more kinds; index.html has them all")
    return "\n\n".join(texts)


def verdict_line(ruling: Ruling) -> str:
    fine = ruling.verdicts[Status.FINE]
    passed = sum(verdict.outcome == Outcome.PASS for verdict in fine)
    counts = {"pass": passed, "declined": len(fine) - passed}
    counts |= {str(status): len(ruling.verdicts[status]) for status in Status if status != Status.FINE}
    counts["error"] = sum(verdict.outcome == Outcome.ERROR for verdict in ruling.verdicts[Status.NEW])
    counts["new"] -= counts["error"]
    word = ("GREEN", "RED", "NO VERDICT")[ruling.exit_status]
    return f"{word}: {', '.join(f'{count:,} {name}' for name, count in counts.items() if count) or 'no checks'}"


def text(ruling: Ruling, header: Header, *, details: bool = True) -> str:
    sections = [
        f"{heading}:\n\n{found}"
        for status, heading in _HEADINGS.items()
        if (details or status not in ruling.red_statuses)
        and (found := findings(ruling.verdicts[status], ruling, header))
    ]
    remarks = [*(f"note: {note}" for note in ruling.notes), *(f"error: {p}" for p in ruling.problems + ruling.refusals)]
    return "\n\n".join([*sections, "\n".join([*map(one_line, remarks), verdict_line(ruling)])])


def markdown(ruling: Ruling, run: Run, matrix: str) -> str:
    # Indented, where no fence in a kernel's message can end the block.
    body = "\n".join(f"    {line}" for line in text(ruling, run.header).splitlines()[:600])
    return f"## attn-conformance: {verdict_line(ruling)}\n\n{matrix}\n\n### Findings\n\n{body}\n"
