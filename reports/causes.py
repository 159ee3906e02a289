"""Groups verdicts by cause. Every view of a failure starts here: the terminal, JUnit, `accept` and the page."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from attn_conformance.reports.case_ids import size_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.error_sizes import WHOLLY_WRONG, are_far_apart
from attn_conformance.reports.records import DIED, Outcome, Verdict

_ORDER = {clause: place for place, clause in enumerate(Clause)}
# These say how a result looks and not why, so they can stand for several faults.
VAGUE = (None, "nan", "unexplained")
# Where a fault that has no size ranks, such as an overrun: after a result that is plainly wrong, before a slight error.
_UNSIZED = 0.05

Call = dict[Clause, Verdict]  # one backend's failures on one case


def worst_of(verdicts: Iterable[Verdict]) -> Verdict | None:
    """The first of those with the largest error, if any error was measured."""
    return max((v for v in verdicts if v.error is not None), key=lambda v: v.error or 0, default=None)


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

    @cached_property
    def worst(self) -> Verdict | None:
        """The smallest case among those with the largest error."""
        return worst_of(self.verdicts)

    @property
    def gravity(self) -> int:
        """Its worst error's order of magnitude, from 0 for a wholly wrong result or a crash downwards."""
        if self.smallest.outcome in DIED:
            return 0
        errors = [part.worst.error for part in self.parts if part.worst and part.worst.error]
        return round(math.log10(min(max(errors, default=_UNSIZED), WHOLLY_WRONG)))

    @cached_property
    def cases(self) -> set[str]:
        return {verdict.case for verdict in self.verdicts}

    @property
    def first_clauses(self) -> set[Clause]:
        """Those that it breaks directly, and not through another."""
        return {verdict.clause for verdict in self.verdicts if not verdict.follows} or {self.smallest.clause}

    @property
    def example(self) -> Verdict:
        """The failure that the text of its issue is about: the smallest that has a script."""
        return next((verdict for verdict in self.verdicts if verdict.script), self.smallest)

    @property
    def clauses(self) -> dict[Clause, int]:
        """The number of cases on which it breaks each."""
        counts = Counter(verdict.clause for verdict in self.verdicts)
        return {clause: counts[clause] for clause in Clause if clause in counts}


def causes_of(verdicts: Iterable[Verdict]) -> list[Cause]:
    """By backend, and then the gravest first."""
    calls: dict[Hashable, Call] = defaultdict(dict)
    for verdict in sorted(verdicts, key=_place):
        calls[verdict.backend, verdict.case][verdict.clause] = verdict
    # Each verdict with its root: the failure on the same case that it is a consequence of, or itself.
    groups: dict[tuple[str, Hashable], list[tuple[Verdict, Verdict]]] = defaultdict(list)
    for call in calls.values():
        for verdict in call.values():
            root = _root(verdict, call)
            groups[verdict.backend, _fault(root, call)].append((verdict, root))
    causes = []
    for (_, fault), group in groups.items():
        for number, band in enumerate(_by_size(group)):
            causes.append(Cause(band, (fault, number) if number else fault))
    return sorted(causes, key=gravest_first)


def gravest_first(cause: Cause) -> tuple[object, ...]:
    return cause.smallest.backend, -cause.gravity, -len(cause.cases)


def title_of(verdict: Verdict) -> str:
    """What went wrong, in a line."""
    if verdict.known:
        return verdict.known.headline
    if verdict.explanation and verdict.diagnosis != "unexplained":
        return verdict.explanation
    last_line = verdict.message.strip().rpartition("\n")[2]  # where a traceback says what happened
    return last_line or f"{verdict.clause}: {verdict.outcome}"


def _place(verdict: Verdict) -> tuple[object, ...]:
    # A probe of the mask names the keys that are wrong, which a wrong number does not.
    return size_of(verdict.case), verdict.follows is not None, verdict.clause != Clause.MASK, _ORDER[verdict.clause]


def _root(verdict: Verdict, call: Call) -> Verdict:
    if verdict.known:
        return verdict
    if verdict.follows in call and not call[verdict.follows].known:
        verdict = call[verdict.follows]
    if verdict.diagnosis == "not-in-graph":  # a capture cannot see the work on another stream
        return next((v for v in call.values() if v.diagnosis == "wrong-stream" and not v.known), verdict)
    return verdict


def _fault(root: Verdict, call: Call) -> Hashable:
    """Equal for the roots of one cause."""
    if root.known:
        return root.known.identity
    if root.outcome not in (Outcome.FAIL, Outcome.UNSTABLE):
        return root.outcome, re.sub(r"0x[\da-f]+|[\d.]+", "", root.message)[:80]
    look = root.outcome, root.diagnosis, None
    if root.diagnosis not in VAGUE:
        return look
    first_to_look_so = next(clause for clause, v in call.items() if (v.outcome, v.diagnosis, v.known) == look)
    return look, first_to_look_so


def _by_size(group: list[tuple[Verdict, Verdict]]) -> list[list[Verdict]]:
    """Parts failures that no diagnosis or entry ties together wherever their sizes leave a wide gap, gravest first."""
    first_root = group[0][1]
    if first_root.known or first_root.diagnosis not in VAGUE:
        return [[verdict for verdict, _ in group]]
    band_of: dict[float | None, int] = {}
    band = 0
    errors = sorted({root.error for _, root in group if root.error is not None}, reverse=True)
    for previous, error in zip(errors[:1] + errors, errors, strict=False):
        band += are_far_apart(previous, error)
        band_of[error] = band
    band_on_case = {root.case: band_of[root.error] for _, root in group if root.error is not None}
    bands = defaultdict(list)
    for verdict, root in group:
        bands[band_of.get(root.error, band_on_case.get(root.case, 0))].append(verdict)
    return [bands[number] for number in sorted(bands)]
