"""A ruling in words: for the terminal, and as a Markdown summary."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from attn_conformance.gate.coverage import is_miswired
from attn_conformance.gate.ruling import Ruling, Status
from attn_conformance.reports.causes import Cause, causes_of, size_of
from attn_conformance.reports.phases import phases_text
from attn_conformance.reports.records import BROKEN, SANITIZER_SAYS, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.shapes import shapes_lines
from attn_conformance.reports.text import log_text, one_line, plural

MAX_CAUSES = 25
_WORTH_SHRINKING = 2048  # tokens
_HEADINGS = {
    Status.NEW: "Not expected",
    Status.LOST: "Judged when accepted, and not now",
    Status.FIXED: "Fixed since they were accepted (run `accept` to record that)",
    Status.PENDING: "Found by a newer suite than the one accepted with (not red until you `accept`)",
}
_MASK_LEGEND = "# attended as asked   + attended, not asked   - asked, not attended   ? not finite"


def replay(verdict: Verdict, backend: BackendInfo, command: str = "run", option: str = "--case") -> str:
    """The command that runs one case again."""
    source = backend.name
    if backend.library.endswith(".py") and backend.path:
        path = Path(backend.path)
        source = f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{backend.name}"
    sanitized = re.match(rf"{SANITIZER_SAYS} (\w+)", verdict.message)
    more = ["--sanitize", sanitized[1]] if sanitized and command == "run" else []
    return shlex.join(["attn-conformance", command, "--backend", source, option, verdict.case, *more])


def describe(cause: Cause, backend: BackendInfo, history: Mapping[Verdict, str]) -> str:
    """One block: the smallest case, what the cause breaks, and one command to replay it."""
    verdict, lines, drawing = cause.smallest, [], []
    if verdict.message:
        lines.append(verdict.message)
    if verdict.diagnosis:
        follows = f"; follows from `{verdict.follows}`" if verdict.follows else ""
        lines.append(f"diagnosis: {verdict.explanation} [{verdict.diagnosis}]{follows}")
    if len(cause.verdicts) > 1:
        clauses = ", ".join(f"`{c}` ({n:,})" if len(cause.cases) > 1 else f"`{c}`" for c, n in cause.clauses.items())
        verb = "breaks" if verdict.outcome in BROKEN else "the same for"
        lines.append(f"{verb} {clauses} on {plural(len(cause.cases), 'case')}")
    if verdict in history:
        lines.append(history[verdict])
    if verdict.known:
        lines.append(f"known {verdict.known.kind}: {verdict.known.reason}")
    if verdict.picture and verdict.picture.kind == "mask":
        lines.append(verdict.picture.caption)
        drawing = [*(f"    {one_line(row)}" for row in verdict.picture.rows), f"    {_MASK_LEGEND}"]
    title = one_line(f"{verdict.backend}: `{verdict.clause}` {verdict.outcome} on {verdict.case}")
    commands = [f"  replay: {replay(verdict, backend)}"]
    if verdict.outcome in BROKEN and verdict.family != "fuzz" and size_of(verdict.case)[0] > _WORTH_SHRINKING:
        commands.append(f"  shrink: {replay(verdict, backend, 'fuzz', '--shrink')}")
    commands = [command.replace("\n", " ") for command in commands]
    return log_text("\n".join([title, *(f"  {one_line(line)}" for line in lines), *drawing, *commands]))


def blocks(verdicts: Iterable[Verdict], backends: Iterable[BackendInfo], history: Mapping[Verdict, str]) -> str:
    """A block for each cause among the verdicts."""
    infos, causes = {backend.name: backend for backend in backends}, causes_of(verdicts)
    texts = [describe(cause, infos[cause.smallest.backend], history) for cause in causes[:MAX_CAUSES]]
    if len(causes) > MAX_CAUSES:
        texts.append(f"and {plural(len(causes) - MAX_CAUSES, 'more cause')}; index.html has them all")
    return "\n\n".join(texts)


def verdict_line(ruling: Ruling) -> str:
    fine = ruling.verdicts[Status.FINE]
    passed, varying = (
        sum(verdict.outcome == outcome for verdict in fine) for outcome in (Outcome.PASS, Outcome.VARIES)
    )
    counts = {"pass": passed, "varies": varying, "declined": len(fine) - passed - varying}
    counts |= {str(status): len(ruling.verdicts[status]) for status in Status if status != Status.FINE}
    counts["error"] = sum(verdict.outcome == Outcome.ERROR for verdict in ruling.verdicts[Status.NEW])
    counts["new"] -= counts["error"]
    word = ("GREEN", "RED", "NO VERDICT")[ruling.exit_status]
    return f"{word}: {', '.join(f'{count:,} {name}' for name, count in counts.items() if count) or 'no checks'}"


def text(ruling: Ruling, run: Run, *, details: bool = True) -> str:
    backends, sections = {backend.name: backend for backend in run.header.backends}, []
    for status, heading in _HEADINGS.items():
        # A miswired kernel gets one line among the errors.
        shown = [v for v in ruling.verdicts[status] if status != Status.NEW or not is_miswired(v, backends[v.backend])]
        if shown and (details or status not in ruling.red_statuses):
            sections.append(f"{heading}:\n\n{blocks(shown, backends.values(), ruling.history)}")
    remarks = [*(f"note: {note}" for note in ruling.notes), *(f"error: {p}" for p in ruling.problems + ruling.refusals)]
    if run.header.model:
        sections.append(phases_text(run))
    return "\n\n".join([*sections, "\n".join([*map(one_line, remarks + shapes_lines(run)), verdict_line(ruling)])])


def markdown(ruling: Ruling, run: Run, matrix: str) -> str:
    # Indented, where no fence in a kernel's message can end the block.
    lines = text(ruling, run).splitlines()
    body = "\n".join(f"    {line}" for line in ([*lines[:400], "...", *lines[-200:]] if lines[600:] else lines))
    return log_text(f"## attn-conformance: {verdict_line(ruling)}\n\n{matrix}\n\n### Findings\n\n{body}\n")
