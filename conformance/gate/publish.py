"""The end of every run, however it was started: the ruling, the page, and the files that CI reads."""

from collections.abc import Sequence
from pathlib import Path

from attn_conformance.cases.words import InputError
from attn_conformance.gate import summary
from attn_conformance.gate.junit import junit
from attn_conformance.gate.ruling import Gate, Ruling
from attn_conformance.reports import export, results
from attn_conformance.reports.files import write_atomically
from attn_conformance.reports.results import Run
from attn_conformance.reports.terminal import matrix_text
from attn_conformance.settings import Settings


def write_ci_files(ruled: Sequence[tuple[Ruling, Run]], settings: Settings) -> None:
    if settings.junit:
        write_atomically({Path(settings.junit): junit(ruled)})
    if settings.summary:
        try:
            Path(settings.summary).parent.mkdir(parents=True, exist_ok=True)
            with Path(settings.summary).open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(summary.markdown(ruling, run, export.markdown([run])) for ruling, run in ruled)
        except OSError as error:
            raise InputError(f"cannot write {settings.summary}: {error.strerror}") from None


def conclude(settings: Settings, gate: Gate, notes: Sequence[str] = (), *, details: bool = True) -> tuple[str, int]:
    """Judges the results file as it stands on disk. Returns what to print, and the exit status."""
    run = results.read(settings.out)
    ruling = gate.rule(run, settings.backend or ["*"])
    ruling.notes += notes
    export.write_report([run], Path(settings.out), tables=False)
    write_ci_files([(ruling, run)], settings)
    blocks = [
        f"Results: {run.path}\nReport:  {Path(settings.out) / 'index.html'}",
        summary.text(ruling, run, details=details),
    ]
    # With every backend given up on, a matrix would only bury the reason.
    if not run.closing or any(not b.absent and b.name not in run.closing.abandoned for b in run.header.backends):
        blocks.insert(0, matrix_text([run]))
    return "\n\n".join(blocks), ruling.exit_status
