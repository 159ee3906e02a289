"""What one row's verdicts say of each need: on how many cases it was right, or why it was never judged."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from attn_conformance.cases import capabilities
from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.choosing.needs import FEATURES, PHASES, PROPERTIES, RESULTS, Needs, asked_by
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BROKEN, DECLINED, Outcome, Reason, Verdict
from attn_conformance.reports.text import abridged, one_line, plural
from attn_conformance.reports.traits import traits_of

_ASKED_BY = {clause: asked_by(clause) for clause in Clause}
# A pass of one of these shows that the result is right. That the call returned, or left its inputs alone, does not.
_VOUCHING = {Clause.OUTPUT: "", Clause.LSE: "lse", Clause.GRAD: "backward"}
_VOUCHING |= {Clause(name): name for name in PROPERTIES}
_LACKS = {"lse": Reason.NO_LSE, "backward": Reason.NO_BACKWARD}
_NEVER_DECLINED = ("q", "kv", "b", "h", "values", "logits", "seed")
_GOES_WITH = {
    "decode": ("prefill",),
    "prefill": ("decode",),
    "causal": ("noncausal", "br", "tl"),
    "gqa": ("group",),
    "group": ("gqa",),
}
_LONGEST_REASON = 400  # characters


class Tally(NamedTuple):
    right: int = 0
    judged: int = 0

    def __str__(self) -> str:
        return f"every check held on {self.right:,} of {plural(self.judged, 'case')}"


class Call(NamedTuple):
    """One case. In both sets, "" stands for the output, and the rest are results and properties."""

    judged: Needs
    right: Needs


def calls_in(verdicts: Iterable[Verdict]) -> dict[str, Call]:
    """The cases on which something was judged. One is right only if no clause that bears on it is broken."""
    passed: dict[str, set[str]] = defaultdict(set)
    failed: dict[str, set[str]] = defaultdict(set)
    for verdict in verdicts:
        if verdict.outcome == Outcome.PASS:
            if verdict.clause in _VOUCHING:
                passed[verdict.case].add(_VOUCHING[verdict.clause])
        elif verdict.outcome in BROKEN or verdict.outcome == Outcome.VARIES:
            asked = _ASKED_BY[verdict.clause]
            if len(asked) < 2:  # `lse-grad` says nothing of either result alone
                failed[verdict.case].add(next(iter(asked), ""))
    calls = {}
    for case in passed.keys() | failed.keys():
        right = passed[case] - failed[case]
        if "" in failed[case]:
            right -= RESULTS.keys()
        calls[case] = Call(frozenset(passed[case] | failed[case]), frozenset(right))
    return calls


@lru_cache(maxsize=2**16)
def needs_met_by(case_id: str, paged: bool) -> Needs:
    """A paged kernel runs every case on pages, whether or not its id gives a page size."""
    case = case_of(case_id)
    met = {*traits_of(case_id).intersection(FEATURES | PHASES), f"dtype={case.dtype}", f"d={case.d}"}
    met.add(f"group={case.heads // case.kv_heads}")  # which only a model asks for
    return frozenset(met | {"page"} if paged else met)


class RowEvidence:
    def __init__(self, verdicts: list[Verdict], *, paged: bool) -> None:
        self._paged = paged
        self.calls = calls_in(verdicts)
        self._declines = [verdict for verdict in verdicts if verdict.outcome in DECLINED]
        self._alike = Counter((needs_met_by(case, paged), call) for case, call in self.calls.items())
        self._declined_cases: dict[str, set[str]] = defaultdict(set)  # by the reason
        for verdict in self._declines:
            if verdict.clause == Clause.COMPLETES and verdict.case not in self.calls:
                self._declined_cases[verdict.message].add(verdict.case)
        self._shared = {
            why: frozenset.intersection(*(needs_met_by(case, paged) for case in cases))
            for why, cases in self._declined_cases.items()
        }

    def tally(self, need: str) -> Tally:
        """Of all cases, if `need` is empty."""
        result = need if need in RESULTS | PROPERTIES else ""
        counted = [(call, n) for (met, call), n in self._alike.items() if need == result or need in met]
        right = sum(n for call, n in counted if result in call.right)
        return Tally(right, sum(n for call, n in counted if result in call.judged))

    def combinations(self, *, right: bool) -> set[Needs]:
        """The needs that one case had at once. Properties are checked on few cases, so every set has those."""
        found = set()
        for met, call in self._alike:
            results = call.right if right else call.judged
            if "" in results:
                offered = frozenset(need for need in met if not need.startswith("group="))
                found.add(offered.union(results - {""}, PROPERTIES))
        return found

    def always_had(self) -> Needs:
        """The needs that every judged case had."""
        return frozenset.intersection(*(met for met, _ in self._alike)) if self._alike else frozenset()

    def why_declined(self, need: str, *, dv: int | None = None) -> str | None:
        """A reason that is about this need, and not about something else that its cases happen to have.

        Most cases give V the head dim of Q. With `dv`, a head dim counts as declined only beside that one of V.
        """
        if need in RESULTS:
            return self._why_no_result(need)
        return self._why_no_case(need, dv if need.startswith("d=") else None)

    def declined_groups(self) -> dict[str, str]:
        """The sizes of a group of heads that it never ran, each as a need, with the reason."""
        groups = {need for shared in self._shared.values() for need in shared if need.startswith("group=")}
        reasons = {group: self._why_no_case(group) for group in sorted(groups) if not self.tally(group).judged}
        return {group: reason for group, reason in reasons.items() if reason}

    def _why_no_result(self, need: str) -> str | None:
        of_it = [v for v in self._declines if v.case in self.calls and _ASKED_BY[v.clause] == {need}]
        plain = [verdict for verdict in of_it if verdict.reason == _LACKS[need]]
        reasons = Counter(verdict.message for verdict in plain or of_it)
        return _brief(reasons.most_common(1)[0][0]) if reasons else None

    def _why_no_case(self, need: str, dv: int | None = None) -> str | None:
        only_with_it = [why for why, shared in self._shared.items() if need in shared]
        only_with_it.sort(key=lambda why: (len(why), why))
        if not only_with_it:
            return None
        key, _, value = need.partition("=")
        own_words = capabilities.FEATURES.get(need) or {"d": f"head dim {value}", "dtype": value}.get(key)
        for message in only_with_it:
            if own_words and message.endswith(f"takes no {own_words}"):
                return _brief(message)
        # Otherwise it takes a control: a case without the need that was judged, and asks the same in all else.
        controls = {_all_but(need, case) for case in self.calls if need not in needs_met_by(case, self._paged)}
        for why in sorted(only_with_it, key=lambda why: -len(self._declined_cases[why])):
            declined = self._declined_cases[why]
            if dv and all(case_of(case).dv != dv for case in declined):
                continue
            if any(_all_but(need, case) in controls for case in declined):
                return _brief(why)
        return None


@lru_cache(maxsize=2**16)
def _asked_of_a_kernel(case_id: str) -> Needs:
    """All that it could decline a case for, but the lengths themselves."""
    case = case_of(case_id)
    spelt = {term for term in case_id.split(",") if term.partition("=")[0] not in _NEVER_DECLINED}
    return case.features | traits_of(case_id) | spelt | {f"group={case.heads // case.kv_heads}"}


def _all_but(need: str, case_id: str) -> Needs:
    """Without the need, and without whatever a case has in its place."""
    key = need.partition("=")[0]
    dropped = {key, *_GOES_WITH.get(key, ())}
    return frozenset(term for term in _asked_of_a_kernel(case_id) if term.partition("=")[0] not in dropped)


def _brief(message: str) -> str:
    without_its_place = re.sub(r" \(at \S+:\d+\)$", "", one_line(message))
    return abridged(without_its_place, _LONGEST_REASON) or "no reason given"


def largest(sets: Iterable[Needs]) -> tuple[Needs, ...]:
    """Those that lie in no other, in a fixed order."""
    kept: list[Needs] = []
    for each in sorted(set(sets), key=lambda each: (-len(each), sorted(each))):
        if not any(each <= other for other in kept):
            kept.append(each)
    return tuple(sorted(kept, key=sorted))
