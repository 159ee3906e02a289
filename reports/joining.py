"""Which causes of one backend may be one fault. A diagnosis names a fault on some cases, and seldom on all."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from attn_conformance.cases import features
from attn_conformance.cases.capabilities import BASIC
from attn_conformance.reports.causes import VAGUE, Cause, case_of, causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome, Verdict

_FEATURE_OF = {diagnosis: feature for feature in features.ALL for diagnosis in feature.diagnoses}
# So many cases have these that a few failures share them by chance.
_COMMON = frozenset({"causal", "br", "tl", "lookahead"})
# The clauses that look at the same result as another. What is wrong on empty rows alone says nothing of live ones.
_ALSO_SHOWS_IN = {
    Clause.MASK: (Clause.OUTPUT, Clause.EMPTY_OUTPUT),
    Clause.OUTPUT: (Clause.MASK, Clause.EMPTY_OUTPUT),
    Clause.LSE: (Clause.EMPTY_LSE,),
    Clause.GRAD: (Clause.EMPTY_GRAD, Clause.LSE_GRAD),
    Clause.EMPTY_GRAD: (Clause.LSE_GRAD,),
}
# A call whose output is wrong, or that reads what it should not, can get any value wrong.
_SPOIL_THE_CALL = {Clause.OUTPUT, Clause.MASK, Clause.ISOLATION}
_BACKWARD = (Clause.GRAD, Clause.EMPTY_GRAD)
_NAN = ("nan", "uninitialised")
# An error in every logit fits these by accident on a few cases: this many times fewer than it breaks.
_BY_ACCIDENT = ("narrow-scores", "scale-ignored")
_FEWER = 8
# Near the end of exp's range in fp32. A softmax that leaves it gives NaN, zeros or a few lost digits.
_LARGE_LOGIT = 80


def faults_of(verdicts: Iterable[Verdict]) -> list[Cause]:
    """`causes_of`, with each cause that may be part of another moved into that one's `perhaps`."""
    causes = causes_of(verdicts)
    suspects = [_Suspect(c) for c in causes if c.smallest.outcome == Outcome.FAIL and not c.smallest.known]
    homes = sorted(suspects, key=lambda each: (each.is_symptom, -len(each.cases)))
    parts = {id(cause): list[Cause]() for cause in causes}
    for suspect in reversed([*homes]):
        if home := next((home for home in homes if home is not suspect and home.may_explain(suspect)), None):
            homes.remove(suspect)
            parts[id(home.cause)] += [suspect.cause, *parts.pop(id(suspect.cause))]
    return [
        replace(cause, perhaps=tuple(sorted(parts[id(cause)], key=lambda part: -len(part.cases))))
        for cause in causes
        if id(cause) in parts
    ]


class _Suspect:
    """A wrong result that no known deviation covers."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause
        self.cases = cause.cases
        self.clauses = set(cause.clauses)
        self.backend = cause.smallest.backend
        self.clause = cause.smallest.clause
        self.diagnosis = cause.smallest.diagnosis
        self.reach = self.clauses.union(*(_ALSO_SHOWS_IN.get(clause, ()) for clause in self.clauses))

    @property
    def is_symptom(self) -> bool:
        """Whether its diagnosis says how the result looks, and not why."""
        return self.diagnosis in (*VAGUE, "zeros") or (self.diagnosis, self.clause) == ("lse-plus-inf", Clause.LSE)

    @cached_property
    def shared(self) -> frozenset[str]:
        return frozenset.intersection(*(case_of(case).features for case in self.cases)) - (BASIC - {"views"})

    @cached_property
    def trigger(self) -> frozenset[str]:
        feature = _FEATURE_OF.get(self.diagnosis or "")
        return (feature and self.shared - _COMMON.difference(feature.words)) or self.shared

    @cached_property
    def needs_large_logits(self) -> bool:
        """Most of its cases ask for them. A few others reach them through their values or their scale."""
        return 2 * sum(abs(case_of(case).logits or 0) >= _LARGE_LOGIT for case in self.cases) > len(self.cases)

    def may_explain(self, other: "_Suspect") -> bool:
        if self.backend != other.backend:
            return False
        if (self.diagnosis, other.diagnosis) == ("mean-of-v", "lse-finite"):  # both come of a finite mask value
            return other.cases <= self.cases
        if other.diagnosis in _BY_ACCIDENT:
            everywhere = (self.diagnosis, self.clause) == ("unexplained", Clause.OUTPUT) and not self.trigger
            return everywhere and len(self.cases) >= _FEWER * len(other.cases)
        if other.diagnosis == "unowned-storage":  # a wrong address lies outside the tensor only on some cases
            return self.diagnosis == "unexplained" and other.cases < self.cases
        if not other.is_symptom:
            return False
        if self.needs_large_logits and other.needs_large_logits:
            return True
        if 3 * len(self.cases & other.cases) >= len(other.cases):
            return other.clause in self.reach or bool(self.clauses & _SPOIL_THE_CALL)
        if not self._looks_like(other):
            return False
        if self.trigger:
            return self.trigger <= other.shared
        alike = self.diagnosis == other.diagnosis or (not self.is_symptom and len(other.cases) < len(self.cases))
        # With no trigger to go by, one that has a trigger of its own must break the very same clauses.
        return alike and (other.clauses == self.clauses if other.shared - _COMMON else other.clauses <= self.reach)

    def _looks_like(self, other: "_Suspect") -> bool:
        """A fault of the backward pass alone is not a forward one, and NaN is not a wrong number."""
        if other.clause in _BACKWARD and self.clause not in _BACKWARD:
            return False
        return other.clause in self.reach and (self.diagnosis in _NAN) == (other.diagnosis in _NAN)
