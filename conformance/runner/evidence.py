"""Gives the smallest case of each kind of failure a picture, and a repro script that was seen to show it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from attn_conformance.cases import Case
from attn_conformance.clauses import RULES
from attn_conformance.measure.diagnosis import UNEXPLAINED
from attn_conformance.measure.findings import Finding, Lead
from attn_conformance.reports.records import Outcome, Verdict
from attn_conformance.runner import messages
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import CORES
from attn_conformance.runner.resources import crowds
from attn_conformance.runner.smallest import Smallest
from attn_conformance.runner.supervisor import WorkerFailed
from attn_conformance.runner.trials import Trial, try_text

_SIDE_BY_SIDE = min(CORES, 8)
_LIKEST_TRIED = 2


class _Failure(NamedTuple):
    verdict: Verdict
    lead: Lead
    backend: Description
    case: Case
    calls_before: int  # of its backend
    after: tuple[Case, ...]  # the calls that it is known to need


def _traits(case: Case) -> set[object]:
    """The terms of its id, with each tensor's view apart, since a cache may be keyed by some tensors' strides alone."""
    terms = {term for term in case.id.split(",") if not term.startswith("views=")}
    return {*terms, *enumerate(case.views)}


class Evidence:
    def __init__(self, pool: Pool, standalone: bool) -> None:
        self.pool = pool
        self.standalone = standalone
        self._smallest = Smallest()
        self._unscripted: dict[tuple[object, ...], _Failure] = {}
        self._calls: dict[str, list[Case]] = defaultdict(list)

    def note_call(self, backend: Description, case: Case) -> None:
        """After its verdicts. A later fault may turn out to need this call."""
        self._calls[backend.info.name].append(case)

    def attach(
        self, verdict: Verdict, finding: Finding, backend: Description, case: Case, after: tuple[Case, ...] = ()
    ) -> Verdict:
        """Adds the picture. The script waits, since a smaller case may follow and each trial takes a new process."""
        lead = finding.lead
        if lead is None or not self._smallest.offer(verdict, case):
            return verdict
        picture = finding.picture
        if RULES[verdict.clause].picture and lead.result:
            with suppress(WorkerFailed):
                request = messages.Illustrate(verdict.backend, case, verdict.clause, lead)
                picture = self.pool.clerk(backend).ask(request)
        verdict = replace(verdict, picture=picture)
        calls_before = len(self._calls[verdict.backend])
        self._unscripted[verdict.failure_kind] = _Failure(verdict, lead, backend, case, calls_before, after)
        return verdict

    def scripts(self, wanted: Callable[[Verdict], bool]) -> list[Verdict]:
        """The failures that await a script, again: each with its script, or with the reason why it has none."""
        failures = [failure for failure in self._unscripted.values() if wanted(failure.verdict)]
        self._unscripted = {}
        for failure in failures:
            self.pool.clerk(failure.backend)  # before any thread asks for it
        threads = ThreadPoolExecutor(_SIDE_BY_SIDE)
        try:
            small = list(threads.map(self._scripted, (each for each in failures if not crowds(each.case))))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return small + [self._scripted(each) for each in failures if crowds(each.case)]

    def _scripted(self, failure: _Failure) -> Verdict:
        standalone = self.standalone
        script, trial = self._tried(failure, failure.after, standalone=standalone)
        if trial.ending and not trial.shows_the_fault and standalone and not failure.backend.info.built_in:
            standalone = False  # a copy of the kernel's file may lack what lies beside the file itself
            script, trial = self._tried(failure, failure.after, standalone=standalone)
        # What crashed in the run may be refused in a process that has not refused it before.
        may_need_more = not trial.ending or (failure.verdict.outcome == Outcome.CRASH and not trial.shows_the_fault)
        for earlier in self._earlier_calls(failure) if may_need_more else ():
            longer, longer_trial = self._tried(failure, earlier, standalone=standalone)
            if longer_trial.shows_the_fault:
                script = longer
                trial = longer_trial
                break
        return replace(failure.verdict, script=script if trial.shows_the_fault else None, trial=trial.words)

    def _earlier_calls(self, failure: _Failure) -> Iterator[tuple[Case, ...]]:
        """What a fault may need, the likeliest first: a call that a cache takes for this one, or the last call."""
        before = self._calls[failure.verdict.backend][: failure.calls_before]
        own = _traits(failure.case)
        likest = sorted(before, key=lambda case: len(own ^ _traits(case)))
        for case in dict.fromkeys([*likest[:_LIKEST_TRIED], *before[-1:], failure.case, *before[:1]]):
            if not crowds(case):
                yield (case,)

    def _tried(self, failure: _Failure, earlier: tuple[Case, ...], *, standalone: bool) -> tuple[str, Trial]:
        verdict = failure.verdict
        said = verdict.message if verdict.diagnosis == UNEXPLAINED.id else verdict.explanation
        request = messages.Script(
            name=verdict.backend,
            case=failure.case,
            lead=failure.lead,
            clause=verdict.clause,
            title=f"`{verdict.clause}`: {verdict.known.headline if verdict.known else said or verdict.outcome}",
            standalone=standalone,
            hang_seconds=self.pool.timeout if verdict.outcome == Outcome.TIMEOUT else 0.0,
            earlier=earlier,
        )
        clerk = self.pool.clerk(failure.backend)
        try:
            script = clerk.queue.submit(clerk.ask, request).result()
        except WorkerFailed as error:
            return "", Trial(False, str(error))
        return script, try_text(self.pool.blank(failure.backend), script, verdict, failure.backend.source)
