"""Which causes of one backend may be one fault. A diagnosis names a fault on some cases, and seldom on all.

There is one rule. A cause that only describes a result goes under another if their errors are of like size, they are
about the same results, and they show on the same cases or have the same trigger.
"""

from collections.abc import Iterable
from dataclasses import replace

from attn_conformance.reports.causes import VAGUE, Cause, causes_of, gravest_first
from attn_conformance.reports.error_sizes import are_far_apart
from attn_conformance.reports.records import Outcome, Verdict
from attn_conformance.reports.traits import SHAPE_TRAITS
from attn_conformance.reports.triggers import traits_shared_by

_SYMPTOMS = (*VAGUE, "zeros")
_TELLING_SHAPES = frozenset({"causal", "gqa", "batch", "decode", "dv"})
_LEAST_OVERLAP = 1 / 3  # of the symptom's cases


def faults_of(verdicts: Iterable[Verdict]) -> list[Cause]:
    """`causes_of`, with each cause that may be part of another moved into that one's `perhaps`."""
    faults = []
    homes: list[Cause] = []
    # Named causes come first, so that a symptom goes under one of those if it can.
    for cause in sorted(causes_of(verdicts), key=lambda cause: (_is_symptom(cause), -len(cause.cases))):
        if cause.smallest.outcome != Outcome.FAIL or cause.smallest.known:
            faults.append(cause)
            continue
        place = next((place for place, home in enumerate(homes) if _may_explain(home, cause)), None)
        if place is None:
            homes.append(cause)
        else:
            homes[place] = replace(homes[place], perhaps=(*homes[place].perhaps, cause))
    return sorted(faults + homes, key=gravest_first)


def _is_symptom(cause: Cause) -> bool:
    return cause.smallest.diagnosis in _SYMPTOMS


def _may_explain(home: Cause, other: Cause) -> bool:
    if home.smallest.backend != other.smallest.backend or not _is_symptom(other):
        return False
    if not _are_of_like_size(home, other) or not _reaches(home, other):
        return False
    if len(home.cases & other.cases) >= _LEAST_OVERLAP * len(other.cases):
        return True
    trigger = _trigger(home)
    return bool(trigger) and trigger <= traits_shared_by(other.cases)


def _trigger(cause: Cause) -> frozenset[str]:
    """The options that all its cases have. Where they have none, what their shapes have in common."""
    shared = traits_shared_by(cause.cases)
    return shared - SHAPE_TRAITS or shared & _TELLING_SHAPES


def _are_of_like_size(home: Cause, other: Cause) -> bool:
    """A failure with no size, such as a write to an input, says nothing of a wrong number."""
    if home.worst is None or other.worst is None:
        return home.worst is other.worst
    return not are_far_apart(home.worst.error or 0, other.worst.error or 0)


def _reaches(home: Cause, other: Cause) -> bool:
    """A wrong output can spoil the LSE and the gradients on its own cases. Neither of those can spoil the output."""
    return _needs(home) == _needs(other) or (_needs(home) < _needs(other) and bool(home.cases & other.cases))


def _needs(cause: Cause) -> set[str]:
    """What a kernel must offer for the cause to show at all."""
    return set.intersection(*(set(clause.declared.needs) for clause in cause.clauses))
