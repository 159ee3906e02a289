"""Second tries in a fresh worker, which tell a kernel's fault from bad luck or from what an earlier case left."""

import re
from concurrent.futures import wait
from dataclasses import dataclass, replace

from attn_conformance.backends.caller import same_bits
from attn_conformance.cases import Case
from attn_conformance.cases.problem import Results
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.findings import Finding, Findings
from attn_conformance.reports.clauses import PROPERTIES, Clause
from attn_conformance.reports.records import BROKEN, DIED, Outcome, Reason, Verdict
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.scheduler import Job, RunAhead
from attn_conformance.runner.supervisor import Report

_FLAKY_TRIES = 16
_UNTROUBLED = (Outcome.PASS, Outcome.UNSUPPORTED, Outcome.VARIES, Outcome.UNJUDGED)


@dataclass(frozen=True)
class Blame:
    """An earlier case returned, and left its process so that the next call died."""

    backend: str
    case: Case
    finding: Finding  # its lead points into the next call
    next_case: Case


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
        if report.starved and self._is_starved_anew(job, backend, findings):
            # A leak or another process may have taken the memory, so only a try with it all says anything.
            report = self._alone([(job, backend)])
            (findings,) = job.judge([report])
        findings = self._after_flaky_tries(job, backend, findings)
        doubts = [v.clause for v in _troubles(job, backend, findings) if self._in_doubt(v, backend, report)]
        if not doubts:
            return findings, None
        second = self._again(job, backend, first=report)
        for clause, finding in second.items():
            self._confirmed.add(_kind(finding.verdict(backend.info.name, "", clause)))
        deaths = {clause: findings[clause] for clause in doubts if findings[clause].outcome in DIED}
        died_again = any(finding.outcome in DIED for finding in second.values())
        if deaths and report.earlier and not died_again:
            return self._blame(job, backend, earlier=report.earlier, deaths=deaths, alone=second)
        return _marked_unstable(findings, second), None

    def _is_unknown(self, verdict: Verdict, backend: Description) -> bool:
        return self.gate.status(verdict, backend.info) != Standing.KNOWN

    def _is_starved_anew(self, job: Job, backend: Description, findings: Findings) -> bool:
        starved = [v for v in _troubles(job, backend, findings) if v.reason is Reason.OUT_OF_MEMORY]
        return any(self._is_unknown(verdict, backend) for verdict in starved)

    def _after_flaky_tries(self, job: Job, backend: Description, findings: Findings) -> Findings:
        """A failure that is on record as `unstable` gets many tries to show that it still is."""
        for _ in range(_FLAKY_TRIES):
            failures = [v for v in _troubles(job, backend, findings) if v.outcome == Outcome.FAIL]
            flaky = [v.clause for v in failures if self.gate.was_unstable(v, backend.info)]
            if not flaky:
                break
            again = self._again(job, backend)
            findings = _marked_unstable(findings, {clause: again[clause] for clause in flaky if clause in again})
        return findings

    def _in_doubt(self, verdict: Verdict, backend: Description, report: Report) -> bool:
        """The first failure of each kind is, and so is a crash that may be inherited from an earlier case."""
        if _speaks_for_itself(verdict.clause, verdict.outcome):
            return False
        if verdict.outcome not in BROKEN or not self._is_unknown(verdict, backend):
            return False
        may_be_inherited = verdict.outcome == Outcome.CRASH and report.earlier is not None
        return may_be_inherited or _kind(verdict) not in self._confirmed

    def _blame(
        self, job: Job, backend: Description, *, earlier: tuple[str, Case], deaths: Findings, alone: Findings
    ) -> tuple[Findings, Blame | None]:
        """A case died in a used worker and not in a fresh one. Finds out whether the case before it is the cause."""
        clause, death = next(iter(deaths.items()))
        name, case = earlier
        worker = self.pool.lane_for(backend.info.name, job.case).worker
        assert worker is not None
        with self.ahead.paused(distrust=worker):
            worker.stop()
        replayed = self._afresh([(Job(case), self._backends[name]), (job, backend)])
        if any(stop.outcome in DIED for stop in replayed.answer.stops.values()):
            message = f"the call returned, and left the process so that the next call fails: {death.message}"
            return alone, Blame(name, case, Finding(Outcome.CRASH, message, lead=death.lead), job.case)
        message = f"passed in a fresh worker, and gave `{death.outcome}` after other cases: {death.message}"
        return alone | {clause: replace(death, outcome=Outcome.UNSTABLE, message=message)}, None

    def _again(self, job: Job, backend: Description, first: Report | None = None) -> Findings:
        report = self._afresh([(job, backend)])
        if first and report.awaits_judging and _is_the_same(first.answer, report.answer):
            report.findings = first.findings  # the judge is a pure function, and a diagnosis is slow
        return job.judge([report])[0]

    def _afresh(self, turns: list[tuple[Job, Description]]) -> Report:
        report = self._in_new_process(turns)
        return self._alone(turns) if report.starved else report

    def _alone(self, turns: list[tuple[Job, Description]]) -> Report:
        job, backend = turns[-1]
        with self.ahead.paused():
            wait(job.watched.values())  # a watcher that is ended in mid-trial starts again, and takes the memory
            self.pool.free_memory(backend)
            return self._in_new_process(turns)

    def _in_new_process(self, turns: list[tuple[Job, Description]]) -> Report:
        """How the last of `turns` goes."""
        last = turns[-1][1]
        fresh = self.pool.fresh(last)
        try:
            reports = [job.attempt(fresh, backend) for job, backend in turns]
        finally:
            fresh.close()  # it waits, until the memory is free again
        return reports[-1]


