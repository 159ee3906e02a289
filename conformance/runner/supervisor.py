"""Starts a worker, makes requests of it, and notices when it dies or hangs."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import psutil

from attn_conformance.cases import Case
from attn_conformance.judge.observation import Observation, Stop
from attn_conformance.reports.records import Outcome
from attn_conformance.runner import gpus, worker

COMPILE_SECONDS = 1800.0
_COMPILERS = {"ninja", "nvcc", "cicc", "ptxas", "cc1plus", "cc1", "clang", "clang++"}
_LEAK_BYTES = 2**31
_starting = threading.Lock()


class WorkerFailed(Exception):
    """A request did not return."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.stop = Stop(outcome, message)


class Worker:
    """The process for one library or kernel file. It starts on demand, and again after it dies."""

    def __init__(self, source: str, timeout: float) -> None:
        self.source, self.timeout = source, timeout
        self.last: tuple[str, Case] | None = None  # the backend and case that this process ran last
        self.names: list[str] = []
        self._process: BaseProcess | None = None
        self._connection: Connection
        self._closed = False

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self.stop()

    def start(self) -> None:
        if self._closed:
            raise WorkerFailed(Outcome.ERROR, "the run was interrupted")
        if self._process is not None:
            return
        # Forking from a process that has only imported torch makes a restart take milliseconds.
        # autograd would import the second module, which is slow, in each new worker.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([worker.__name__, "torch.fx.experimental.symbolic_shapes"])
        self._log = tempfile.NamedTemporaryFile(prefix="attn-worker-", suffix=".log")  # noqa: SIM115
        self._connection, theirs = context.Pipe()  # type: ignore[assignment, unused-ignore]
        arguments = theirs, self.source, self._log.name, gpus.worker_environment()
        process = context.Process(target=worker.serve, args=arguments)
        with _starting, _hidden_main():
            process.start()
        theirs.close()
        self._process, self.last, self._smallest = process, None, sys.maxsize
        try:
            self.names = self.ask("load")
        except WorkerFailed:
            self.stop()
            raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(30)
            self._log.close()

    def ask(self, method: str, *arguments: object) -> Any:
        """A request that calls no kernel. Imports may build extensions, so it has as long as a compilation."""
        return [*self._converse(method, arguments, COMPILE_SECONDS)][-1][1]

    def observe(self, method: str, name: str, case: Case, *arguments: object) -> Observation:
        observation, step = Observation(fresh=self._process is None or self.last is None), "forward"
        # Large cases get longer: a second for each billion multiplications.
        timeout = self.timeout + case.scores * case.d / 1e9
        try:
            for kind, *body in self._converse(method, (name, case, *arguments), timeout):
                if kind == "begin":
                    step = body[0]
                elif kind == "results":
                    observation.results[body[0]] = worker.unpack(body[1])
                elif kind == "stop":
                    observation.stops[body[0]] = body[1]
        except WorkerFailed as failure:
            observation.stops[step] = failure.stop
        self.last = name, case
        if any(stop.outcome == Outcome.CRASH for stop in observation.stops.values()) or self._leaking():
            self.stop()
        return observation

    def _converse(self, method: str, arguments: tuple[object, ...], timeout: float) -> Iterator[tuple[Any, ...]]:
        self.start()
        patience = timeout
        try:
            self._log.truncate(0)
            self._connection.send_bytes(pickle.dumps((method, arguments)))
            while True:
                self._wait(patience)
                message = pickle.loads(self._connection.recv_bytes())
                if message[0] == "raise":
                    raise WorkerFailed(Outcome.ERROR, message[1])
                if message[0] == "begin":
                    patience = COMPILE_SECONDS if message[2] else timeout
                yield message
                if message[0] == "return":
                    return
        except (EOFError, OSError, ValueError):
            raise WorkerFailed(Outcome.CRASH, self._autopsy()) from None

    def _wait(self, seconds: float) -> None:
        start = idle_since = time.monotonic()
        while not self._connection.poll(min(seconds, 1.0)):
            now = time.monotonic()
            # A child of the worker can hold the pipe open after the worker itself has died.
            if self._process is None or not self._process.is_alive():
                raise EOFError
            if self._compiling() and now - start < COMPILE_SECONDS:
                idle_since = now
            if now - idle_since >= seconds:
                self.stop()
                raise WorkerFailed(Outcome.TIMEOUT, f"no answer in {seconds:.0f} s (--timeout sets the limit)")

    def _compiling(self) -> bool:
        with contextlib.suppress(psutil.Error, AttributeError):
            return any(child.name() in _COMPILERS for child in self._inspect().children(recursive=True))
        return False

    def _leaking(self) -> bool:
        with contextlib.suppress(psutil.Error, AttributeError):
            resident = self._inspect().memory_info().rss
            self._smallest = min(self._smallest, resident)
            return resident > self._smallest + _LEAK_BYTES
        return False

    def _inspect(self) -> psutil.Process:
        return psutil.Process(self._process.pid)  # type: ignore[union-attr]

    def _autopsy(self) -> str:
        process = self._process
        if process is None:
            return "the run was interrupted"
        process.join(5)
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 2**14))
        said = self._log.read().decode(errors="replace").partition("Fatal Python error")[0].split()
        code = process.exitcode or 0
        self.stop()
        how = f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with status {code}"
        return f"the process {how}" + (f", after printing: {' '.join(said)[-300:]}" if said else "")


@contextlib.contextmanager
def _hidden_main() -> Iterator[None]:
    """Keeps multiprocessing from running the caller's script again in the worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
