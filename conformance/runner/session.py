"""Judges one case on the backends that are given it: the path that the CLI, pytest and the fuzzer share."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.clauses import STEPS
from attn_conformance.clauses.completes import FORWARD_STEP
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.judge import with_sighting
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.phases import harms_the_model
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, Closing, Outcome, Verdict
from attn_conformance.runner.agenda import Agenda
from attn_conformance.runner.describe import Description
from attn_conformance.runner.evidence import Evidence
from attn_conformance.runner.giving_up import GiveUpRule
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.ranks import with_its_rank
from attn_conformance.runner.recorder import now
from attn_conformance.runner.resources import threads
from attn_conformance.runner.retries import Blame, Retries
from attn_conformance.runner.scheduler import Job, RunAhead
from attn_conformance.runner.spot_checks import SpotChecks
from attn_conformance.runner.supervisor import Report

_UNFILTERED = DIED | {Outcome.ERROR}


def _is_news(verdict: Verdict) -> bool:
    return not verdict.known or harms_the_model(verdict, verdict.known)


class Session:
    def __init__(
        self,
        pool: Pool,
        gate: Gate,
        clauses: Collection[Clause] = (),
        named: Collection[Case] = (),
        *,
        standalone_scripts: bool = True,
        agenda: Agenda | None = None,
    ) -> None:
        self.agenda = agenda or Agenda()
        self.pool = pool
        self.gate = gate
        self.clauses = clauses
        self.backends = {backend.info.name: backend for backend in pool.usable}
        self.abandoned: dict[str, str] = {}
        self.red: dict[str, list[Verdict]] = {}  # the unexpected failures of each backend that has any
        self._give_up = {name: GiveUpRule(backend.info) for name, backend in self.backends.items()}
        self._families: dict[Case, str] = {}
        self._ahead = RunAhead(pool, self.abandoned, SpotChecks(clauses, named), self.agenda)
        self._retries = Retries(pool, gate, self._ahead)
        self._evidence = Evidence(pool, standalone_scripts)

    def announce(self, cases: Mapping[Case, str]) -> None:
        """The cases that `judge` is about to get, in order, so that the workers can run ahead."""
        self._ahead.announce(cases)

    def stop_running_ahead(self) -> None:
        self._ahead.cancel()

    def recall(self, failures: Iterable[Verdict], *, of_known: bool = True) -> list[Verdict]:
        """The failures of an earlier attempt, with scripts. Their cases run again, but they keep their outcomes.

        It comes after `scripts`, which would give the second run's own verdicts.
        """
        self._give_up.clear()  # every case has been judged, and these few would look like a streak
        scripted = []
        kept = {(failure.case, failure.failure_kind): failure for failure in failures if of_known or _is_news(failure)}
        for case, family, name in dict.fromkeys((each.case, each.family, each.backend) for each in kept.values()):
            self.judge(Case.parse(case), family, only=name)
        for again in self._evidence.scripts(lambda verdict: (verdict.case, verdict.failure_kind) in kept):
            failure = kept[again.case, again.failure_kind]
            scripted.append(replace(failure, script=again.script, trial=again.trial))
        return scripted

    def scripts(self, *, of_known: bool = True, stopped: bool = False) -> list[Verdict]:
        """Verdicts that take the place of earlier ones, to give the smallest case of each kind of failure a script.

        Without `of_known`, a known deviation gets one only where it harms a model. A run that `stopped` at its first
        red case is in a hurry, and also has none for a failure that follows from another.
        """

        def is_wanted(verdict: Verdict) -> bool:
            is_news = _is_news(verdict)
            if stopped and (not is_news or verdict.follows in (self.clauses or list(Clause))):
                return False
            return self._is_wanted(verdict) and (of_known or is_news)

        return self._evidence.scripts(is_wanted)

    def closing(self, cases: int, stopped_at: str | None = None) -> Closing:
        return Closing(now(), cases, self.abandoned, stopped_at, self.pool.take_compiled().rounded())

    def judge(self, case: Case, family: str, only: str | None = None) -> list[Verdict]:
        """Every verdict on `case`, and any that replaces one on an earlier case."""
        self._families[case] = family
        names = [name for name in self.backends if name not in self.abandoned and only in (None, name)]
        turn = self.agenda.turns.get(case)
        if turn is None:
            return self._call(case, family, names, only)
        # One verdict says all that there is to say of a case that a backend is not given.
        clause = next(iter(self.clauses), STEPS[FORWARD_STEP])
        verdicts = [
            Verdict(name, case.id, clause, Outcome.UNSUPPORTED, family=family, message=turn.declined[name])
            for name in names
            if name in turn.declined
        ]
        takers = [name for name in names if name in turn.takers]
        return verdicts + self._call(case, family, takers, only) if takers else verdicts

    def _call(self, case: Case, family: str, names: list[str], only: str | None) -> list[Verdict]:
        backends = [self.backends[name] for name in names]
        verdicts = list[Verdict]()
        with threads(1):  # more would only fight the workers for cores
            job = self._ahead.take(case, family, only)
            reports = job.reports(backends)
            for backend, report, findings in zip(backends, reports, job.judge(reports), strict=True):
                verdicts += self._verdicts(job, backend, report, findings)
        return [verdict for verdict in verdicts if self._is_wanted(verdict)]

    def _is_wanted(self, verdict: Verdict) -> bool:
        # A call that did not return cannot be filtered out: it leaves the chosen clauses unchecked.
        return not self.clauses or verdict.clause in self.clauses or verdict.outcome in _UNFILTERED

    def _verdicts(self, job: Job, backend: Description, report: Report, findings: Findings) -> list[Verdict]:
        name = backend.info.name
        findings, blame = self._retries.settle(job, backend, report, findings)
        findings = {clause: finding for clause, finding in findings.items() if job.asks(name, clause)}
        # A watcher confirms what it sees by itself, so its part comes in after the second tries.
        findings = with_sighting(findings, replace(report.answer, sighting=job.sighting(name)))
        verdicts = []
        for clause, finding in findings.items():
            verdict = finding.verdict(name, job.case.id, clause, self._families[job.case])
            if verdict.outcome in BROKEN:
                verdict = self.gate.label(with_its_rank(verdict, finding.lead, backend, job.case), backend.info)
                verdict = self._evidence.attach(verdict, finding, backend, job.case)
            verdicts.append(verdict)
        self._count(backend, job.case, verdicts)
        if blame:
            verdicts.append(self._on_earlier_case(blame, backend))
        return verdicts

    def _count(self, backend: Description, case: Case, verdicts: list[Verdict]) -> None:
        """Keeps the unexpected failures, and gives up on a backend that has had too many."""
        name = backend.info.name
        red = [verdict for verdict in verdicts if self.gate.status(verdict, backend.info) == Standing.NEW]
        if red:
            self.red.setdefault(name, []).extend(red)
        if all(verdict.outcome in DECLINED for verdict in verdicts):
            return
        if not any(verdict.outcome in DIED for verdict in verdicts):
            self._evidence.note_call(backend, case)
        if name in self._give_up and (reason := self._give_up[name].count(case, red)):
            self.abandoned[name] = reason

    def _on_earlier_case(self, blame: Blame, next_backend: Description) -> Verdict:
        family = self._families.get(blame.case, "")
        verdict = blame.finding.verdict(blame.backend, blame.case.id, STEPS[FORWARD_STEP], family)
        verdict = self.gate.label(verdict, self.backends[blame.backend].info)
        if next_backend.info.name != blame.backend:  # a script calls one kernel
            return verdict
        return self._evidence.attach(verdict, blame.finding, next_backend, blame.next_case, after=(blame.case,))
