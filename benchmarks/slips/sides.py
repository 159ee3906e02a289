"""The two sides that hunt for slips: the suite, and the library's own tests. Each is a list of items to try."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Protocol

from attn_conformance.backends.adapters.engines import INTERPRETED
from attn_conformance.cases import Case
from attn_conformance.cases.drafts import cost
from attn_conformance.cases.revisions import REVISION
from attn_conformance.reports.baseline import Baseline, Move
from attn_conformance.reports.records import BROKEN, DIED, Verdict
from attn_conformance.runner import forkserver, messages
from attn_conformance.runner.agenda import draw_up
from attn_conformance.runner.describe import Description
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import Launcher
from attn_conformance.runner.resources import crowds
from attn_conformance.runner.scheduler import Job
from attn_conformance.runner.supervisor import Report, Worker
from attn_conformance.settings import Settings
from slips.board import VARIABLE
from slips.serving_tests import serve

_TIMEOUT = 120.0  # seconds for one item
_IN_A_GROUP = 1 if INTERPRETED else 8  # a group saves loading its kernels again
_CHEAP = 0 if INTERPRETED else 2**20  # in scores


class Runner(Protocol):
    """One process, which is replaced when it dies."""

    def survives(self, item: object) -> bool:
        """Makes the item's calls."""

    def outcome(self, item: object) -> Any:
        """Makes them, and judges the results."""


class Side(Protocol):
    groups: Sequence[Sequence[object]]  # the items, of which a group shares its compiled kernels

    def runner(self, board: Path) -> AbstractContextManager[Runner]: ...

    def regression(self, item: object, before: Any, after: Any) -> str | None:
        """Why a change from one outcome to the other would fail a pull request, if it would."""


def _in_groups(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _IN_A_GROUP] for start in range(0, len(items), _IN_A_GROUP)]


class Check(NamedTuple):
    backend: Description
    case: Case

    def __str__(self) -> str:
        return f"{self.backend.info.name} {self.case}"


class Suite:
    """A profile's cases in the suite's own workers, as a gate rules on them under a lock of the kernel without a slip.

    The spot checks are left out. They could only add to what is caught.
    """

    def __init__(self, backends: Sequence[str], profile: str) -> None:
        plan = Plan.of(Settings(profile=profile))
        self.whole_device = Lock()
        by_variant = []
        with Pool(backends, _TIMEOUT) as pool:
            pool.require()
            agenda = draw_up(plan, pool)
            cases = agenda.with_stand_ins(plan.cases.items())
            self._backends = pool.usable
            for backend in pool.usable:
                name = backend.info.name
                variants = pool.workers[backend.source].ask(messages.Variants(name, agenda.given_to(name, cases)))
                by_variant += [[Check(backend, case) for case in sorted(own, key=_turn)] for own in variants.values()]
        # A few cases of each variant first, since those catch most slips.
        by_variant.sort(key=len, reverse=True)
        self.groups = [group for turn in zip_longest(*map(_in_groups, by_variant)) for group in turn if group]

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

    def regression(self, item: Check, before: list[Verdict], after: list[Verdict]) -> str | None:
        lock = Baseline(REVISION)
        lock.add(item.backend.info, before)
        for verdict, move, was, _ in lock.compare_call(after, item.backend.info, revision=REVISION):
            if verdict.outcome in BROKEN and move != Move.SAME:
                return f"{verdict.clause} was {was}, and is {verdict.outcome}: {verdict.message}"
        return None


def _turn(case: Case) -> tuple[int, int]:
    """Mixes the families, and leaves the costly cases for last."""
    return max(cost(case), _CHEAP), zlib.crc32(case.id.encode())


class _SuiteRunner(NamedTuple):
    suite: Suite
    worker: Worker

    def survives(self, item: Check) -> bool:
        report = self._attempt(Job(item.case), item)
        return not any(stop.outcome in DIED for stop in report.answer.stops.values())

    def outcome(self, item: Check) -> list[Verdict]:
        job = Job(item.case)
        report = self._attempt(job, item)
        if report.starved:
            raise MemoryError(f"the device has no room for {item}")
        (findings,) = job.judge([report])
        return [finding.verdict(item.backend.info.name, item.case.id, clause) for clause, finding in findings.items()]

    def _attempt(self, job: Job, item: Check) -> Report:
        with self.suite.whole_device if crowds(item.case) else nullcontext():
            return job.attempt(self.worker, item.backend)


class LibraryTests:
    def __init__(self, file: Path, options: Sequence[str]) -> None:
        self.failing: dict[str, str] = {}  # with no slip on, so that they catch none
        self._arguments = [str(file), *options]
        with self.runner(Path(os.environ[VARIABLE])) as runner:
            tests = runner.start()
        self.groups = _in_groups(tests)

    @contextmanager
    def runner(self, board: Path) -> Iterator["_TestRunner"]:
        runner = _TestRunner(self._arguments, board)
        try:
            yield runner
        finally:
            runner.stop()

    def regression(self, item: str, before: str | None, after: str | None) -> str | None:
        if before:
            self.failing.setdefault(item, before)
        return None if before else after


class _TestRunner:
    def __init__(self, arguments: list[str], board: Path) -> None:
        self._arguments = arguments
        self._board = board
        self._process: BaseProcess | None = None

    def start(self) -> list[str]:
        self._connection, theirs = Pipe()
        environment = os.environ | {VARIABLE: str(self._board)}
        self._process = forkserver.CONTEXT.Process(target=serve, args=(theirs, self._arguments, environment))
        with theirs:
            self._process.start()
        return self._connection.recv()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None

    def survives(self, item: str) -> bool:
        self.outcome(item)
        return self._process is not None

    def outcome(self, item: str) -> str | None:
        """How the test fails, if it does."""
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
