"""The caller's side of the hosts: processes that run checks, and stay for the next.

A check needs threads, children and torch's global settings. In a process of its own it neither disturbs the caller's
nor depends on them, and ending that one process ends all the others.
"""

import atexit
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path

from attn_conformance.candidates.result import KernelResult
from attn_conformance.settings import Settings

IN_A_WORKER = "ATTN_CONFORMANCE_IN_CHECK"
# Each takes over a gigabyte, and keeps about four cores busy. Further threads wait for their turn.
_MOST_HOSTS = max(1, min(4, len(os.sched_getaffinity(0)) // 4)) if hasattr(os, "sched_getaffinity") else 1
# Libraries read these variables once, when they are imported or first reach the device.
_READ_ONCE = ("CUDA", "HIP", "ROCR", "NVIDIA", "TORCH_", "PYTORCH_", "ATEN_", "OMP_", "MKL_", "ONEDNN_", "DNNL_", "LD_")
_SECONDS_TO_END = 5


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """A kernel file that is yet to be written."""

    file_name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Order:
    """One check."""

    settings: Settings
    parcel: Parcel | None  # where `settings` names no backend
    called: str  # what messages call the candidate
    verbose: bool
    folder: Path
    path: list[str]
    environment: dict[str, str]


class Host:
    def __init__(self) -> None:
        self.read_once = _read_once()
        self._folder = tempfile.mkdtemp(prefix="attn-check-")
        self._connection, theirs = Pipe()
        environment = {"OMP_NUM_THREADS": "1", **os.environ} | {"PYTHONPATH": os.pathsep.join(_path_of_libraries())}
        with theirs, Path(self._folder, "host.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.host", str(theirs.fileno())],
                cwd=self._folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of a terminal's Ctrl-C, which is the caller's to act on
            )
        _running.add(self)

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and self.read_once == _read_once()

    def ask(self, order: Order) -> KernelResult | Exception:
        try:
            self._connection.send_bytes(pickle.dumps(order))
            return pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            log = Path(self._folder, "host.log")
            printed = log.read_text(errors="replace")[-2000:] if log.exists() else ""
            raise RuntimeError(f"the process that runs checks ended, so there is no verdict\n{printed}") from None

    def close(self) -> None:
        """The host ends its workers when it finds the connection closed."""
        _running.discard(self)
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def forget(self) -> None:
        self._connection.close()


_running: set[Host] = set()
# A place for each host, which holds None while that host is not running. The one used last is the warmest.
_idle: queue.LifoQueue[Host | None]


def run(order: Order) -> KernelResult:
    idle = _idle
    host = idle.get()
    try:
        if host and not host.is_usable:
            host.close()
            host = None
        host = host or Host()
        answer = host.ask(order)
    except BaseException:
        ended = host
        host = None
        if ended:
            ended.close()
        raise
    finally:
        idle.put(host)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _read_once() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_ONCE)}


def _path_of_libraries() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


@atexit.register
def close_all() -> None:
    for host in list(_running):
        host.close()


def _start_afresh() -> None:
    """A forked child must neither talk to its parent's hosts nor keep them alive."""
    global _idle
    while _running:
        _running.pop().forget()
    _idle = queue.LifoQueue()
    for _ in range(_MOST_HOSTS):
        _idle.put(None)


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)
