"""Gives the smallest case so far of each kind of failure a picture and a repro script."""

from contextlib import suppress
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.clauses import RULES
from attn_conformance.measure.diagnosis import UNEXPLAINED
from attn_conformance.measure.findings import Finding, Lead
from attn_conformance.reports.records import Outcome, Verdict
from attn_conformance.runner import messages
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.smallest import Smallest
from attn_conformance.runner.supervisor import WorkerFailed


class Evidence:
    def __init__(self, pool: Pool, standalone: bool) -> None:
        self.pool = pool
        self.standalone = standalone
        self._smallest = Smallest()

    def attach(self, verdict: Verdict, finding: Finding, backend: Description, case: Case) -> Verdict:
        lead = finding.lead
        if lead is None or not self._smallest.offer(verdict, case):
            return verdict
        worker = self.pool.clerk(backend)
        picture = finding.picture
        script = None
        if RULES[verdict.clause].picture and lead.result:
            with suppress(WorkerFailed):
                picture = worker.ask(messages.Illustrate(verdict.backend, case, verdict.clause, lead))
        with suppress(WorkerFailed):
            script = worker.ask(self._script_request(verdict, case, lead))
        return replace(verdict, picture=picture, script=script)

    def _script_request(self, verdict: Verdict, case: Case, lead: Lead) -> messages.Script:
        said = verdict.message if verdict.diagnosis == UNEXPLAINED.id else verdict.explanation
        return messages.Script(
            name=verdict.backend,
            case=case,
            lead=lead,
            clause=verdict.clause,
            title=f"`{verdict.clause}`: {said or verdict.outcome}",
            standalone=self.standalone,
            hang_seconds=self.pool.timeout if verdict.outcome == Outcome.TIMEOUT else 0.0,
        )
