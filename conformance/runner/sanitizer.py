"""`--sanitize`: calls the kernel in a worker under NVIDIA's compute-sanitizer, and reads its reports."""

import os
import re
import shutil
from pathlib import Path
from weakref import WeakKeyDictionary

from attn_conformance.cases import Case
from attn_conformance.cases.user_input import InputError, one_of
from attn_conformance.clauses import WATCHED
from attn_conformance.clauses.sanitizers import TOOLS
from attn_conformance.measure.answer import Stop
from attn_conformance.measure.sightings import UnderSanitizer
from attn_conformance.runner import messages
from attn_conformance.runner.supervisor import Worker, WorkerFailed

CLAUSE_OF = {tool: WATCHED[tool] for tool in TOOLS}
_PRINT_LIMIT = 1000  # of one process, after which the sanitizer is silent
_FAULT = re.compile(r"Invalid __|Uninitialized |Error: Race|(Error: )?Potential .* hazard|Host API (uninit|memory)")
_TROUBLE = re.compile(r"Error|Internal Sanitizer|Target application|Unable|Device not supported")
_printed: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()


def command(tool: str) -> list[str]:
    """What goes before the worker's own command."""
    tool = one_of("sanitizer", tool, TOOLS)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        raise InputError(
            f"--sanitize needs compute-sanitizer, from the CUDA toolkit; it is not on PATH or in {toolkit}"
        )
    options = list(TOOLS[tool].options)
    if tool == "memcheck":
        # Ending only the kernel leaves the worker fit for the next case.
        options += ["--destroy-on-device-error=kernel", "--report-api-errors=no"]
    return [program, *options, "--show-backtrace=no", f"--print-limit={_PRINT_LIMIT}"]


def read(tool: str, output: str) -> UnderSanitizer:
    """The reports in what a worker printed. A report's first line starts at the margin, and the others are indented."""
    reports: list[list[str]] = []
    for indent, text in re.findall(r"(?m)^========= ( *)(\S.*)$", output):
        if not indent or not reports:
            reports.append([])
        reports[-1].append(text.strip())
    faults = [lines for lines in reports if _FAULT.match(lines[0])]
    troubles = [lines for lines in reports if _TROUBLE.match(lines[0]) and not _FAULT.match(lines[0])]
    return UnderSanitizer(tool=tool, faults=tuple(faults), troubles=tuple(troubles))


def _count(seen: UnderSanitizer) -> int:
    return len(seen.faults) + len(seen.troubles)


class Sanitizing:
    """For one backend."""

    def __init__(self, name: str, tool: str) -> None:
        self.name = name
        self.tool = tool

    def check(self, worker: Worker, case: Case, *, backward: bool) -> UnderSanitizer:
        request = messages.PlainCall(self.name, case, backward)
        seen = self._call(worker, request)
        # The sanitizer prints from a process of its own, so a report may belong to the case before.
        return self._call(worker, request) if _count(seen) else seen

    def explain(self, worker: Worker, case: Case, crash: Stop) -> UnderSanitizer | None:
        """What the sanitizer says of a case whose own call crashed."""
        seen = self.check(worker, case, backward=True)
        return seen if seen.faults else None

    def _call(self, worker: Worker, request: messages.PlainCall) -> UnderSanitizer:
        try:
            worker.ask(request)
        except WorkerFailed as failure:
            seen = read(self.tool, worker.output())
            worker.stop()
            return seen if _count(seen) else UnderSanitizer(tool=self.tool, troubles=([f"Error: {failure}"],))
        seen = read(self.tool, worker.output())
        _printed[worker] = _printed.get(worker, 0) + _count(seen)
        if _printed[worker] > _PRINT_LIMIT // 2:
            del _printed[worker]
            worker.stop()
        return seen
