"""Keeps the workers busy with the coming cases, and has those judged on spare cores, ahead of their turn."""

import sys
from collections import deque
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from threading import Lock

from attn_conformance.backends.layouts import LAYOUTS
from attn_conformance.cases import Case, families, tensors
from attn_conformance.cases.tailoring import FOR_GPUS
from attn_conformance.clauses import WATCHED
from attn_conformance.clauses.completes import BACKWARD_STEP, FORWARD_STEP
from attn_conformance.judge import exercised, judge_all, unmeasured
from attn_conformance.measure.answer import Answer, Stop
from attn_conformance.measure.findings import Findings
from attn_conformance.measure.sightings import AtGuards, Sighting
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.records import Outcome
from attn_conformance.runner import messages
from attn_conformance.runner.agenda import Agenda
from attn_conformance.runner.describe import Description
from attn_conformance.runner.guarding import Guarding
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.resources import crowds, elements, is_large
from attn_conformance.runner.sanitizer import Sanitizing
from attn_conformance.runner.spot_checks import SpotChecks
from attn_conformance.runner.supervisor import Report, Worker, WorkerFailed

_CASES_PER_WORKER = 512  # enough to keep it busy while a judge or a watcher starts
_CASES_AT_A_TIME = 32
_SLOW_SECONDS = 5.0  # a Triton kernel that is wrong everywhere has failed by then, with the cores to itself
# Bounds the results that wait to be judged, at about 20 bytes an element.
_ELEMENTS_PER_WORKER = 2**24
_RUNS_ALONE = 2**26  # elements


@dataclass
class Job:
    """One case, handed to the workers of the backends that can express it."""

    case: Case
    attempts: dict[str, Future[Report]] = field(default_factory=dict)
    judged: Future[None] | None = None  # done once a judging process has had its turn
    family: str = ""
    spot_checks: dict[str, tuple[Clause, ...]] = field(default_factory=dict)  # by backend
    watched: dict[str, Future[Sighting | None]] = field(default_factory=dict)  # by backend

    def __post_init__(self) -> None:
        spot_checks = set[Clause]().union(*self.spot_checks.values())
        self.clauses = tuple(exercised(tensors.outline(self.case), spot_checks))

    def sighting(self, name: str) -> Sighting | None:
        """What guard pages or a sanitizer saw of a backend. It waits for the watcher."""
        return self.watched[name].result() if name in self.watched else None

    def asks(self, name: str, clause: Clause) -> bool:
        return clause not in SPOT_CHECKS or clause in self.spot_checks.get(name, ())

    def why_not(self, backend: Description) -> str | None:
        """The reasons that are known without asking a worker."""
        if reason := backend.capabilities.why_not(self.case):
            return reason
        if self.family in families.FOR_GPUS and backend.info.arch == "cpu":
            return FOR_GPUS
        return None

    def attempt(self, worker: Worker, backend: Description, overrides: Mapping[str, str] = {}) -> Report:
        """`overrides` are options of `@kernel`, in place of those declared."""
        info = backend.info
        clauses = tuple(clause for clause in self.clauses if self.asks(info.name, clause))
        report = worker.attempt(messages.Attempt(info.name, self.case, clauses, dict(overrides)))
        report.answer.precision = info.precision
        report.answer.lse_base = backend.lse_base
        report.answer.claims = info.claims
        return report

    def judge(self, reports: list[Report], judging_process: Worker | None = None) -> list[Findings]:
        """Gives findings to the reports that have none yet."""
        waiting = [report for report in reports if report.awaits_judging]
        if waiting:
            found = self._findings([report.answer for report in waiting], judging_process)
            for report, findings in zip(waiting, found, strict=True):
                report.findings = findings
        return [unmeasured(each.answer, self.clauses) if each.findings is None else each.findings for each in reports]

    def _findings(self, answers: list[Answer], judging_process: Worker | None) -> list[Findings]:
        if judging_process:
            return judging_process.ask(messages.Judge(self.case, self.clauses, answers))
        return judge_all(tensors.build(self.case), answers, self.clauses)

    def reports(self, backends: list[Description]) -> list[Report]:
        """Waits for the workers."""
        with suppress(WorkerFailed):  # what a judging process leaves undone, `judge` does here
            if self.judged:
                self.judged.result()
        return [self._report(backend) for backend in backends]

    def _report(self, backend: Description) -> Report:
        if reason := self.why_not(backend):
            return Report(Answer(stops={FORWARD_STEP.name: Stop(Outcome.UNSUPPORTED, reason)}))
        return self.attempts[backend.info.name].result()


