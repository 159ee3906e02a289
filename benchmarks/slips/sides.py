"""The two sides that hunt for slips: the suite, and the library's own tests. Each is a list of items to try."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import Pipe
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Protocol

from attn_conformance.cases import Case
from attn_conformance.cases.drafts import cost
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports.records import DIED
from attn_conformance.runner import messages
from attn_conformance.runner.agenda import draw_up
from attn_conformance.runner.describe import Description
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import Launcher
from attn_conformance.runner.resources import crowds
from attn_conformance.runner.scheduler import Job
from attn_conformance.runner.supervisor import Report, Worker
from attn_conformance.settings import Settings
from slips import serving_tests
from slips.board import VARIABLE

_TIMEOUT = 60.0  # seconds for one item
_TESTS_IN_A_GROUP = 16


class Runner(Protocol):
    """One process, which is replaced when it dies."""

    def survives(self, item: object) -> bool:
        """Makes the item's calls."""

    def failure(self, item: object) -> str | None:
        """Makes them, and says why the item fails, if it does."""


class Side(Protocol):
    groups: Sequence[Sequence[object]]  # the items, of which a group shares its compiled kernels

    def runner(self, board: Path) -> AbstractContextManager[Runner]: ...


class Check(NamedTuple):
    backend: Description
    case: Case

    def __str__(self) -> str:
        return f"{self.backend.info.name} {self.case}"


class Suite:
    """A profile's cases, in the suite's own workers, under its judge and its shipped deviations.

    The spot checks are left out. They could only add to what is caught.
    """

    def __init__(self, backends: Sequence[str], profile: str) -> None:
        settings = Settings(profile=profile)
        plan = Plan.of(settings)
        self.gate = Gate(settings)
        self.whole_device = Lock()
        self.groups: list[list[Check]] = []
        with Pool(backends, _TIMEOUT) as pool:
            pool.require()
            agenda = draw_up(plan, pool)
            cases = agenda.with_stand_ins(plan.cases.items())
            self._backends = pool.usable
            for backend in pool.usable:
                name = backend.info.name
                variants = pool.workers[backend.source].ask(messages.Variants(name, agenda.given_to(name, cases)))
                self.groups += [[Check(backend, case) for case in sorted(own, key=cost)] for own in variants.values()]
        self.groups.sort(key=len, reverse=True)

    @contextmanager
    def runner(self, board: Path) -> Iterator["_SuiteRunner"]:
        launcher = Launcher(self._backends[0].source)
        launcher.surroundings.environment[VARIABLE] = str(board)
        launcher.prepare = tuple(backend.info.name for backend in self._backends)
        launcher.spares = 1
        try:
            with Worker(launcher, _TIMEOUT) as worker:
                yield _SuiteRunner(self, worker)
        finally:
            launcher.close()


class _SuiteRunner(NamedTuple):
    suite: Suite
    worker: Worker

    def survives(self, item: Check) -> bool:
        report = self._attempt(Job(item.case), item)
        return not any(stop.outcome in DIED for stop in report.answer.stops.values())

    def failure(self, item: Check) -> str | None:
        job = Job(item.case)
        report = self._attempt(job, item)
        if report.starved:
            raise MemoryError(f"the device has no room for {item}")
        (findings,) = job.judge([report])
        info = item.backend.info
        verdicts = [finding.verdict(info.name, item.case.id, clause) for clause, finding in findings.items()]
        red = self.suite.gate.sort(verdicts, [info], ()).red
        return f"{red[0].clause}: {red[0].outcome}: {red[0].message}" if red else None

    def _attempt(self, job: Job, item: Check) -> Report:
        with self.suite.whole_device if crowds(item.case) else nullcontext():
            return job.attempt(self.worker, item.backend)


class LibraryTests:
    def __init__(self, file: Path, options: Sequence[str]) -> None:
        self._command = [sys.executable, "-m", serving_tests.__name__, str(file), *options]
        with self.runner(Path(os.environ[VARIABLE])) as runner:
            tests = runner.start()
        self.groups = [tests[start : start + _TESTS_IN_A_GROUP] for start in range(0, len(tests), _TESTS_IN_A_GROUP)]

    @contextmanager
    def runner(self, board: Path) -> Iterator["_TestRunner"]:
        runner = _TestRunner(self._command, board)
        try:
            yield runner
        finally:
            runner.stop()


class _TestRunner:
    def __init__(self, command: list[str], board: Path) -> None:
        self._command = command
        self._board = board
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> list[str]:
        self._connection, theirs = Pipe()
        environment = os.environ | {VARIABLE: str(self._board), serving_tests.CONNECTION: str(theirs.fileno())}
        with theirs:
            self._process = subprocess.Popen(self._command, env=environment, pass_fds=[theirs.fileno()])
        return self._connection.recv()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None

    def survives(self, item: str) -> bool:
        self.failure(item)
        return self._process is not None

    def failure(self, item: str) -> str | None:
        if self._process is None:
            self.start()
        self._connection.send(item)
        try:
            failure, is_spoilt = self._connection.recv() if self._connection.poll(_TIMEOUT) else ("it hangs", True)
        except EOFError:
            failure = "the process died"
            is_spoilt = True
        if is_spoilt:
            self.stop()
        if failure and "out of memory" in failure:
            raise MemoryError(f"the device has no room for {item}")
        return failure