def _is_the_same(first: Answer, second: Answer) -> bool:
    if first.stops != second.stops or first.further.keys() != second.further.keys():
        return False
    further = (_have_the_same_bits(results, second.further[step]) for step, results in first.further.items())
    return _have_the_same_bits(first.main, second.main) and all(further)


def _have_the_same_bits(first: Results, second: Results) -> bool:
    if first.keys() != second.keys():
        return False
    return all(x.dtype == second[name].dtype and same_bits(x, second[name]) for name, x in first.items())


def _speaks_for_itself(clause: Clause, outcome: Outcome) -> bool:
    """Two calls that differed show the fault, however many others agree."""
    return clause in PROPERTIES and outcome in (Outcome.PASS, Outcome.FAIL)


def _troubles(job: Job, backend: Description, findings: Findings) -> list[Verdict]:
    name = backend.info.name
    troubled = {clause: finding for clause, finding in findings.items() if finding.outcome not in _UNTROUBLED}
    return [finding.verdict(name, job.case.id, clause) for clause, finding in troubled.items()]


def _kind(verdict: Verdict) -> tuple[object, ...]:
    """Equal for the failures of which one second try is enough."""
    cause = verdict.diagnosis
    if verdict.outcome == Outcome.RAISED:
        # An exception has no diagnosis. Its own words tell it from another, but for the sizes in them.
        cause = re.sub(r"\d+", "", verdict.message)[:120]
    return verdict.backend, verdict.clause, verdict.outcome, cause


def _marked_unstable(first: Findings, second: Findings) -> Findings:
    """`first`, with `unstable` wherever the two runs disagree and one of them broke the clause."""
    marked = dict(first)
    for clause, finding in first.items():
        again = second.get(clause)
        if again is None or again.outcome == finding.outcome:
            continue
        if finding.outcome == Outcome.UNSTABLE or _speaks_for_itself(clause, finding.outcome):
            continue
        worse = finding if finding.outcome in BROKEN else again
        if worse.outcome in BROKEN:
            message = f"two runs gave `{finding.outcome}` and `{again.outcome}`: {worse.message}"
            marked[clause] = replace(worse, outcome=Outcome.UNSTABLE, message=message, diagnosis=None)
    return marked
