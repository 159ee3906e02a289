"""What the reports of NVIDIA's compute-sanitizer say of a kernel. `bounds` and `isolation` share it."""

import re
from typing import NamedTuple

from attn_conformance.cases import Case
from attn_conformance.cases.problem import Problem
from attn_conformance.clauses.rule import Replay, Stage, Step
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.measure.sightings import UnderSanitizer
from attn_conformance.reports.records import Outcome, Reason


class Tool(NamedTuple):
    options: tuple[str, ...]
    diagnosis: Diagnosis


TOOLS = {
    # Without padding, an overrun into the next allocation would pass.
    "memcheck": Tool(
        ("--tool=memcheck", "--padding=4096"), Diagnosis("overrun", "the kernel touches memory outside its allocations")
    ),
    "racecheck": Tool(("--tool=racecheck",), Diagnosis("race", "the kernel's threads race on shared memory")),
    "initcheck": Tool(
        ("--tool=initcheck",), Diagnosis("uninitialised", "the kernel reads memory that was never written")
    ),
}


def finding(seen: UnderSanitizer) -> Finding:
    if seen.faults:
        reason = Reason(seen.tool)
        message = f"{reason.phrase}{_in_kernel(seen.faults[0])}: {_what_happened(seen.faults[0])}"
        lead = Lead(WATCHED_STEP.name, which=(list(TOOLS).index(seen.tool),))
        return Finding(Outcome.FAIL, message, diagnosis=TOOLS[seen.tool].diagnosis, lead=lead, reason=reason)
    if seen.troubles:
        return Finding(Outcome.ERROR, f"compute-sanitizer failed: {' '.join(seen.troubles[0])[:300]}")
    return Finding(Outcome.PASS)


def _in_kernel(report: list[str]) -> str:
    name = re.search(r"\bat (?:void )?([A-Za-z_][\w:]*)", " ".join(report))
    return f", in the kernel {name[1]}" if name else ""


def _what_happened(report: list[str]) -> str:
    """Where in the code is left to the script, which prints the whole report."""
    details = [line for line in report if re.match("and |Access to|Address", line)]
    without_places = [re.split(r" at (?:void )?[A-Za-z_]", line)[0] for line in (report[0], *details)]
    return " ".join(without_places).removeprefix("Error: ")


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    tool = list(TOOLS.values())[which[0] if which else 0]
    return Replay(sanitizer=tool.options, loss="out")


# The case's own worker never takes this step. It says how a script shows a fault that a watcher saw.
WATCHED_STEP = Step("guarded", lambda caller: {}, stage=Stage.SPOT_CHECK, when=lambda caller: False, replay=_replay)
