"""Starting the ranks' processes, asking them all at once, and ending them. Repro scripts copy all of this."""

import atexit
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from attn_conformance.backends.ranks.serving import receive, send, serve_afresh, serve_rank

STILL_WAITING = "Still waiting: "  # starts a line of the log that says where each rank is


def new_interpreter(connection: Connection) -> None:
    """Takes the place of this process, and runs the function that it is sent."""
    program = (
        "import pickle, sys",
        "from multiprocessing.connection import Connection",
        f"connection = Connection({inherited(connection)})",
        f"sys.path[:] = {sys.path!r}",
        "serve, *arguments = pickle.loads(connection.recv_bytes())",
        "serve(connection, *arguments)",
    )
    os.execv(sys.executable, [sys.executable, "-c", "\n".join(program)])


def inherited(file: Any) -> int:
    """The descriptor, which a new interpreter then has too."""
    os.set_inheritable(file.fileno(), True)
    return int(file.fileno())


def stack_behind(probe: Connection) -> list[tuple[str, int, str]]:
    """Empty if the rank has died, or is in a call that holds the GIL."""
    with suppress(EOFError, OSError):
        while probe.poll():  # answers that came too late
            probe.recv()
        probe.send(None)
        if probe.poll(0.2):
            return list(probe.recv())
    return []


class RankDied(Exception):
    pass


class RankRaised(Exception):
    def __init__(self, rank: int, error: Exception, place: str) -> None:
        super().__init__(f"rank {rank} raised {type(error).__name__}: {error} (at {place})")
        self.rank = rank
        self.error = error


class Group:
    """A process for each rank. One that fails may leave the others waiting for it, so they are then all ended."""

    def __init__(self, function: Any, ranks: int, device_type: str) -> None:
        # A worker ends by being killed, and would leave a file with a name behind.
        self.store = tempfile.TemporaryFile()  # noqa: SIM115
        self.connections: list[Connection] = []
        self.probes: list[Connection] = []  # on which a rank says where it is
        self.pids: list[int] = []
        self.forgotten: list[int] = []  # the calls that will have no backward pass
        self.calls = 0
        atexit.register(self.end)
        store = f"/proc/self/fd/{inherited(self.store)}"
        for rank in range(ranks):
            ours, theirs = Pipe()
            self.probes.append(ours)
            with theirs:
                self.start(function, rank, ranks, device_type, store, inherited(theirs))
        self.answers(torch.device("cpu"))

    def start(self, function: Any, *arguments: Any) -> None:
        """A fork takes no time, and a new interpreter takes seconds. But CUDA does not survive a fork."""
        afresh = torch.cuda.is_available()
        ours, theirs = Pipe()
        self.connections.append(ours)
        sys.stdout.flush()
        pid = os.fork()
        if pid:
            self.pids.append(pid)
            theirs.close()
            if afresh:
                module = sys.modules.get(getattr(function, "func", function).__module__)
                found = getattr(module, "__name__", ""), getattr(module, "__file__", None)
                ours.send_bytes(cloudpickle.dumps((serve_afresh, *found, cloudpickle.dumps(function), *arguments)))
            return
        status = 1
        try:
            if afresh:
                new_interpreter(theirs)
            for connection in self.connections:
                connection.close()
            serve_rank(theirs, function, *arguments)
        except SystemExit as leaving:
            status = leaving.code if isinstance(leaving.code, int) else 1
        except EOFError:  # whoever started it has gone
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def end(self) -> None:
        for pid in self.pids:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self.pids = []
        self.store.close()
        for probe in self.probes:
            probe.close()

    def ask(self, number: int, shards: list[list[Any]], options: dict[str, Any] | None, device: Any) -> list[Any]:
        """The forward pass of the call with this number, or without `options` its backward pass."""
        forgotten, self.forgotten[:] = self.forgotten[:], []
        for connection, tensors in zip(self.connections, shards, strict=True):
            with suppress(OSError):  # a rank that has died is found when its answer is awaited
                send(connection, (number, forgotten, tensors, options))
        return self.answers(device)

    def answers(self, device: Any) -> list[Any]:
        answers: dict[int, Any] = {}
        raised: list[RankRaised] = []
        began = time.monotonic()
        while waiting := [each for rank, each in enumerate(self.connections) if rank not in answers]:
            # After an exception, the others get a moment to raise it too, or to turn out to have died first.
            ready = wait(waiting, 0.5 if raised else max(0.5, (time.monotonic() - began) / 4))
            if not ready and raised:
                break
            if not ready and self.calls:
                print(STILL_WAITING + self.whereabouts(answers), file=sys.stderr, flush=True)
            for rank in [rank for rank, each in enumerate(self.connections) if each in ready]:
                try:
                    answers[rank], place = receive(self.connections[rank], device)
                except (EOFError, OSError):
                    raise RankDied(self.autopsy(rank)) from None
                if place:
                    raised.append(RankRaised(rank, answers[rank], place))
        if not raised:
            return [answers[rank] for rank in sorted(answers)]
        if len(raised) < len(self.connections) or len({type(each.error) for each in raised}) > 1:
            self.end()
        # The earliest kind is the cause. Of the ranks that raised it, the lowest is named, so that runs agree.
        alike = [each for each in raised if type(each.error) is type(raised[0].error)]
        first = min(alike, key=lambda each: each.rank)
        raise first.error if type(first.error).__name__ == "Unsupported" else first

    def autopsy(self, rank: int) -> str:
        code = os.waitstatus_to_exitcode(os.waitpid(self.pids.pop(rank), 0)[1])
        self.end()
        if code < 0:
            return f"rank {rank} was killed by {signal.Signals(-code).name}"
        return f"rank {rank} exited with status {code}"

    def whereabouts(self, answered: dict[int, Any]) -> str:
        """The line of its own code that each rank is at. Those in a collective wait for the one that is not."""
        said = []
        for rank, probe in enumerate(self.probes):
            if rank in answered:
                said.append(f"rank {rank} has returned")
                continue
            frames = stack_behind(probe)
            own = [
                f"{Path(file).name}:{line}"
                for file, line, _ in frames
                if "/torch/" not in file and "<frozen" not in file
            ]
            collective = [name for file, _, name in frames if "/torch/distributed/" in file and name != "wrapper"]
            doing = f"waits in {collective[-1]}" if collective else "is"
            said.append(f"rank {rank} {doing} at {own[0] if own else 'an unknown place'}")
        return "; ".join(said)
