"""Keeps the workers busy with the coming cases, and has those judged on spare cores, ahead of their turn."""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle

from attn_conformance.cases import Case
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import Observation, Stop
from attn_conformance.reports.records import Clause, Outcome, Verdict
from attn_conformance.runner.describe import Description
from attn_conformance.runner.panel import Panel
from attn_conformance.runner.placement import expected_of, is_large
from attn_conformance.runner.supervisor import Worker, WorkerFailed

_CASES_PER_WORKER = 32
# Bounds the results that wait to be judged, at about 20 bytes an element. A case past it runs alone.
_MAX_ELEMENTS = 2**24

Screened = dict[str, dict[Clause, Verdict]]


@dataclass
class Trial:
    """One case, handed to the workers of the backends that can express it."""

    expected: Expected
    family: str
    calls: dict[str, Future[Observation]] = field(default_factory=dict)
    screening: Future[Screened] | None = None

    def observation(self, backend: Description) -> Observation:
        if reason := backend.capabilities.why_not(self.expected.case):
            return Observation(stops={"forward": Stop(Outcome.UNSUPPORTED, reason)})
        return self.calls[backend.info.name].result()

    def screened(self) -> Screened:
        """Each backend's verdicts, where a judging process has found them."""
        with suppress(WorkerFailed):
            return self.screening.result() if self.screening else {}
        return {}


def call(worker: Worker, name: str, expected: Expected) -> Observation:
    return worker.observe("observe", name, expected.case, expected.clauses, {})


class Lookahead:
    def __init__(self, panel: Panel, abandoned: Container[str]) -> None:
        self.panel, self._abandoned = panel, abandoned
        self._traits = {backend.info.name: backend.traits for backend in panel.usable}
        self._judges = cycle(panel.judges)
        self._coming: deque[tuple[Case, str]] = deque()
        self._started: dict[Case, Trial] = {}
        self._elements = 0

    def announce(self, cases: Mapping[Case, str]) -> None:
        self._coming = deque(cases.items())

    def take(self, case: Case, family: str, only: str | None = None) -> Trial:
        """The trial of `case`, which need not have been announced. Those announced before it are dropped."""
        self._fill()
        if case not in self._started and (case, family) not in self._coming:
            return self._start(case, family, only)
        while True:
            first = next(iter(self._started))
            trial, self._elements = self._started.pop(first), self._elements - self._weight(first)
            if first == case:
                return trial
            self._fill()

    @contextmanager
    def paused(self, distrust: Worker | None = None) -> Iterator[None]:
        """No kernel runs ahead meanwhile. Whatever the worker `distrust` has done ahead is done again."""
        calls = [future for trial in self._started.values() for future in trial.calls.values()]
        wait([future for future in reversed(calls) if not future.cancel()])
        try:
            yield
        finally:
            for case, trial in self._started.items():
                again = [
                    name
                    for name, future in trial.calls.items()
                    if future.cancelled() or self.panel.worker_for(name, case) is distrust
                ]
                if again:
                    self._submit(trial, again)
                    self._screen(trial)

    def _fill(self) -> None:
        while self._coming and len(self._started) < _CASES_PER_WORKER * (1 + len(self.panel.helpers)):
            weight = self._weight(self._coming[0][0])
            if self._started and self._elements + weight > _MAX_ELEMENTS:
                return
            case, family = self._coming.popleft()
            self._started[case] = self._start(case, family)
            self._screen(self._started[case])
            self._elements += weight

    def _weight(self, case: Case) -> int:
        masks = case.scores // 8 if case.mask or case.bias else 0
        return (sum(case.q) + sum(case.kv)) * case.heads * case.d * len(self._traits) + masks

    def _start(self, case: Case, family: str, only: str | None = None) -> Trial:
        trial = Trial(expected_of(case, self.panel.on_gpu), family)
        able = (backend.info.name for backend in self.panel.usable if not backend.capabilities.why_not(case))
        self._submit(trial, [name for name in able if only in (None, name)])
        return trial

    def _submit(self, trial: Trial, names: list[str]) -> None:
        def run(worker: Worker, name: str) -> Observation:
            return Observation() if name in self._abandoned else call(worker, name, trial.expected)

        for name in names:
            worker = self.panel.worker_for(name, trial.expected.case)
            trial.calls[name] = worker.queue.submit(run, worker, name)

    def _screen(self, trial: Trial) -> None:
        case, calls = trial.expected.case, dict(trial.calls)
        if calls and self.panel.judges and not is_large(case):
            judge = next(self._judges)

            def run() -> Screened:
                observed = [(self._traits[name], future.result()) for name, future in calls.items()]
                return judge.ask("judge", case, trial.family, observed)

            trial.screening = judge.queue.submit(run)
