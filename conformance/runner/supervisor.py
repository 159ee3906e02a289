"""Makes requests of a worker process, notices when it dies or hangs, and replaces it."""

import pickle
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attn_conformance.cases import Case
from attn_conformance.cases.words import InputError
from attn_conformance.judge.observation import Observation, Stop, from_bytes
from attn_conformance.reports.records import Outcome
from attn_conformance.runner.memory import starved
from attn_conformance.runner.process import Launcher, Process

COMPILE_SECONDS = 1800.0
_LEAK_BYTES = 2**31
_INTERRUPTED = "the run was interrupted"


class WorkerFailed(Exception):
    """A request did not return."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.stop = Stop(outcome, message)


class Worker:
    """A process for one library or kernel file. It starts on demand, and again after it dies.

    It takes one request at a time: through `queue`, or directly while that is idle.
    """

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher, self.timeout = launcher, timeout
        self.names: list[str] = []
        self.queue = ThreadPoolExecutor(1)
        self._process: Process | None = None
        self._last: tuple[str, Case] | None = None
        self._least_memory = sys.maxsize
        self._closed = False

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self.queue.shutdown(wait=False, cancel_futures=True)
        self.stop(wait)

    def stop(self, wait: bool = True) -> None:
        process, self._process, self._last, self._least_memory = self._process, None, None, sys.maxsize
        if process is not None:
            process.kill(wait)

    def start(self) -> Process:
        if self._process is None and not self._closed:
            self._process = process = self.launcher.take()
            try:
                self.names = [*self._answers(process, COMPILE_SECONDS)][-1][1]
            except WorkerFailed:
                self.stop()
                raise
        if self._process is None or self._closed:
            self.stop()
            raise WorkerFailed(Outcome.ERROR, _INTERRUPTED)
        return self._process

    def ask(self, method: str, *arguments: object) -> Any:
        """A request that calls no kernel. Imports may build extensions, so it has as long as a compilation."""
        return [*self._answers(self.start(), COMPILE_SECONDS, method, *arguments)][-1][1]

    def ask_adapter(self, method: str, name: str, *arguments: object) -> Any:
        """A request that the run cannot go on without, and that only a faulty adapter fails."""
        try:
            return self.ask(method, name, *arguments)
        except WorkerFailed as failure:
            raise InputError(f"{name} cannot be tested: {failure}") from None

    def observe(self, method: str, name: str, case: Case, *arguments: object) -> Observation:
        # Large cases get longer: a second for each billion multiplications.
        timeout = self.timeout + case.scores * case.d / 1e9
        observation, step, memory = Observation(earlier=self._last), "forward", None
        try:
            for kind, *body in self._answers(self.start(), timeout, method, name, case, *arguments):
                if kind == "begin":
                    step = body[0]
                elif kind == "results":
                    observation.results[body[0]] = from_bytes(body[1])
                elif kind == "stop":
                    observation.stops[body[0]] = body[1]
                else:
                    memory = body[0]
            self._last = name, case
        except WorkerFailed as failure:
            observation.stops[step] = failure.stop
        if any(stop.outcome == Outcome.CRASH for stop in observation.stops.values()):
            self.stop(wait=False)
            self.launcher.stock()
        elif starved(observation) or self._leaking(memory):
            self.stop()
        return observation

    def _answers(self, process: Process, timeout: float, *request: Any) -> Iterator[tuple[Any, ...]]:
        """The messages that answer `request`, or without one, the request that is under way."""
        patience = timeout
        try:
            if request:
                process.request(*request)
            while True:
                self._wait(process, patience)
                for message in pickle.loads(process.connection.recv_bytes()):
                    if message[0] == "raise":
                        raise WorkerFailed(Outcome.ERROR, message[1])
                    if message[0] == "begin":
                        patience = COMPILE_SECONDS if message[2] else timeout
                    yield message
                    if message[0] == "return":
                        return
        except (EOFError, OSError, ValueError):
            cause = process.autopsy() if process is self._process else _INTERRUPTED
            self.stop(wait=False)
            raise WorkerFailed(Outcome.CRASH, cause) from None

    def _wait(self, process: Process, seconds: float) -> None:
        start = idle_since = time.monotonic()
        while not process.connection.poll(min(seconds, 1.0)):
            now = time.monotonic()
            # A child of the worker can hold the pipe open after the worker itself has died.
            if process is not self._process or not process.is_alive():
                raise EOFError
            if process.is_compiling() and now - start < COMPILE_SECONDS:
                idle_since = now
            if now - idle_since >= seconds:
                self.stop()
                raise WorkerFailed(Outcome.TIMEOUT, f"no answer in {seconds:.0f} s (--timeout sets the limit)")

    def _leaking(self, memory: int | None) -> bool:
        if memory is None:
            return False
        self._least_memory = min(self._least_memory, memory)
        return memory > self._least_memory + _LEAK_BYTES
