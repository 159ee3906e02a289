"""Gives the smallest case so far of each kind of failure a picture and a repro script."""

from contextlib import suppress
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.measure.findings import Finding, Lead
from attn_conformance.reports.clauses import Clause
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
        if not (finding.lead and self._smallest.offer(verdict, case)):
            return verdict
        worker = self.pool.clerk(backend)
        picture = finding.picture
        script = None
        if verdict.clause == Clause.MASK and finding.lead.result:
            with suppress(WorkerFailed):
                picture = worker.ask(messages.RecoverMask(verdict.backend, case, finding.lead))
        with suppress(WorkerFailed):
            script = worker.ask(self._script_request(verdict, case, finding.lead))
        return replace(verdict, picture=picture, script=script)

    def _script_request(self, verdict: Verdict, case: Case, lead: Lead) -> messages.Script:
        said = verdict.message if verdict.diagnosis == "unexplained" else verdict.explanation
        title = f"`{verdict.clause}`: {said or verdict.outcome}"
        hang = self.pool.timeout if verdict.outcome == Outcome.TIMEOUT else 0.0
        return messages.Script(
            verdict.backend, case, lead, verdict.clause, title, standalone=self.standalone, hang_seconds=hang
        )
