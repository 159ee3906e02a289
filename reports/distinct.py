"""Which causes share a block in the terminal, so that one fault is read once."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from attn_conformance.cases.capabilities import BASIC
from attn_conformance.reports.causes import VAGUE, Cause, case_of, causes_of
from attn_conformance.reports.records import BackendInfo, Outcome, Verdict


@dataclass
class Distinct:
    cause: Cause
    perhaps: list[Cause] = field(default_factory=list)  # of the same backend, which no diagnosis explains
    elsewhere: list[Cause] = field(default_factory=list)  # the same look in other entry points of its library


def distinct(verdicts: Iterable[Verdict], backends: Iterable[BackendInfo]) -> list[Distinct]:
    infos, found = {backend.name: backend for backend in backends}, dict[Hashable, Distinct]()
    causes, homes = causes_of(verdicts), list[tuple[Cause, Distinct]]()
    # Those with a diagnosis come first, to be there for the others.
    for number, cause in sorted(enumerate(causes), key=lambda pair: _is_vague(pair[1])):
        first = cause.smallest
        where = (first.case, first.clause) if first.diagnosis in VAGUE else None
        info, look = infos[first.backend], first.known or (first.outcome, first.diagnosis, where)
        key = (info.library, look) if info.built_in else number
        if home := next((home for other, home in homes if _may_explain(other, cause)), None):
            home.perhaps.append(cause)
            continue
        if key in found:
            found[key].elsewhere.append(cause)
        homes.append((cause, found.setdefault(key, Distinct(cause))))
    return sorted(found.values(), key=lambda each: (each.cause.smallest.backend, -len(each.cause.cases)))


def _is_vague(cause: Cause) -> bool:
    first = cause.smallest
    return first.outcome == Outcome.FAIL and first.diagnosis in VAGUE and not first.known


def _may_explain(cause: Cause, vague: Cause) -> bool:
    """Whether `vague` breaks nothing else, or shows only with the features that every case of `cause` has."""
    ours, theirs = cause.smallest, vague.smallest
    if not _is_vague(vague) or ours.known or (ours.backend, ours.outcome) != (theirs.backend, theirs.outcome):
        return False
    trigger = _shared_features(cause)
    alike = ours.diagnosis == theirs.diagnosis and vague.clauses.keys() <= cause.clauses.keys()
    return theirs.clause in cause.clauses and bool(trigger or alike) and trigger <= _shared_features(vague)


def _shared_features(cause: Cause) -> frozenset[str]:
    return frozenset.intersection(*(case_of(case).features for case in cause.cases)) - BASIC
