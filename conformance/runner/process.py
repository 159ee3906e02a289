"""Worker processes as the system sees them: starting, watching and killing one, and keeping some started ahead."""

import contextlib
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from attn_conformance.measure.answer import Stop
from attn_conformance.reports.records import Compiled
from attn_conformance.runner import forkserver, gpus, messages, worker

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_COMPILERS = {"ninja", "nvcc", "cicc", "ptxas", "cc1plus", "cc1", "clang", "clang++"}
_SECONDS_TO_GET_READY = 60
COMPILE_SECONDS = 1800.0
_starting = threading.Lock()


class Process:
    """Starts at once, and its first answer is the names of the backends that its source defines."""

    def __init__(self, launcher: "Launcher") -> None:
        forkserver.start()
        self._log = tempfile.NamedTemporaryFile(prefix="attn-worker-", suffix=".log")  # noqa: SIM115
        self.connection, theirs = forkserver.CONTEXT.Pipe()
        arguments = theirs, launcher.source, self._log.name, launcher.surroundings, launcher.role
        self._child = forkserver.CONTEXT.Process(target=worker.serve, args=arguments)
        self.request(messages.Load(launcher.prepare))
        with _starting, _hidden_main():
            self._child.start()
        theirs.close()

    def request(self, request: messages.Request[Any]) -> None:
        self._log.truncate(0)
        self.connection.send_bytes(pickle.dumps(request, protocol=5))

    def adopt(self, launcher: "Launcher") -> bool:
        """For a blank, whose first answer is then that of a new process of `launcher`. False if it has died."""
        try:
            for _ in ("Load", "GetReady"):
                if not self.connection.poll(_SECONDS_TO_GET_READY):
                    return False
                (note,) = pickle.loads(self.connection.recv_bytes())
                if not isinstance(note, messages.Done):
                    return False
            self.request(messages.Adopt(launcher.source, launcher.surroundings, launcher.prepare))
        except (EOFError, OSError):
            return False
        return True

    def is_alive(self) -> bool:
        return self._child.is_alive()

    def is_compiling(self) -> bool:
        if self._is_childless():  # which is far quicker to tell, since psutil reads every process
            return False
        with contextlib.suppress(psutil.Error):
            return any(each.name() in _COMPILERS for each in psutil.Process(self._child.pid).children(recursive=True))
        return False

    def _is_childless(self) -> bool:
        try:
            threads = Path(f"/proc/{self._child.pid}/task").iterdir()
            return not any((thread / "children").read_text() for thread in threads)
        except OSError:
            return False

    def kill(self, wait: bool = True) -> None:
        """Without `wait`, the system may still be freeing the process's GPU memory."""
        assert self._child.pid is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.is_compiling():  # a build that is killed outright leaves its lock file, and the next one hangs
                os.killpg(self._child.pid, signal.SIGINT)
                self._child.join(1)
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.kill()
        self._child.join(30 if wait else 0)
        self._log.close()

    def output(self) -> str:
        """What it has printed since the last request."""
        return Path(self._log.name).read_text(errors="replace")

    def autopsy(self) -> str:
        self._child.join(5)
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 2**14))
        printed = self._log.read().decode(errors="replace")
        words = printed.partition("Fatal Python error")[0].split()  # what follows is faulthandler's traceback
        code = self._child.exitcode or 0
        if -32 < code < 0:
            cause = f"the process was killed by {signal.Signals(-code).name}"
        else:
            cause = f"the process exited with status {code}"
        if words:
            cause += f", after printing: {' '.join(words)[-300:]}"
        return cause


class Launcher:
    """Hands out new processes for one library or kernel file."""

    def __init__(self, source: str, role: worker.Role | None = None, blanks: "Blanks | None" = None) -> None:
        self.source = source
        self.role = role or worker.Role()
        self.surroundings = messages.Surroundings(Path.cwd(), list(sys.path), gpus.worker_environment())
        self.prepare: tuple[str, ...] = ()  # the backends whose library and device a new process sets up
        self.spares = 0
        self.patience = COMPILE_SECONDS  # for the source's code where `--timeout` does not hold, as in loading it
        self.compiled: list[Compiled] = []  # by its processes, as they tell of it
        self.declined_steps: defaultdict[str, dict[str, Stop]] = defaultdict(dict)  # by backend
        self.closed = False
        self._blanks = blanks
        self._ready: deque[Process] = deque()
        self._lock = threading.Lock()

    def take(self) -> Process:
        with self._lock:
            return self._ready.popleft() if self._ready else self._new()

    def _new(self) -> Process:
        blank = self._blanks.take(self) if self._blanks else None
        return blank or Process(self)

    def stock(self, least: int = 0) -> None:
        """Setting up CUDA and a library is slow, and crashes come in runs, so after one the next start ahead."""
        with self._lock:
            while len(self._ready) < max(least, self.spares) and not self.closed:
                self._ready.append(self._new())

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._ready:
                self._ready.pop().kill(wait=False)


class Blanks:
    """Processes that are started ahead, and have no source yet. Each serves one kernel, and then ends."""

    # A kernel's watcher; and its own worker, that of its second try, its clerk, that of a script, and one for the next.
    _WANTED = ((worker.Role(guards=True), 1), (worker.Role(), 5))

    def __init__(self) -> None:
        self.on_gpu = False  # whether they are to set up CUDA, which takes a second or so
        self._ready = {role: deque[Process]() for role, _ in self._WANTED}
        self._launchers = {role: Launcher("", role) for role in self._ready}
        self._stocking = ThreadPoolExecutor(1)

    def take(self, launcher: Launcher) -> Process | None:
        try:
            process = self._ready[launcher.role].popleft()
        except LookupError:
            return None
        if process.adopt(launcher):
            return process
        process.kill(wait=False)
        return None

    def stock(self) -> None:
        """Returns at once, since the next kernel may be waiting. One that finds no blank starts a process itself."""
        self._stocking.submit(self._stock)

    def _stock(self) -> None:
        for role, count in self._WANTED:
            while len(self._ready[role]) < count:
                process = Process(self._launchers[role])
                process.request(messages.GetReady(self.on_gpu))
                self._ready[role].append(process)

    def release(self) -> None:
        self._stocking.submit(self._release).result()

    def _release(self) -> None:
        for ready in self._ready.values():
            while ready:
                ready.pop().kill()


@contextlib.contextmanager
def _hidden_main() -> Iterator[None]:
    """Keeps multiprocessing from running the caller's script again in the worker."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
