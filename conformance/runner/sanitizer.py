"""`--sanitize`: calls the kernel in a worker under NVIDIA's compute-sanitizer, and reads its reports."""

import os
import re
import shutil
from pathlib import Path
from weakref import WeakKeyDictionary

from attn_conformance.cases import Case
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.clauses.bounds import SANITIZERS, STEP
from attn_conformance.measure.findings import Diagnosis, Finding, Lead
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome, Reason
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

CLAUSE_OF = {"memcheck": Clause.BOUNDS, "racecheck": Clause.ISOLATION, "initcheck": Clause.ISOLATION}
_DIAGNOSES = {
    "memcheck": Diagnosis("overrun", "the kernel touches memory outside its allocations"),
    "racecheck": Diagnosis("race", "the kernel's threads race on shared memory"),
    "initcheck": Diagnosis("uninitialised", "the kernel reads memory that was never written"),
}
_PRINT_LIMIT = 1000  # of one process, after which the sanitizer is silent
_FAULT = re.compile(r"Invalid __|Uninitialized |Error: Race|(Error: )?Potential .* hazard|Host API (uninit|memory)")
_TROUBLE = re.compile(r"Error|Internal Sanitizer|Target application|Unable|Device not supported")
_printed: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()


def command(tool: str) -> list[str]:
    """What goes before the worker's own command."""
    tool = one_of("sanitizer", tool, SANITIZERS)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        raise InputError(
            f"--sanitize needs compute-sanitizer, from the CUDA toolkit; it is not on PATH or in {toolkit}"
        )
    # Ending only the kernel leaves the worker fit for the next case.
    options = ["--destroy-on-device-error=kernel", "--report-api-errors=no"] * (tool == "memcheck")
    return [program, *SANITIZERS[tool], *options, "--show-backtrace=no", f"--print-limit={_PRINT_LIMIT}"]


def reports(output: str) -> list[list[str]]:
    """Each report's lines. The first starts at the margin, and the others are indented."""
    found: list[list[str]] = []
    for indent, text in re.findall(r"(?m)^========= ( *)(\S.*)$", output):
        if not indent or not found:
            found.append([])
        found[-1].append(text.strip())
    return [lines for lines in found if _FAULT.match(lines[0]) or _TROUBLE.match(lines[0])]


def finding(tool: str, found: list[list[str]]) -> Finding:
    if not found:
        return Finding(Outcome.PASS)
    first = next((lines for lines in found if _FAULT.match(lines[0])), None)
    if first is None:
        return Finding(Outcome.ERROR, f"compute-sanitizer failed: {' '.join(found[0])[:300]}")
    name = re.search(r"\bat (?:void )?([A-Za-z_][\w:]*)", " ".join(first))
    details = (line for line in first if re.match("and |Access to|Address", line))
    # Where in the code is left to the script, which prints the whole report.
    what = " ".join(re.split(r" at (?:void )?[A-Za-z_]", line)[0] for line in (first[0], *details))
    what = what.removeprefix("Error: ")
    message = f"{Reason(tool).phrase}{f', in the kernel {name[1]}' if name else ''}: {what}"
    lead = Lead(STEP.name, which=(list(SANITIZERS).index(tool),))
    return Finding(Outcome.FAIL, message, diagnosis=_DIAGNOSES[tool], lead=lead, reason=Reason(tool))


class Sanitizing:
    """For one backend."""

    def __init__(self, name: str, tool: str) -> None:
        self.name = name
        self.tool = tool
        self.clause = CLAUSE_OF[tool]

    def check(self, worker: Worker, case: Case, backward: bool) -> Finding:
        request = messages.PlainCall(self.name, case, backward)
        found = self._reports(worker, request)
        # The sanitizer prints from a process of its own, so a report may belong to the case before.
        return finding(self.tool, found and self._reports(worker, request))

    def explain(self, worker: Worker, case: Case, crash: str) -> Finding | None:
        """What the sanitizer says of a case whose own call crashed."""
        found = self.check(worker, case, backward=True)
        return found if found.outcome == Outcome.FAIL else None

    def _reports(self, worker: Worker, request: messages.PlainCall) -> list[list[str]]:
        try:
            worker.ask(request)
        except WorkerFailed as failure:
            found = reports(worker.output()) or [[f"Error: {failure}"]]
            worker.stop()
            return found
        found = reports(worker.output())
        _printed[worker] = _printed.get(worker, 0) + len(found)
        if _printed[worker] > _PRINT_LIMIT // 2:
            del _printed[worker]
            worker.stop()
        return found
