"""Second tries in a fresh worker, which tell a kernel's fault from bad luck or from what an earlier case left."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from attn_conformance.backends.memory import ran_out
from attn_conformance.cases import Case
from attn_conformance.gate.ruling import Gate, Status
from attn_conformance.measure.findings import Finding, Findings
from attn_conformance.reports.clauses import PROPERTIES, Clause
from attn_conformance.reports.records import BROKEN, DIED, Outcome, Verdict
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.scheduler import Job, RunAhead
from attn_conformance.runner.supervisor import Report

_FLAKY_TRIES = 16
_UNTROUBLED = (Outcome.PASS, Outcome.UNSUPPORTED, Outcome.VARIES)


@dataclass(frozen=True)
class Blame:
    """An earlier case returned, and left its process so that the next call died."""

    backend: str
    case: Case
    finding: Finding


class Retries:
    def __init__(self, pool: Pool, gate: Gate, ahead: RunAhead) -> None:
        self.pool = pool
        self.gate = gate
        self.ahead = ahead
        self._backends = {backend.info.name: backend for backend in pool.usable}
        self._confirmed: set[tuple[object, ...]] = set()

    def settle(
        self, job: Job, backend: Description, report: Report, findings: Findings
    ) -> tuple[Findings, Blame | None]:
        """The findings that stand, and any earlier case that turns out to be at fault."""

        def where(holds: Callable[[Verdict], object]) -> list[Clause]:
            troubled = ((c, f) for c, f in findings.items() if f.outcome not in _UNTROUBLED)
            return [c for c, finding in troubled if holds(finding.verdict(backend.info.name, job.case.id, c))]

        def unknown(verdict: Verdict) -> bool:
            return self.gate.status(verdict, backend.info) != Status.KNOWN

        if report.starved and where(lambda verdict: ran_out(verdict.message) and unknown(verdict)):
            # A leak or another process may have taken the memory, so only a try with it all says anything.
            report = self._alone([(job, backend)])
            (findings,) = job.judge([report])
        for _ in range(_FLAKY_TRIES):
            if not (flaky := where(lambda v: v.outcome == Outcome.FAIL and self.gate.was_unstable(v, backend.info))):
                break
            again = self._again(job, backend)
            findings = _marked_unstable(findings, {clause: again[clause] for clause in flaky if clause in again})

        def in_doubt(verdict: Verdict) -> bool:
            """The first failure of each kind, and crashes that may be inherited."""
            if _speaks_for_itself(verdict.clause, verdict.outcome):
                return False
            inherited = verdict.outcome == Outcome.CRASH and report.earlier is not None
            return (
                verdict.outcome in BROKEN and unknown(verdict) and (inherited or _kind(verdict) not in self._confirmed)
            )

        if not (doubts := where(in_doubt)):
            return findings, None
        second = self._again(job, backend)
        self._confirmed.update(_kind(finding.verdict(backend.info.name, "", c)) for c, finding in second.items())
        deaths = [clause for clause in doubts if findings[clause].outcome in DIED]
        if deaths and report.earlier and not any(finding.outcome in DIED for finding in second.values()):
            return self._blame(job, backend, report.earlier, deaths[0], findings[deaths[0]], second)
        return _marked_unstable(findings, second), None

    def _blame(
        self, job: Job, backend: Description, earlier: tuple[str, Case], clause: Clause, death: Finding, alone: Findings
    ) -> tuple[Findings, Blame | None]:
        """A case died in a used worker and not in a fresh one. Finds out whether the case before it is the cause."""
        worker = self.pool.worker_for(backend.info.name, job.case)
        name, case = earlier
        with self.ahead.paused(distrust=worker):
            worker.stop()
        replayed = self._afresh([(Job(case), self._backends[name]), (job, backend)])
        if any(stop.outcome in DIED for stop in replayed.answer.stops.values()):
            message = f"the call returned, and left the process so that the next call fails: {death.message}"
            return alone, Blame(name, case, Finding(Outcome.CRASH, message))
        message = f"passed in a fresh worker, and gave `{death.outcome}` after other cases: {death.message}"
        return alone | {clause: replace(death, outcome=Outcome.UNSTABLE, message=message)}, None

    def _again(self, job: Job, backend: Description) -> Findings:
        return job.judge([self._afresh([(job, backend)])])[0]

    def _afresh(self, turns: list[tuple[Job, Description]]) -> Report:
        report = self._in_new_process(turns)
        return self._alone(turns) if report.starved else report

    def _alone(self, turns: list[tuple[Job, Description]]) -> Report:
        with self.ahead.paused():
            self.pool.free_memory(turns[-1][1])
            return self._in_new_process(turns)

    def _in_new_process(self, turns: list[tuple[Job, Description]]) -> Report:
        """How the last of `turns` goes."""
        with self.pool.fresh(turns[-1][1]) as fresh:
            return [job.attempt(fresh, backend) for job, backend in turns][-1]


def _speaks_for_itself(clause: Clause, outcome: Outcome) -> bool:
    """Two calls that differed show the fault, however many others agree."""
    return clause in PROPERTIES and outcome in (Outcome.PASS, Outcome.FAIL)


def _kind(verdict: Verdict) -> tuple[object, ...]:
    cause = re.sub(r"\d+", "", verdict.message)[:120] if verdict.outcome == Outcome.RAISED else verdict.diagnosis
    return verdict.backend, verdict.clause, verdict.outcome, cause


def _marked_unstable(first: Findings, second: Findings) -> Findings:
    marked = dict(first)
    for clause, finding in first.items():
        again = second.get(clause)
        if _speaks_for_itself(clause, finding.outcome):
            continue
        if again and again.outcome != finding.outcome and {again.outcome, finding.outcome} & BROKEN:
            worse = finding if finding.outcome in BROKEN else again
            message = f"two runs gave `{finding.outcome}` and `{again.outcome}`: {worse.message}"
            if finding.outcome != Outcome.UNSTABLE:
                marked[clause] = replace(worse, outcome=Outcome.UNSTABLE, message=message, diagnosis=None)
    return marked
