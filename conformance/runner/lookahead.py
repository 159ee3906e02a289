"""Keeps the workers busy with the coming cases while the current one is judged."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from attn_conformance.cases import Case
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import Observation, Stop
from attn_conformance.reports.records import Outcome
from attn_conformance.runner.describe import Description
from attn_conformance.runner.panel import Panel
from attn_conformance.runner.supervisor import Worker

_CASES_PER_WORKER = 16
# Bounds the tensors that wait to be judged, at about 50 bytes an element. A case past it runs alone.
_MAX_ELEMENTS = 2**24


@dataclass
class Trial:
    """One case, handed to the workers of the backends that can express it."""

    expected: Expected
    calls: dict[str, Future[Observation]] = field(default_factory=dict)

    def observation(self, backend: Description) -> Observation:
        if reason := backend.capabilities.why_not(self.expected.case):
            return Observation(stops={"forward": Stop(Outcome.UNSUPPORTED, reason)})
        return self.calls[backend.info.name].result()


def call(worker: Worker, name: str, expected: Expected) -> Observation:
    return worker.observe("observe", name, expected.case, expected.clauses, {})


class Lookahead:
    def __init__(self, panel: Panel, expect: Callable[[Case], Expected], abandoned: Container[str]) -> None:
        self.panel, self._expect, self._abandoned = panel, expect, abandoned
        self._coming: deque[Case] = deque()
        self._started: dict[Case, Trial] = {}
        self._elements = 0

    def announce(self, cases: Iterable[Case]) -> None:
        self._coming = deque(cases)

    def take(self, case: Case, only: str | None = None) -> Trial:
        """The trial of `case`, which need not have been announced. Those announced before it are dropped."""
        self._fill()
        while case in self._started:
            trial = self._started.pop(next(iter(self._started)))
            self._elements -= self._weight(trial.expected.case)
            if trial.expected.case == case:
                return trial
        if case in self._coming:
            self._started.clear()
            self._elements = 0
            while self._coming.popleft() != case:
                pass
        return self._start(case, only)

    def drain(self) -> None:
        """Waits until no kernel is running."""
        wait([future for trial in self._started.values() for future in trial.calls.values()])

    def start_over(self, worker: Worker) -> None:
        """Replaces a worker's process, and does again whatever that process did ahead."""
        own = [
            (trial, name)
            for case, trial in self._started.items()
            for name in trial.calls
            if self.panel.worker_for(name, case) is worker
        ]
        wait([trial.calls[name] for trial, name in own if not trial.calls[name].cancel()])
        worker.stop()
        for trial, name in own:
            self._submit(trial, name)

    def _fill(self) -> None:
        while self._coming and len(self._started) < _CASES_PER_WORKER * (1 + len(self.panel.helpers)):
            weight = self._weight(self._coming[0])
            if self._started and self._elements + weight > _MAX_ELEMENTS:
                return
            case = self._coming.popleft()
            self._started[case] = self._start(case)
            self._elements += weight

    def _weight(self, case: Case) -> int:
        scores = case.scores if case.mask or case.bias else 0
        return (sum(case.q) + sum(case.kv)) * case.heads * case.d * (3 + len(self.panel.usable)) // 4 + scores

    def _start(self, case: Case, only: str | None = None) -> Trial:
        trial = Trial(self._expect(case))
        for backend in self.panel.usable:
            if only in (None, backend.info.name) and not backend.capabilities.why_not(case):
                self._submit(trial, backend.info.name)
        return trial

    def _submit(self, trial: Trial, name: str) -> None:
        worker, expected = self.panel.worker_for(name, trial.expected.case), trial.expected
        trial.calls[name] = worker.queue.submit(
            lambda: Observation() if name in self._abandoned else call(worker, name, expected)
        )
