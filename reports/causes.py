"""Groups verdicts by cause. Every view of a failure starts here: the terminal, JUnit, `accept` and the page."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from attn_conformance.cases.case import Case
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome, Verdict

_ORDER = {clause: place for place, clause in enumerate(Clause)}
# These say how a result looks and not why, so they can stand for several faults.
VAGUE = (None, "nan", "unexplained")


@lru_cache(maxsize=2**16)
def case_of(case_id: str) -> Case:
    return Case.parse(case_id)


@lru_cache(maxsize=2**16)
def size_of(case_id: str) -> tuple[int, int, int, str]:
    return case_of(case_id).size


@dataclass(frozen=True)
class Cause:
    """One fault of one backend, such as an ignored window that breaks `mask`, `output` and `lse` on 90 cases."""

    verdicts: list[Verdict]  # smallest case first; within a case, the one that shows the fault best
    fault: Hashable = None  # equal for the same fault in another run
    perhaps: tuple["Cause", ...] = ()  # those that may be the same fault, though no diagnosis says so

    @property
    def parts(self) -> tuple["Cause", ...]:
        return self, *self.perhaps

    @property
    def smallest(self) -> Verdict:
        return self.verdicts[0]

    @property
    def cases(self) -> set[str]:
        return {verdict.case for verdict in self.verdicts}

    @property
    def clauses(self) -> dict[Clause, int]:
        """The number of cases on which it breaks each."""
        counts = Counter(verdict.clause for verdict in self.verdicts)
        return {clause: counts[clause] for clause in Clause if clause in counts}


def causes_of(verdicts: Iterable[Verdict]) -> list[Cause]:
    """By backend, and then the cause with the most cases first."""
    calls: dict[Hashable, dict[Clause, Verdict]] = defaultdict(dict)
    for verdict in sorted(verdicts, key=_place):
        calls[verdict.backend, verdict.case][verdict.clause] = verdict
    groups = defaultdict(list)
    for call in calls.values():
        for verdict in call.values():
            groups[verdict.backend, _fault(verdict, call)].append(verdict)
    causes = (Cause(group, fault) for (_, fault), group in groups.items())
    return sorted(causes, key=lambda cause: (cause.smallest.backend, -len(cause.cases)))


def title_of(verdict: Verdict) -> str:
    """What went wrong, in a line."""
    if verdict.known:
        return verdict.known.reason
    told = verdict.explanation if verdict.diagnosis != "unexplained" else ""
    # A traceback says what happened on its last line.
    return told or verdict.message.strip().rpartition("\n")[2] or f"{verdict.clause}: {verdict.outcome}"


def _place(verdict: Verdict) -> tuple[object, ...]:
    return size_of(verdict.case), verdict.follows is not None, verdict.clause != Clause.MASK, _ORDER[verdict.clause]


def _fault(verdict: Verdict, call: dict[Clause, Verdict]) -> Hashable:
    """Equal for the verdicts of one cause. `call` holds those on the same case."""
    if verdict.known:
        return verdict.known
    if verdict.follows in call and not call[verdict.follows].known:
        verdict = call[verdict.follows]
    # A capture cannot see the work on another stream.
    stream = call.get(Clause.STREAM)
    if verdict.diagnosis == "not-in-graph" and stream and (stream.diagnosis, stream.known) == ("wrong-stream", None):
        verdict = stream
    if verdict.outcome not in (Outcome.FAIL, Outcome.UNSTABLE):
        return verdict.outcome, re.sub(r"0x[\da-f]+|[\d.]+", "", verdict.message)[:80]
    look = verdict.outcome, verdict.diagnosis, None
    if verdict.diagnosis not in VAGUE:
        return look
    return look, next(clause for clause, v in call.items() if (v.outcome, v.diagnosis, v.known) == look)
