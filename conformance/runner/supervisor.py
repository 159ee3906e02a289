"""Makes requests of a worker process, notices when it dies or hangs, and replaces it."""

import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec

from attn_conformance.backends.caller import file_results
from attn_conformance.backends.ranks.group import STILL_WAITING
from attn_conformance.cases import Case
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses import STEP_NAMED, STEPS
from attn_conformance.clauses.completes import FORWARD_STEP, MERGE_OP_STEP
from attn_conformance.measure.answer import Answer, Stop, from_bytes
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.clauses import PROPERTIES
from attn_conformance.reports.records import Outcome, Reason
from attn_conformance.runner import messages
from attn_conformance.runner.messages import Request, T
from attn_conformance.runner.process import COMPILE_SECONDS, Launcher, Process

_LEAK_BYTES = 2**31
_FIRST_STEPS = (FORWARD_STEP.name, MERGE_OP_STEP.name)
_INTERRUPTED = "the run was interrupted"


class WorkerFailed(Exception):
    """A request did not return."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.stop = messages.stop_of(outcome, message)


@dataclass
class Report:
    """How one attempt at a case went."""

    answer: Answer = field(default_factory=Answer)
    findings: Findings | None = None  # where the worker judged the case itself, and the answer holds no results
    earlier: tuple[str, Case] | None = None  # the backend and case that the process ran before; None if it was fresh

    @property
    def starved(self) -> bool:
        return any(stop.reason is Reason.OUT_OF_MEMORY for stop in self.answer.stops.values())

    @property
    def awaits_judging(self) -> bool:
        return self.findings is None and bool(self.answer.main or self.answer.further)


class Worker:
    """A process for one library or kernel file. It starts on demand, and again after it dies.

    It takes one request at a time: through `queue`, or directly while that is idle.
    """

    def __init__(self, launcher: Launcher, timeout: float, *, compilers: int | None = None) -> None:
        self.launcher = launcher
        self.timeout = timeout
        self.compilers = compilers  # the most that a build may run at once
        self.names: list[str] = []
        self.queue = ThreadPoolExecutor(1)
        self._process: Process | None = None
        self._last: tuple[str, Case] | None = None
        self._least_memory = sys.maxsize
        self._closed = False
        self._last_words = ""

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self.queue.shutdown(wait=False, cancel_futures=True)
        self.stop(wait)

    def stop(self, wait: bool = True) -> None:
        process = self._process
        self._process = None
        self._last = None
        self._least_memory = sys.maxsize
        if process is not None:
            process.kill(wait)

    def start(self) -> Process:
        if self._process is None and not self._closed:
            process = self.launcher.take()
            self._process = process
            try:
                self.names = _value(self._notes(process, self.launcher.patience))
            except WorkerFailed:
                self.stop()
                raise
        if self._process is None or self._closed:
            self.stop()
            raise WorkerFailed(Outcome.ERROR, _INTERRUPTED)
        return self._process

    def ask(self, request: Request[T], hear: Callable[[messages.Note], object] = lambda note: None) -> T:
        """Imports may build extensions, so a request has as long as a compilation until it calls a kernel."""
        for note in self._notes(self.start(), self.timeout, request, patience=self.launcher.patience):
            hear(note)
        assert isinstance(note, messages.Done)
        return note.value

    def output(self) -> str:
        """What the process has printed since the last request, or what it had when it died."""
        return self._process.output() if self._process else self._last_words

    def ask_adapter(self, request: messages.Variants) -> dict[Any, list[Case]]:
        """A request that the run cannot go on without, and that only a faulty adapter fails."""
        try:
            return self.ask(request)
        except WorkerFailed as failure:
            raise InputError(f"{request.name} cannot be tested: {failure}") from None

    def attempt(self, request: messages.Attempt) -> Report:
        report = self._attempt(request)
        fatal = report.answer.fatal
        # The results of a large case end with the process. So does any harm that a case did to it, which the next
        # case would have shown had no property been measured. Either way, the steps that returned are run again.
        died_on_a_property = any(STEPS[STEP_NAMED[step]] in PROPERTIES for step in fatal)
        lost = not report.answer.main or died_on_a_property
        if fatal and lost and fatal.keys().isdisjoint(_FIRST_STEPS):
            report.findings = self._attempt(msgspec.structs.replace(request, fatal=fatal)).findings
        return report

    def _attempt(self, request: messages.Attempt) -> Report:
        declined = self.launcher.declined_steps[request.name]
        request = msgspec.structs.replace(request, declined=dict(declined), compilers=self.compilers)
        # Large cases get longer: a second for each billion multiplications.
        timeout = self.timeout + request.case.scores * request.case.d / 1e9
        report = Report(earlier=self._last)
        step = FORWARD_STEP.name
        memory = None
        excuse = None  # for a wait without end
        answer = report.answer
        try:
            for note in self._notes(self.start(), timeout, request):
                match note:
                    case messages.Began():
                        step = note.step
                    case messages.Gave():
                        results = from_bytes(note.results)
                        file_results(answer.main, answer.further, step=step, results=results, is_main=note.main)
                    case messages.Stopped():
                        answer.stops[note.step] = note.stop
                    case messages.Judged():
                        report.findings = note.findings
                    case messages.MayWait():
                        excuse = note.why
                    case messages.Done():
                        memory = note.value
            self._last = request.name, request.case
        except WorkerFailed as failure:
            if step == messages.JUDGING:
                stop = Stop(Outcome.ERROR, f"judging the results failed: {failure}", failure.stop.reason)
                answer.stops = {FORWARD_STEP.name: stop}
            elif excuse and failure.stop.outcome == Outcome.TIMEOUT:
                # It would wait on every case, so no worker of this source runs that step again.
                declined[step] = Stop(Outcome.UNSUPPORTED, excuse)
                return self._attempt(request)
            else:
                answer.stops[step] = failure.stop
        if any(stop.outcome == Outcome.CRASH for stop in answer.stops.values()):
            self.stop(wait=False)
            self.launcher.stock()
        elif report.starved or self._leaking(memory):
            self.stop()
        return report

    def _notes(
        self, process: Process, timeout: float, request: Request[Any] | None = None, *, patience: float = 0.0
    ) -> Iterator[messages.Note]:
        """The notes that answer `request`, or without one, the request that is under way.

        `patience` takes the place of `timeout` until the worker says that it has begun a step.
        """
        try:
            if request:
                process.request(request)
            while True:
                self._wait(process, patience or timeout)
                for note in pickle.loads(process.connection.recv_bytes()):
                    if isinstance(note, messages.Failed):
                        raise WorkerFailed(Outcome.ERROR, note.message)
                    if isinstance(note, messages.HasCompiled):
                        self.launcher.compiled.append(note.compiled)
                    if isinstance(note, messages.Began):
                        patience = self._patience_with(note, timeout)
                    yield note
                    if isinstance(note, messages.Done):
                        return
        except (EOFError, OSError, ValueError):
            cause = process.autopsy() if process is self._process else _INTERRUPTED
            self._last_words = self.output() if self.launcher.role.under else ""
            self.stop(wait=False)
            raise WorkerFailed(Outcome.CRASH, cause) from None

    def _patience_with(self, began: messages.Began, timeout: float) -> float:
        if began.step == messages.JUDGING:
            return COMPILE_SECONDS
        return max(self.launcher.patience, timeout) if began.slow else timeout

    def _wait(self, process: Process, seconds: float) -> None:
        """Waits for a note. The time that a compiler runs does not count against `seconds`."""
        start = time.monotonic()
        idle_since = start
        while not process.connection.poll(min(seconds, 1.0)):
            now = time.monotonic()
            # A child of the worker can hold the pipe open after the worker itself has died.
            if process is not self._process or not process.is_alive():
                raise EOFError
            if process.is_compiling() and now - start < COMPILE_SECONDS:
                idle_since = now
            if now - idle_since >= seconds:
                message = f"no answer in {seconds:.0f} s (--timeout sets the limit)"
                of_ranks = re.findall(f"(?m)^{STILL_WAITING}(.*)", process.output())
                self.stop()
                raise WorkerFailed(Outcome.TIMEOUT, f"{message}: {of_ranks[-1]}" if of_ranks else message)

    def _leaking(self, memory: int | None) -> bool:
        if memory is None:
            return False
        self._least_memory = min(self._least_memory, memory)
        return memory > self._least_memory + _LEAK_BYTES


def _value(notes: Iterator[messages.Note]) -> Any:
    return next(note.value for note in notes if isinstance(note, messages.Done))
