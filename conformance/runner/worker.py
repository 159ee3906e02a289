"""The worker process: the only place where a kernel, or a user's file, is run. One with no source only judges."""

import contextlib
import faulthandler
import fcntl
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attn_conformance import repro
from attn_conformance.backends import discovery
from attn_conformance.backends.base import Backend, Unsupported
from attn_conformance.backends.call import BadAnswer
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import Case
from attn_conformance.cases.words import InputError
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import Observation, Stop, Traits, to_bytes
from attn_conformance.judge.verdicts import judge
from attn_conformance.reports.records import Clause, Outcome, Verdict
from attn_conformance.runner.describe import Description, describe
from attn_conformance.runner.memory import finish_on_device, held_bytes
from attn_conformance.runner.steps import Step, Steps, why_not

_ADAPTERS = Path(discovery.__file__).parent
_PROGRAMMING_ERRORS = (AttributeError, ImportError, NameError, TypeError, LookupError)
# An exception that says one of these leaves the process's CUDA context unusable.
_DEVICE_FAULTS = (
    "illegal memory access",
    "device-side assert triggered",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "illegal address",
)


class Surroundings(NamedTuple):
    """As they were when the run began: under pytest, a user's fixture may have changed them since."""

    folder: Path
    path: list[str]
    environment: dict[str, str]


def serve(connection: Connection, source: str, log: str, surroundings: Surroundings) -> None:
    os.chdir(surroundings.folder)
    sys.path[:] = surroundings.path
    _detach(log, surroundings.environment)
    server = Server(connection, source)
    while True:
        method, arguments = pickle.loads(connection.recv_bytes())
        try:
            server.send("return", getattr(server, method)(*arguments))
        except BaseException as error:
            server.send("raise", str(error) if isinstance(error, InputError) else _summary(error))


def _detach(log: str, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.setsid()
    # The system kills this group, compilers included, when the parent's pipe closes, even if a kernel is hung.
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    faulthandler.enable()
    if "OMP_NUM_THREADS" not in environment:  # most cases are tiny, and several workers run at once
        torch.set_num_threads(1)


class Server:
    """Each public method is a request that the supervisor can make."""

    def __init__(self, connection: Connection, source: str) -> None:
        self.connection, self.source = connection, source
        self.backends: dict[str, Backend] = {}
        self.compiled: set[tuple[str, Hashable]] = set()
        self._held: list[tuple[object, ...]] = []  # messages that can wait for the next to be sent

    def send(self, *message: object) -> None:
        messages, self._held = [*self._held, message], []
        self.connection.send_bytes(pickle.dumps(messages, protocol=5))

    def load(self, prepare: tuple[str, ...]) -> list[str]:
        self.backends = {backend.name: backend for backend in (discovery.load(self.source) if self.source else ())}
        # Describing imports the library, in the environment that its adapter asks for.
        if [name for name in prepare if self.describe(name).info.arch.startswith("sm")]:
            with contextlib.suppress(RuntimeError):  # the first call meets it again, and is the one to report it
                finish_on_device()
        return list(self.backends)

    def describe(self, name: str) -> Description:
        return describe(self.backends[name], self.source)

    def variants(self, name: str, cases: list[Case]) -> list[list[Case]]:
        """`cases` grouped by the variant that they would compile, the smallest of each group first."""
        backend = self.backends[name]
        runnable = (case for case in sorted(cases, key=lambda case: case.size) if not why_not(backend, case))
        groups: dict[Hashable, list[Case]] = {}
        for case in runnable:
            groups.setdefault(backend.variant(case), []).append(case)
        return [group for variant, group in groups.items() if variant is not None]

    def free_gpu_memory(self) -> int | None:
        return torch.cuda.mem_get_info()[0] if torch.cuda.is_initialized() else None

    def variant(self, name: str, case: Case) -> Hashable:
        return self.backends[name].variant(case)

    def script(self, name: str, case: Case, fault: repro.Fault) -> str:
        backend = self.backends[name]
        if reason := why_not(backend, case):
            raise InputError(f"{name} cannot run {case}: {reason}")
        return repro.script(backend, self.source, case, fault)

    def observe(self, name: str, case: Case, clauses: Collection[Clause], overrides: dict[str, Any]) -> int:
        """Sends what each step gives. Returns how much memory the process holds afterwards."""
        backend = self.backends[name]
        if overrides and isinstance(backend, Kernel):
            backend = replace(backend, **overrides)
        if reason := why_not(backend, case):
            self._held.append(("stop", "forward", Stop(Outcome.UNSUPPORTED, reason)))
        else:
            self._run(backend, case, Steps(backend, case).plan(clauses))
        return held_bytes()

    def judge(
        self, case: Case, family: str, observed: list[tuple[Traits, Observation]]
    ) -> dict[str, dict[Clause, Verdict]]:
        expected = Expected(case)
        # A reference with gradients also serves the backends that have none.
        observed.sort(key=lambda pair: "backward" not in pair[1].results)
        return {traits.name: judge(expected, traits, seen, family).verdicts for traits, seen in observed}

    def recover(self, name: str, case: Case) -> None:
        self._run(self.backends[name], case, [("recovery", Steps(self.backends[name], case).recovery)])

    def _run(self, backend: Backend, case: Case, steps: Iterable[Step]) -> None:
        variant = backend.variant(case)
        may_compile = variant is not None and (backend.name, variant) not in self.compiled
        self.compiled.add((backend.name, variant))
        for step, run in steps:
            self.send("begin", step, may_compile)
            try:
                self._held.append(("results", step, to_bytes(run())))
            except BaseException as error:
                stop = _classify(error, backend, case)
                self._held.append(("stop", step, stop))
                if step == "forward" or stop.outcome == Outcome.CRASH:
                    return


def _classify(error: BaseException, backend: Backend, case: Case) -> Stop:
    if isinstance(error, Unsupported):
        return Stop(Outcome.UNSUPPORTED, str(error) or "declined by the kernel")
    if isinstance(error, BadAnswer):
        return Stop(Outcome.ERROR, str(error))
    if isinstance(error, SystemExit):
        return Stop(Outcome.CRASH, f"the kernel called exit({error.code!r})")
    if any(words in str(error) for words in _DEVICE_FAULTS) or _device_is_broken():
        return Stop(Outcome.CRASH, _summary(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    entered = any(frame.f_code.co_name in ("attend", "_differentiate", "finish_on_device") for frame in frames)
    in_our_code = Path(frames[-1].f_code.co_filename).is_relative_to(_ADAPTERS)
    deliberate = isinstance(error, Exception) and backend.refuses(error)
    if not entered or (in_our_code and isinstance(error, _PROGRAMMING_ERRORS) and not deliberate):
        return Stop(Outcome.ERROR, _summary(error))
    return Stop(Outcome.REFUSED if deliberate or case.optional else Outcome.RAISED, _summary(error))


def _device_is_broken() -> bool:
    """A failed launch is reported once, and is then gone. A fault on the device is reported for ever."""
    for _ in range(2 if torch.cuda.is_initialized() else 0):
        with contextlib.suppress(RuntimeError):
            finish_on_device()
            return False
    return torch.cuda.is_initialized()


def _summary(error: BaseException) -> str:
    text = " ".join(str(error).split())
    frames = traceback.extract_tb(error.__traceback__)
    frames = traceback.StackSummary.from_list([f for f in frames if not f.filename.startswith("<")])
    where = f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {text if len(text) <= 600 else f'{text[:400]} ... {text[-200:]}'}{where}"
