"""Gives the smallest case so far of each kind of failure a picture and a repro script."""

from contextlib import suppress
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.measure.findings import Finding
from attn_conformance.reports.records import Clause, Verdict
from attn_conformance.runner import messages
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.smallest import Smallest
from attn_conformance.runner.supervisor import WorkerFailed


class Evidence:
    def __init__(self, pool: Pool) -> None:
        self.pool, self._smallest = pool, Smallest()

    def attach(self, verdict: Verdict, finding: Finding, backend: Description, case: Case) -> Verdict:
        if not (finding.lead and self._smallest.offer(verdict, case)):
            return verdict
        worker, picture, script = self.pool.clerk(backend), finding.picture, None
        if verdict.clause == Clause.MASK and finding.lead.result:
            with suppress(WorkerFailed):
                picture = worker.ask(messages.RecoverMask(verdict.backend, case, finding.lead))
        with suppress(WorkerFailed):
            title = f"`{verdict.clause}`: {verdict.explanation or verdict.outcome}"
            script = worker.ask(messages.Script(verdict.backend, case, finding.lead, verdict.clause, title))
        return replace(verdict, picture=picture, script=script)
