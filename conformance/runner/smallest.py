"""Which failures carry evidence: the smallest case so far of each kind a picture, and the last of those a script."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from attn_conformance.cases import Case
from attn_conformance.reports.records import BROKEN, Outcome, Verdict


class Smallest:
    def __init__(self) -> None:
        self._cases: dict[tuple[object, ...], Case] = {}

    def would_be(self, verdict: Verdict, case: Case) -> bool:
        return case.size <= self._cases.get(verdict.failure_kind, case).size

    def offer(self, verdict: Verdict, case: Case) -> bool:
        """Keeps `case` if it is the smallest so far, and says whether it was."""
        kept = self.would_be(verdict, case)
        if kept:
            self._cases[verdict.failure_kind] = case
        return kept


def awaiting_scripts(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The smallest failure of each kind whose script has not been tried. A hang gets none, to spare the wait."""
    failures = [verdict for verdict in verdicts if verdict.outcome in BROKEN and verdict.outcome != Outcome.TIMEOUT]
    tried = {verdict.failure_kind for verdict in failures if verdict.trial}
    smallest = Smallest()
    awaiting = {}
    for verdict in failures:
        if verdict.failure_kind not in tried and smallest.offer(verdict, Case.parse(verdict.case)):
            awaiting[verdict.failure_kind] = verdict
    return list(awaiting.values())


def as_if_in_turn(verdicts: Iterable[Verdict], ids: Iterable[str]) -> Iterator[Verdict]:
    """The verdicts of several processes as one would have written them: in order, and with no more evidence."""
    places = {case_id: place for place, case_id in enumerate(ids)}
    smallest = Smallest()
    in_turn = []
    last_scripted: dict[tuple[object, ...], Verdict] = {}
    for verdict in sorted(verdicts, key=lambda verdict: places[verdict.case]):
        if verdict.outcome in BROKEN and not smallest.offer(verdict, Case.parse(verdict.case)):
            verdict = replace(verdict, picture=None, script=None, trial="")
        if verdict.trial:
            last_scripted[verdict.failure_kind] = verdict
        in_turn.append(verdict)
    for verdict in in_turn:
        is_superseded = verdict.trial and last_scripted[verdict.failure_kind] is not verdict
        yield replace(verdict, script=None, trial="") if is_superseded else verdict
