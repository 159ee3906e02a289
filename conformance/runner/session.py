"""Judges one case on every backend: the path that the CLI, pytest and the fuzzer share."""

from collections.abc import Collection, Mapping

from attn_conformance.cases import Case
from attn_conformance.gate.ruling import Gate, Status
from attn_conformance.measure.findings import Findings
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DECLINED, DIED, Outcome, Verdict
from attn_conformance.runner.describe import Description
from attn_conformance.runner.evidence import Evidence
from attn_conformance.runner.giving_up import GiveUpRule
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.resources import threads
from attn_conformance.runner.retries import Retries
from attn_conformance.runner.scheduler import Job, RunAhead
from attn_conformance.runner.spot_checks import SpotChecks
from attn_conformance.runner.supervisor import Report

_UNFILTERED = DIED | {Outcome.ERROR}


class Session:
    def __init__(
        self,
        pool: Pool,
        gate: Gate,
        clauses: Collection[Clause] = (),
        named: Collection[Case] = (),
        *,
        standalone_scripts: bool = True,
    ) -> None:
        self.pool = pool
        self.gate = gate
        self.clauses = clauses
        self.backends = {backend.info.name: backend for backend in pool.usable}
        self.abandoned: dict[str, str] = {}
        self.red: dict[str, list[Verdict]] = {}  # the unexpected failures of each backend that has any
        self._give_up = {name: GiveUpRule(backend.info) for name, backend in self.backends.items()}
        self._families: dict[Case, str] = {}
        self._ahead = RunAhead(pool, self.abandoned, SpotChecks(clauses, named))
        self._retries = Retries(pool, gate, self._ahead)
        self._evidence = Evidence(pool, standalone_scripts)

    def announce(self, cases: Mapping[Case, str]) -> None:
        """The cases that `judge` is about to get, in order, so that the workers can run ahead."""
        self._ahead.announce(cases)

    def judge(self, case: Case, family: str, only: str | None = None) -> list[Verdict]:
        """Every verdict on `case`, and any that replaces one on an earlier case."""
        backends = [b for name, b in self.backends.items() if name not in self.abandoned and only in (None, name)]
        self._families[case] = family
        verdicts = list[Verdict]()
        with threads(1):  # more would only fight the workers for cores
            job = self._ahead.take(case, family, only)
            reports = job.reports(backends)
            for backend, report, findings in zip(backends, reports, job.judge(reports), strict=True):
                verdicts += self._verdicts(job, backend, report, findings)
        # A call that did not return cannot be filtered out: it leaves the chosen clauses unchecked.
        return [v for v in verdicts if not self.clauses or v.clause in self.clauses or v.outcome in _UNFILTERED]

    def _verdicts(self, job: Job, backend: Description, report: Report, findings: Findings) -> list[Verdict]:
        case = job.case
        name = backend.info.name
        findings, blame = self._retries.settle(job, backend, report, findings)
        verdicts = []
        findings = {clause: finding for clause, finding in findings.items() if job.asks(name, clause)}
        for clause, seen in (job.watched[name].result() if name in job.watched else {}).items():
            # A sanitizer can add a fault to a clause, and cannot take one away.
            passes = clause not in findings or findings[clause].outcome == Outcome.PASS
            if clause == Clause.BOUNDS or (passes and seen.outcome != Outcome.PASS):
                findings[clause] = seen
        for clause, finding in findings.items():
            verdict = finding.verdict(name, case.id, clause, self._families[case])
            if verdict.outcome in BROKEN:
                verdict = self._evidence.attach(self.gate.label(verdict, backend.info), finding, backend, case)
            verdicts.append(verdict)
        if red := [verdict for verdict in verdicts if self.gate.status(verdict, backend.info) == Status.NEW]:
            self.red.setdefault(name, []).extend(red)
        if any(v.outcome not in DECLINED for v in verdicts) and (reason := self._give_up[name].count(case, red)):
            self.abandoned[name] = reason
        if blame:
            verdict = blame.finding.verdict(
                blame.backend, blame.case.id, Clause.COMPLETES, self._families.get(blame.case, "")
            )
            verdicts.append(self.gate.label(verdict, self.backends[blame.backend].info))
        return verdicts