class RunAhead:
    """Starts the jobs of a window of coming cases. Each worker, watcher and judging process has a queue of its own."""

    def __init__(self, pool: Pool, abandoned: Container[str], spot_checks: SpotChecks, agenda: Agenda) -> None:
        self.pool = pool
        self._turns = agenda.turns
        self._few_variants = agenda.few_variants
        self._abandoned = abandoned
        self._spot_checks = spot_checks
        self._backends = {backend.info.name: backend for backend in pool.usable}
        self._watching = {name: self._way_of_watching(backend) for name, backend in self._backends.items()}
        self._judges = cycle(pool.judges)
        self._coming: deque[Case] = deque()
        self._families: Mapping[Case, str] = {}
        self._started: dict[Case, Job] = {}
        self._elements = 0  # the sum of the started cases' weights
        self._whole_device = Lock()
        self._useless: set[Worker] = set()  # helpers that could not start, or found no memory
        self._apart: dict[str, Worker] = {}  # by backend; called from the queue of the worker that it left

    def _way_of_watching(self, backend: Description) -> Sanitizing | Guarding:
        if self.pool.sanitize and self.pool.sanitizes(backend):
            return Sanitizing(backend.info.name, self.pool.sanitize)
        return Guarding(backend.info.name, whole_words=self._few_variants and backend.compiles)

    def announce(self, cases: Mapping[Case, str]) -> None:
        self._coming = deque(case for case in cases if self._takers(case))
        self._families = cases

    def take(self, case: Case, family: str, only: str | None = None) -> Job:
        """The job of `case`, which need not have been announced. Those announced before it are dropped."""
        self._fill()
        if case not in self._started and case not in self._coming:
            return self._start(case, family, only)
        while True:
            first = next(iter(self._started))
            job = self._started.pop(first)
            self._elements -= self._weight(first)
            if first == case:
                self._fill_while_compiling(job)
                return job
            self._fill()

    def _fill_while_compiling(self, job: Job) -> None:
        """Or the workers whose first cases are not yet in the window would wait for this one's compiler."""
        patience = 0 if self.pool.helpers_started else _SLOW_SECONDS
        if self.pool.helpers and wait(job.attempts.values(), patience).not_done:
            while self._fill():
                pass

    def cancel(self) -> None:
        """Drops what has not begun. A worker that is compiling is left to it, and ends with the pool."""
        self._coming.clear()
        for job in self._started.values():
            for future in (*job.attempts.values(), *job.watched.values(), job.judged):
                if future:
                    future.cancel()
        self._started.clear()
        self._elements = 0

    @contextmanager
    def paused(self, distrust: Worker | None = None) -> Iterator[None]:
        """No kernel runs ahead meanwhile. Whatever the worker `distrust` has done ahead is done again."""
        attempts = [future for job in self._started.values() for future in job.attempts.values()]
        # From the back, so that a worker that finishes one attempt does not get to start the next.
        under_way = [future for future in reversed(attempts) if not future.cancel()]
        wait(under_way)
        wait([future for job in self._started.values() for future in job.watched.values()])
        for apart in self._apart.values():
            if distrust and apart.launcher is distrust.launcher:
                apart.stop()
        try:
            yield
        finally:
            for case, job in self._started.items():
                again = [
                    name
                    for name, future in job.attempts.items()
                    if future.cancelled() or (distrust and self.pool.lane_for(name, case).worker is distrust)
                ]
                if again:
                    self._submit(job, again)
                    self._have_judged(job)

    def _fill(self) -> bool:
        """Whether it started any case."""
        before = len(self._started)
        workers = 1 + len(self.pool.helpers)
        most = _CASES_PER_WORKER * workers
        # A few at a time, so that the first verdicts do not wait for the whole window to be made.
        for _ in range(min(_CASES_AT_A_TIME, len(self._coming), most - len(self._started))):
            weight = self._weight(self._coming[0])
            if self._started and self._elements + weight > _ELEMENTS_PER_WORKER * workers:
                break
            case = self._coming.popleft()
            self._started[case] = self._start(case, self._families[case])
            self._have_judged(self._started[case])
            self._elements += weight
        return len(self._started) > before

    def _weight(self, case: Case) -> int:
        """A case that would crowd a device runs alone, and other large ones send back no results."""
        if elements(case) > _RUNS_ALONE:
            return sys.maxsize
        sending = sum(not is_large(case, backend.info.arch != "cpu") for backend in self._takers(case).values())
        return elements(case) * sending

    def _takers(self, case: Case) -> dict[str, Description]:
        if case not in self._turns:
            return self._backends
        return {name: self._backends[name] for name in self._turns[case].takers}

    def _start(self, case: Case, family: str, only: str | None = None) -> Job:
        takers = self._takers(case)
        from_smoke = self._turns[case].from_smoke if case in self._turns else set()
        spot_checks = {
            name: self._spot_checks.of(case, family, backend, from_smoke=name in from_smoke)
            for name, backend in takers.items()
        }
        job = Job(case, family=family, spot_checks=spot_checks)
        able = [name for name, backend in takers.items() if not job.why_not(backend)]
        self._submit(job, [name for name in able if only in (None, name)])
        return job

    def _device_for(self, case: Case) -> AbstractContextManager[object]:
        return self._whole_device if crowds(case) else nullcontext()

    def _is_ready(self, helper: Worker) -> bool:
        if helper not in self._useless:
            try:
                helper.start()
            except WorkerFailed:
                self._useless.add(helper)
        return helper not in self._useless

    def _set_apart(self, name: str, worker: Worker) -> None:
        """Gives a CPU backend that has crashed a process of its own, so that its neighbours need not load again."""
        backend = self._backends[name]
        has_neighbours = sum(other.source == backend.source for other in self._backends.values()) > 1
        has_one_worker = not (backend.compiles or backend.compiles_each_shape)
        if name not in self._apart and backend.info.arch == "cpu" and has_neighbours and has_one_worker:
            self._apart[name] = self.pool.add_helper(worker)

    def _submit(self, job: Job, names: list[str]) -> None:
        def attempt(worker: Worker, name: str) -> Report:
            with self._device_for(job.case):
                if name in self._abandoned:
                    return Report()
                report = job.attempt(self._apart.get(name, worker), self._backends[name])
            if any(stop.outcome == Outcome.CRASH for stop in report.answer.stops.values()):
                self._set_apart(name, worker)
            return report

        def run(worker: Worker, name: str) -> Report:
            main = self.pool.workers[self._backends[name].source]
            if worker is main:
                return attempt(worker, name)
            # That a further process cannot be had says nothing of the kernel, so the main one takes over.
            if self._is_ready(worker):
                report = attempt(worker, name)
                if not report.starved:
                    return report
                self._useless.add(worker)
            return main.queue.submit(attempt, main, name).result()

        for name in names:
            job.attempts[name] = self.pool.lane_for(name, job.case).submit(partial(run, name=name))
            self._watch(job, self._backends[name])

    def _watch(self, job: Job, backend: Description) -> None:
        name = backend.info.name
        wanted = job.asks(name, WATCHED[AtGuards.tool]) or self.pool.sanitizes(backend)
        if not wanted or LAYOUTS[backend.layout].merges:
            return
        attempt = job.attempts[name]
        watching = self._watching[name]

        def run(worker: Worker) -> Sighting | None:
            # The case's own call comes first, since it tells which passes return at all.
            stops = attempt.result().answer.stops
            stop = stops.get(FORWARD_STEP.name) or stops.get(BACKWARD_STEP.name)
            with self._device_for(job.case):
                if stop and stop.outcome == Outcome.CRASH:
                    return watching.explain(worker, job.case, stop)
                if FORWARD_STEP.name in stops or name in self._abandoned:
                    return None
                return watching.check(worker, job.case, backward=stop is None)

        job.watched[name] = self.pool.watched_lane_for(backend, job.case).submit(run)

    def _have_judged(self, job: Job) -> None:
        attempts = list(job.attempts.values())
        if not attempts or not self.pool.judges:
            return
        process = next(self._judges)

        def run() -> None:
            job.judge([future.result() for future in attempts], process)

        job.judged = process.queue.submit(run)
