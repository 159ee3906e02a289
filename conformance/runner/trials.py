"""Runs a repro script in a process where no kernel has run, and says whether it showed its fault."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from attn_conformance.backends.memory import ran_out
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import DIED, Outcome, Verdict
from attn_conformance.reports.text import abridged, one_line
from attn_conformance.repro.running import IN_THE_KERNEL
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

_SANITIZER_SAW_ONE = re.compile(r"SUMMARY: [1-9]")
_ENDS_ITSELF = re.compile(r"Timeout \(\d+:")  # as faulthandler words it
_ENDS_WELL = "the process exited with status 0"  # as a kernel that calls exit(0) makes it
_LONGEST = 300  # characters
_TELLING = 15  # fewer than these could be in any message


class Trial(NamedTuple):
    shows_the_fault: bool
    ending: str  # empty if the script passed

    @property
    def words(self) -> str:
        if self.shows_the_fault:
            return f"In a fresh process the script fails: {self.ending}"
        if self.ending:
            return f"There is no script, since in a fresh process it failed for another reason: {self.ending}"
        return "There is no script, since it passed in a fresh process. The fault may come and go."


def try_text(worker: Worker, script: str, verdict: Verdict, source: str) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(script, encoding="utf-8")
        return try_file(worker, path, verdict, source)


def try_file(worker: Worker, script: Path, verdict: Verdict, source: str) -> Trial:
    """`worker` has no source and has run nothing. It is closed afterwards."""
    try:
        error = worker.ask(messages.RunScript(script, source))
        shown = _is_the_fault(error, worker.output(), verdict)
    except WorkerFailed as failure:
        error = str(failure)
        hangs = failure.stop.outcome == Outcome.TIMEOUT or bool(_ENDS_ITSELF.search(error))
        if hangs:
            error = "the call does not return"
            shown = verdict.outcome in (Outcome.TIMEOUT, Outcome.UNSTABLE)
        else:
            shown = failure.stop.outcome == Outcome.CRASH and _may_die(verdict) and _ENDS_WELL not in error
    finally:
        worker.close(wait=False)
    is_starved = ran_out(error) and not ran_out(verdict.message)
    return Trial(shown and not is_starved, abridged(one_line(error), _LONGEST))


def _may_die(verdict: Verdict) -> bool:
    return verdict.outcome in (*DIED, Outcome.UNSTABLE) or verdict.clause == Clause.BOUNDS


def _is_the_fault(error: str, printed: str, verdict: Verdict) -> bool:
    """It must trip its assertion, or raise as the call did. Any other exception gives a status of 1 too."""
    name = error.partition(":")[0]
    if name == "SystemExit" and "COMPUTE-SANITIZER" in printed:
        return bool(_SANITIZER_SAW_ONE.search(printed))
    if name == "AssertionError" and verdict.outcome not in DIED and not error.endswith(IN_THE_KERNEL):
        return True
    # A fault on the device is raised by whichever call comes next, and not always as the same exception.
    if verdict.outcome == Outcome.CRASH and "CUDA" in error:
        return True
    # Across ranks, a message has the exception's words without its name.
    words = error.removesuffix(IN_THE_KERNEL).partition(": ")[2].partition(" (at ")[0][:_LONGEST]
    return bool(error) and (f"{name}:" in verdict.message or (len(words) > _TELLING and words in verdict.message))
