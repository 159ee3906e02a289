"""Judges one case on every backend: the path that the CLI, pytest and the fuzzer share."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.gate.ruling import Gate, Status
from attn_conformance.judge import pictures
from attn_conformance.judge.expected import Expected
from attn_conformance.judge.observation import Observation
from attn_conformance.judge.verdicts import Judgement, judge
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, Clause, Outcome, Verdict
from attn_conformance.repro import evidence
from attn_conformance.runner.describe import Description
from attn_conformance.runner.lookahead import Lookahead, Trial, call
from attn_conformance.runner.memory import ran_out, starved
from attn_conformance.runner.panel import Panel
from attn_conformance.runner.patience import Patience
from attn_conformance.runner.placement import expected_of, threads_for
from attn_conformance.runner.smallest import Smallest
from attn_conformance.runner.supervisor import WorkerFailed

_UNFILTERED = DIED | {Outcome.ERROR}
_FLAKY_TRIES = 16

Calls = list[tuple[str, Expected]]  # each with the name of its backend


class Session:
    def __init__(self, panel: Panel, gate: Gate, clauses: Collection[Clause] = ()) -> None:
        self.panel, self.gate, self.clauses = panel, gate, clauses
        self.backends = {backend.info.name: backend for backend in panel.usable}
        self.abandoned: dict[str, str] = {}
        self.red: set[str] = set()
        self._patience = {name: Patience(backend.info) for name, backend in self.backends.items()}
        self._confirmed: set[tuple[object, ...]] = set()
        self._smallest = Smallest()
        self._families: dict[Case, str] = {}
        self._ahead = Lookahead(panel, self.abandoned)

    def announce(self, cases: Mapping[Case, str]) -> None:
        """The cases and families that `judge` is about to get, in order, so that the workers can run ahead."""
        self._ahead.announce(cases)

    def judge(self, case: Case, family: str, only: str | None = None) -> list[Verdict]:
        """Every verdict on `case`, and any that replaces one on an earlier case."""
        backends = [b for name, b in self.backends.items() if name not in self.abandoned and only in (None, name)]
        trial, self._families[case] = self._ahead.take(case, family, only), family
        with threads_for(case):
            try:
                verdicts = self._judge(trial.expected, trial, backends)
            except RuntimeError as error:
                if trial.expected.device == "cpu" or not ran_out(str(error)):
                    raise
                verdicts = self._judge(Expected(case), trial, backends)  # a kernel has taken the GPU's memory
        for name in (backend.info.name for backend in backends):
            own = [verdict for verdict in verdicts if (verdict.backend, verdict.case) == (name, case.id)]
            if red := [verdict for verdict in own if self.status(verdict) == Status.NEW]:
                self.red.add(name)
            if any(v.outcome not in DECLINED for v in own) and (reason := self._patience[name].spend(case, red)):
                self.abandoned[name] = reason
        # A call that did not return cannot be filtered out: it leaves the chosen clauses unchecked.
        return [v for v in verdicts if not self.clauses or v.clause in self.clauses or v.outcome in _UNFILTERED]

    def status(self, verdict: Verdict) -> Status:
        return self.gate.status(verdict, self.backends[verdict.backend].info)

    def _judge(self, expected: Expected, trial: Trial, backends: list[Description]) -> list[Verdict]:
        if not trial.screening:  # the reference comes first, while the workers may still be at it
            for backend in sorted(backends, key=lambda backend: not backend.backward):
                if backend.info.name in trial.calls:
                    expected.reference(backend.traits.precision, backend.backward)
        observed, screened = [(backend, trial.observation(backend)) for backend in backends], trial.screened()
        verdicts = []
        for backend, observation in observed:
            judgement = Judgement(screened.get(backend.info.name, {}))
            if not judgement.verdicts or self._needs_tensors(expected.case, backend, judgement):
                judgement = judge(expected, backend.traits, observation, trial.family)
            verdicts += self._settle(expected, backend, observation, judgement)
        return verdicts

    def _needs_tensors(self, case: Case, backend: Description, judgement: Judgement) -> bool:
        """A judging process sends back verdicts alone, and evidence takes more."""
        failures = (verdict for verdict in judgement.verdicts.values() if verdict.outcome in BROKEN)
        return any(self._smallest.would_be(self.gate.label(verdict, backend.info), case) for verdict in failures)

    def _settle(
        self, expected: Expected, backend: Description, observation: Observation, judgement: Judgement
    ) -> list[Verdict]:
        name, family, blamed = backend.info.name, self._families[expected.case], []
        if any(ran_out(v.message) and self.status(v) != Status.KNOWN for v in judgement.verdicts.values()):
            # A leak or another process may have taken the memory, so only a try with it all says anything.
            observation = self._alone(backend, [(name, expected)])
            judgement = judge(expected, backend.traits, observation, family)
        flaky = [v for v in judgement.verdicts.values() if self.gate.was_unstable(v, backend.info)]
        for _ in range(_FLAKY_TRIES):
            if not any(judgement.verdicts[v.clause].outcome == Outcome.FAIL for v in flaky):
                break
            if judgement.checks is None:
                judgement = judge(expected, backend.traits, observation, family)
            again = judge(expected, backend.traits, self._afresh(backend, [(name, expected)]), family)
            failing = [v.clause for v in flaky if judgement.verdicts[v.clause].outcome == Outcome.FAIL]
            _mark_unstable(judgement, Judgement({c: v for c, v in again.verdicts.items() if c in failing}))
        if doubts := self._doubts(judgement, observation):
            if judgement.checks is None:  # it came from a judging process, and may now need evidence
                judgement = judge(expected, backend.traits, observation, family)
            second = judge(expected, backend.traits, self._afresh(backend, [(name, expected)]), family)
            self._confirmed.update(_kind(verdict) for verdict in second.verdicts.values() if verdict.outcome in BROKEN)
            deaths = [verdict for verdict in doubts if verdict.outcome in DIED]
            if deaths and observation.earlier and not any(v.outcome in DIED for v in second.verdicts.values()):
                judgement, blamed = second, self._blame(expected, backend, observation.earlier, deaths[0], second)
            else:
                _mark_unstable(judgement, second)
        return [self._finish(expected, backend, judgement, clause) for clause in judgement.verdicts] + blamed

    def _afresh(self, backend: Description, calls: Calls) -> Observation:
        observation = self._in_new_process(backend, calls)
        return self._alone(backend, calls) if starved(observation) else observation

    def _alone(self, backend: Description, calls: Calls) -> Observation:
        with self._ahead.paused():
            self.panel.free_memory(backend)
            return self._in_new_process(backend, calls)

    def _in_new_process(self, backend: Description, calls: Calls) -> Observation:
        """What the last of `calls` gives."""
        with self.panel.fresh(backend) as fresh:
            return [call(fresh, name, expected) for name, expected in calls][-1]

    def _doubts(self, judgement: Judgement, observation: Observation) -> list[Verdict]:
        """Failures to try again in a fresh worker: the first of each kind, and crashes that may be inherited."""
        return [
            verdict
            for verdict in judgement.verdicts.values()
            if verdict.outcome in BROKEN
            and self.status(verdict) != Status.KNOWN
            and (_kind(verdict) not in self._confirmed or (verdict.outcome == Outcome.CRASH and observation.earlier))
        ]

    def _blame(
        self, expected: Expected, backend: Description, earlier: tuple[str, Case], death: Verdict, alone: Judgement
    ) -> list[Verdict]:
        """A case died in a used worker and not in a fresh one. Finds out whether the case before it is the cause."""
        worker, (name, case) = self.panel.worker_for(backend.info.name, expected.case), earlier
        with self._ahead.paused(distrust=worker):
            worker.stop()
        replayed = self._afresh(backend, [(name, expected_of(case, self.panel.on_gpu)), (backend.info.name, expected)])
        if any(stop.outcome in DIED for stop in replayed.stops.values()):
            message = f"the call returned, and left the process so that the next call fails: {death.message}"
            verdict = Verdict(name, case.id, Clause.COMPLETES, Outcome.CRASH, message=message)
            return [self.gate.label(replace(verdict, family=self._families.get(case, "")), self.backends[name].info)]
        message = f"passed in a fresh worker, and gave `{death.outcome}` after other cases: {death.message}"
        alone.verdicts[death.clause] = replace(death, outcome=Outcome.UNSTABLE, message=message)
        return []

    def _finish(self, expected: Expected, backend: Description, judgement: Judgement, clause: Clause) -> Verdict:
        """Labels a verdict, and gives the smallest case so far of each kind of failure a picture and a script."""
        verdict = judgement.verdicts[clause]
        if verdict.outcome not in BROKEN:
            return verdict
        verdict, case = self.gate.label(verdict, backend.info), expected.case
        if not self._smallest.offer(verdict, case):
            return verdict
        worker, miss = self.panel.clerk(backend), judgement.misses.get(clause)
        picture = pictures.errors(expected, miss) if miss else None
        if miss and clause == Clause.MASK:
            recovery = worker.observe("recover", verdict.backend, case).results.get("recovery")
            picture = pictures.recovered_mask(expected, miss, recovery) if recovery else picture
        script = None
        with suppress(WorkerFailed):
            fault = evidence.fault(expected, backend.traits, judgement, clause)
            script = worker.ask("script", verdict.backend, case, fault)
        return replace(verdict, picture=picture, script=script)


def _kind(verdict: Verdict) -> tuple[object, ...]:
    cause = re.sub(r"\d+", "", verdict.message)[:120] if verdict.outcome == Outcome.RAISED else verdict.diagnosis
    return verdict.backend, verdict.clause, verdict.outcome, cause


def _mark_unstable(first: Judgement, second: Judgement) -> None:
    for clause, verdict in first.verdicts.items():
        again = second.verdicts.get(clause)
        if again and again.outcome != verdict.outcome and {again.outcome, verdict.outcome} & BROKEN:
            worse = verdict if verdict.outcome in BROKEN else again
            message = f"two runs gave `{verdict.outcome}` and `{again.outcome}`: {worse.message}"
            first.verdicts[clause] = replace(
                worse, outcome=Outcome.UNSTABLE, message=message, diagnosis=None, explanation="", follows=None
            )
