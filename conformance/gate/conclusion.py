"""The end of every run, however it was started: the ruling, the page, and the files that CI reads."""

from collections.abc import Sequence
from pathlib import Path

from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import summary
from attn_conformance.gate.junit import junit
from attn_conformance.gate.ruling import Gate, Ruling, Standing
from attn_conformance.reports import export, results
from attn_conformance.reports.baseline import FAILING
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.results import Run
from attn_conformance.reports.terminal import backends_text
from attn_conformance.settings import Settings


def write_ci_files(ruled: Sequence[tuple[Ruling, Run]], settings: Settings) -> None:
    if settings.junit:
        write_atomically({Path(settings.junit): junit(ruled)})
    if settings.summary:
        try:
            Path(settings.summary).parent.mkdir(parents=True, exist_ok=True)
            with Path(settings.summary).open("a", encoding="utf-8", errors="replace") as file:
                for ruling, run in ruled:
                    file.write(summary.markdown(ruling, run, backends_text([run]), export.markdown([run])))
        except OSError as error:
            raise InputError(f"cannot write {settings.summary}: {error.strerror}") from None


def conclude(settings: Settings, gate: Gate, notes: Sequence[str] = (), verbose: bool = False) -> tuple[str, int]:
    """Judges the results file as it stands on disk. Returns what to print, and the exit status."""
    run = results.read(settings.out)
    ruling = gate.rule(run, settings.backend or ["*"])
    ruling.notes += notes
    export.write_report([run], Path(settings.out), tables=False, deviations_of=gate.entries_for)
    write_ci_files([(ruling, run)], settings)
    middle = [f"Results: {run.path}\nReport:  {Path(settings.out) / 'index.html'}"]
    # With every backend given up on, their lines would only bury the reason.
    if not run.closing or any(not b.absent and b.name not in run.closing.abandoned for b in run.header.backends):
        middle.insert(0, backends_text([run], verbose))
    return summary.text(ruling, run, middle, verbose), ruling.exit_status


def report_text(runs: Sequence[Run], ruled: Sequence[tuple[Ruling, Run]], page: Path, verbose: bool) -> str:
    """What `report` prints. Without a gate nothing is ruled, and the verdicts' own labels say what is known."""
    middle = [backends_text(runs, verbose), f"Report: {page}"]
    if not ruled:
        findings = [part for run in runs for part in summary.findings(_as_labelled(run), run, verbose)]
        return "\n\n".join([*findings, *middle])
    # The worst comes last, so that the last line agrees with the exit status.
    *earlier, last = sorted(ruled, key=lambda pair: pair[0].exit_status)
    return "\n\n".join([*(summary.text(*pair, [], verbose) for pair in earlier), summary.text(*last, middle, verbose)])


def _as_labelled(run: Run) -> Ruling:
    ruling = Ruling(frozenset())
    for verdict in run.verdicts:
        if verdict.outcome in FAILING:
            ruling.verdicts[Standing.KNOWN if verdict.known else Standing.NEW].append(verdict)
    return ruling
