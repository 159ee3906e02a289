"""A ruling in words: for the terminal, and as a Markdown summary."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from attn_conformance.gate.coverage import is_miswired
from attn_conformance.gate.ruling import Ruling, Standing
from attn_conformance.reports.across_backends import Distinct, distinct
from attn_conformance.reports.aims import aims_lines
from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.causes import Cause, worst_of
from attn_conformance.reports.error_sizes import error_words
from attn_conformance.reports.issue import mask_drawing
from attn_conformance.reports.known_words import known_facts, known_line
from attn_conformance.reports.marks import Mark, mark_of
from attn_conformance.reports.phases import phases_text
from attn_conformance.reports.records import BROKEN, SANITIZER_TOOLS, BackendInfo, Outcome, Verdict
from attn_conformance.reports.results import Run
from attn_conformance.reports.shapes import is_judged, shapes_lines
from attn_conformance.reports.text import abridged, log_text, one_line, plural

ReplayLines = Callable[[Verdict, BackendInfo], list[str]]

MAX_CAUSES = 25
_WORTH_SHRINKING = 2048  # tokens
_SHORT_MESSAGE = 700  # characters
_SHORT_DRAWING = 10  # lines
_HEADINGS = {
    Standing.NEW: "Not expected",
    Standing.IN_MODEL: "Wrong for this model, though it is no news (`accept` it if you can live with it)",
    Standing.LOST: "Judged when accepted, and not now",
    Standing.FIXED: "Fixed since they were accepted (run `accept` to record that)",
    Standing.PENDING: "Found by a newer suite than the one accepted with (`accept` records it; red only with --strict)",
}


def _command(verdict: Verdict, backend: BackendInfo, command: str, option: str) -> list[str]:
    source = backend.name
    if backend.library.endswith(".py") and backend.path:
        path = Path(backend.path)
        source = f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{backend.name}"
    return ["attn-conformance", command, "--backend", source, option, verdict.case]


def as_commands(verdict: Verdict, backend: BackendInfo) -> list[str]:
    """The command that runs one case again, and for a large case the one that shrinks it."""
    replay = _command(verdict, backend, "run", "--case")
    if verdict.reason in SANITIZER_TOOLS:
        replay += ["--sanitize", str(verdict.reason)]
    lines = [f"replay: {shlex.join(replay)}"]
    if verdict.outcome in BROKEN and verdict.family != "fuzz" and size_of(verdict.case)[0] > _WORTH_SHRINKING:
        shrink = _command(verdict, backend, "fuzz", "--shrink")
        lines.append(f"shrink: {shlex.join(shrink)}")
    return lines


def as_python(verdict: Verdict, backend: BackendInfo) -> list[str]:
    """For a kernel that has no file which a command could name."""
    return [f'replay: check_kernel(..., cases="{verdict.case}")']


def _describe(
    problem: Distinct, backend: BackendInfo, history: Mapping[Verdict, str], *, verbose: bool, replay: ReplayLines
) -> str:
    """One block: the smallest case, what the cause breaks, and how to replay it."""
    verdict = problem.cause.smallest
    drawing = mask_drawing(verdict)
    lines = [
        *map(one_line, _symptom(verdict, verbose)),
        *(f"  {line}" for line in drawing if verbose or len(drawing) <= _SHORT_DRAWING),
        *map(one_line, _reach(problem, history, verbose)),
        *(line.replace("\n", " ") for line in replay(verdict, backend)),
    ]
    title = one_line(f"{verdict.backend}: `{verdict.clause}` {verdict.outcome} on {verdict.case}")
    return log_text("\n  ".join([title, *lines]))


def _symptom(verdict: Verdict, verbose: bool) -> Iterator[str]:
    if verdict.message:
        yield verdict.message if verbose else abridged(one_line(verdict.message), _SHORT_MESSAGE)
    if verdict.diagnosis:
        follows = f"; follows from `{verdict.follows}`" if verdict.follows else ""
        yield f"diagnosis: {verdict.explanation} [{verdict.diagnosis}]{follows}"


def _reach(problem: Distinct, history: Mapping[Verdict, str], verbose: bool) -> Iterator[str]:
    """Where else the fault shows, and what was known of it."""
    cause = problem.cause
    verdict = problem.cause.smallest
    if len(cause.verdicts) > 1:
        counted = len(cause.cases) > 1 and len(cause.clauses) > 1
        clauses = ", ".join(f"`{c}` ({n:,})" if counted else f"`{c}`" for c, n in cause.clauses.items())
        verb = "breaks" if verdict.outcome in BROKEN else "the same for"
        yield f"{verb} {clauses} on {plural(len(cause.cases), 'case')}"
    yield from _worst(problem, verbose)
    if verbose:
        yield from _consequences(cause)
    yield from _perhaps(problem, verbose)
    if problem.elsewhere:
        yield f"also in {_who(problem.elsewhere)}"
    if verdict in history:
        yield history[verdict]
    if verdict.known:
        yield f"known {verdict.known.kind}: {verdict.known.headline}"
        yield from (f"{name.lower()}: {said}" for name, said in known_facts(verdict.known))


def _worst(problem: Distinct, verbose: bool) -> Iterator[str]:
    worst = worst_of(cause.worst for cause in (problem.cause, *problem.elsewhere) if cause.worst)
    if worst is None:
        return
    smallest = problem.cause.smallest
    place = "this case" if worst.case == smallest.case else worst.case
    if worst.backend != smallest.backend:
        place += f" in {worst.backend}"
    said = f"worst: `{worst.clause}` is {error_words(worst.error or 0)}, on {place}"
    yield f"{said}: {worst.message}" if verbose and worst is not smallest else said


def _consequences(cause: Cause) -> Iterator[str]:
    """How each further clause breaks, on its own smallest case."""
    for clause in cause.clauses:
        verdict = next(verdict for verdict in cause.verdicts if verdict.clause == clause)
        if clause != cause.smallest.clause and verdict.outcome in BROKEN:
            yield f"- `{clause}` on {verdict.case}: {verdict.message}"


def _perhaps(problem: Distinct, verbose: bool) -> Iterator[str]:
    alike = defaultdict(list)
    for cause in (part for each in (problem.cause, *problem.elsewhere) for part in each.perhaps):
        alike[cause.smallest.clause, cause.smallest.diagnosis, cause.smallest.case].append(cause)
    for (clause, diagnosis, case), causes in alike.items():
        look = f" [{diagnosis}]" if diagnosis not in (None, "unexplained") else ""
        said = f"perhaps the same fault: `{clause}`{look} in {_who(causes)}, as on {case}"
        if errors := [cause.worst.error or 0 for cause in causes if cause.worst]:
            said += f", at worst {error_words(max(errors))}"
        yield f"{said}: {causes[0].smallest.message}" if verbose else said


def _who(causes: list[Cause]) -> str:
    return ", ".join(f"{cause.smallest.backend} ({plural(len(cause.cases), 'case')})" for cause in causes)


def blocks(
    verdicts: Iterable[Verdict],
    backends: Iterable[BackendInfo],
    history: Mapping[Verdict, str],
    verbose: bool = False,
    *,
    replay: ReplayLines = as_commands,
) -> str:
    """A block for each distinct cause among the verdicts."""
    infos = {backend.name: backend for backend in backends}
    groups = distinct(verdicts, infos.values())
    shown = groups if verbose else groups[:MAX_CAUSES]
    texts = []
    for each in shown:
        backend = infos[each.cause.smallest.backend]
        texts.append(_describe(each, backend, history, verbose=verbose, replay=replay))
    if len(groups) > len(shown):
        texts.append(f"and {plural(len(groups) - len(shown), 'more cause')}; -v and index.html have them all")
    return "\n\n".join(texts)


def _known_lines(ruling: Ruling, run: Run) -> Iterator[str]:
    """Bugs come first, though a convention often has more cases."""
    marks = list(Mark)
    faults = distinct(ruling.verdicts[Standing.KNOWN], run.header.backends)
    for each in sorted(faults, key=lambda fault: marks.index(mark_of(fault.cause.smallest))):
        causes = [each.cause, *each.elsewhere]
        verdict = each.cause.smallest
        known = verdict.known
        said = known_line(known) if known else verdict.message
        yield f"  {one_line(f'{_who(causes)}: {said}')}"


def verdict_line(ruling: Ruling, run: Run) -> str:
    """Such as `RED: 1 new cause on 3 cases, 2 known causes on 40 cases; 310 of 350 cases judged`."""
    verdicts = ruling.verdicts
    counts = []
    for noun, nouns, members in (
        ("new cause", "", [v for v in verdicts[Standing.NEW] if v.outcome != Outcome.ERROR]),
        ("error", "", [v for v in verdicts[Standing.NEW] if v.outcome == Outcome.ERROR]),
        ("fault in the model's calls", "faults in the model's calls", verdicts[Standing.IN_MODEL]),
        ("cause of lost checks", "causes of lost checks", verdicts[Standing.LOST]),
        ("pending cause", "", verdicts[Standing.PENDING]),
        ("known cause", "", verdicts[Standing.KNOWN]),
    ):
        if members:
            causes = plural(len(distinct(members, run.header.backends)), noun, nouns)
            counts.append(f"{causes} on {plural(len({v.case for v in members}), 'case')}")
    if verdicts[Standing.FIXED]:
        counts.append(f"{plural(len({v.case for v in verdicts[Standing.FIXED]}), 'case')} fixed")
    if ruling.problems:
        counts.append(f"{plural(len(ruling.problems), 'problem')} with the run")
    word = ("GREEN", "RED", "NO VERDICT")[ruling.exit_status]
    return f"{word}: {'; '.join(filter(None, [', '.join(counts), _reach_of_run(run)]))}"


def _reach_of_run(run: Run) -> str:
    given = len({verdict.case for verdict in run.verdicts})
    judged = len({verdict.case for verdict in run.verdicts if is_judged(verdict)})
    said = f"{plural(given, 'case')} judged"
    if judged < given:
        said = f"{judged:,} of {said}"
    if blunt := sum(verdict.outcome == Outcome.UNJUDGED for verdict in run.verdicts):
        said += f", but for {plural(blunt, 'check')} too blunt to judge"
    return said


def findings(ruling: Ruling, run: Run, verbose: bool = False, *, replay: ReplayLines = as_commands) -> list[str]:
    """What every view starts with: a block for each cause that is news, and a line for each known one."""
    backends = {backend.name: backend for backend in run.header.backends}
    sections = []
    for status, heading in _HEADINGS.items():
        # A miswired kernel gets one line among the errors.
        shown = ruling.verdicts[status]
        if status == Standing.NEW and ruling.refusals:
            shown = [verdict for verdict in shown if not is_miswired(verdict, backends[verdict.backend])]
        if shown:
            said = blocks(shown, backends.values(), ruling.history, verbose, replay=replay)
            sections.append(f"{heading}:\n\n{said}")
    if verbose and ruling.verdicts[Standing.KNOWN]:
        said = blocks(ruling.verdicts[Standing.KNOWN], backends.values(), {}, verbose, replay=replay)
        sections.append(f"Known:\n\n{said}")
    elif known := [*_known_lines(ruling, run)]:
        sections.append("\n".join(["Known:", *known]))
    return sections


def text(
    ruling: Ruling, run: Run, middle: Sequence[str], verbose: bool = False, *, replay: ReplayLines = as_commands
) -> str:
    """The findings, the paragraphs of `middle`, what was judged, and last the ruling."""
    remarks = [*(f"note: {note}" for note in ruling.notes), *(f"error: {p}" for p in ruling.problems + ruling.refusals)]
    ending = "\n".join([*map(one_line, remarks + _extent(run, verbose)), verdict_line(ruling, run)])
    phases = phases_text(run) if run.header.model else ""
    return "\n\n".join(filter(None, [*findings(ruling, run, verbose, replay=replay), *middle, phases, ending]))


def _extent(run: Run, verbose: bool) -> list[str]:
    """A model's run has its table of phases in place of aims. One that stopped early did not ask all of its aims."""
    aims = [] if run.header.model or run.stopped_early else aims_lines(run.header.backends, verbose)
    return [*_compiled(run), *aims, *shapes_lines(run, verbose)]


def _compiled(run: Run) -> list[str]:
    if run.closing is None or not run.closing.compiled.kernels:
        return []
    compiled = run.closing.compiled
    return [f"Compiled: {plural(compiled.kernels, 'kernel')}, in {compiled.seconds:,.0f} s of the workers' time"]


def markdown(ruling: Ruling, run: Run, backends: str, matrix: str) -> str:
    # Indented, where no fence in a kernel's message can end the block.
    lines = text(ruling, run, [backends]).splitlines()
    if len(lines) > 600:
        lines = [*lines[:400], "...", *lines[-200:]]
    body = "\n".join(f"    {line}" for line in lines)
    heading = f"## attn-conformance: {verdict_line(ruling, run)}"
    return log_text(f"{heading}\n\n### Findings\n\n{body}\n\n### Matrix\n\n{matrix}\n")
