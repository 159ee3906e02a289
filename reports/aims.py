"""How much of the corpus a run asked, in a few lines however many backends it has."""

from collections import defaultdict
from collections.abc import Sequence

from attn_conformance.reports.records import BackendInfo, FamilyAims
from attn_conformance.reports.text import abridged

_MOST_REASONS = 4
_MOST_FAMILIES = 6
_LONGEST_REASON = 100  # characters


def aims_lines(backends: Sequence[BackendInfo], verbose: bool = False) -> list[str]:
    fitted = [backend for backend in backends if backend.aims]
    if verbose:
        return [line for backend in fitted for line in _in_full(backend)]
    return [_count_line(fitted), *_loss_lines(fitted)] if fitted else []


def _asked(backend: BackendInfo) -> int:
    return sum(family.asked for family in backend.aims)


def _total(backend: BackendInfo) -> int:
    return sum(family.total for family in backend.aims)


def _count_line(backends: list[BackendInfo]) -> str:
    fewest = min(backends, key=_asked)
    most = max(backends, key=_asked)
    if _asked(fewest) == _asked(most):
        return f"Aims asked: {_asked(most):,} of {_total(most):,}"
    least = f"{_asked(fewest):,} of {_total(fewest):,} on {fewest.name}"
    return f"Aims asked: from {least} to {_asked(most):,} on {most.name}"


def _is_lost(family: FamilyAims) -> bool:
    """Nearly every family loses a few aims to an option that the kernel lacks."""
    return 4 * family.asked < family.total


def _loss_lines(backends: list[BackendInfo]) -> list[str]:
    """A line for each of the reasons that cost the most aims."""
    families: dict[str, dict[str, None]] = defaultdict(dict)
    losers: dict[str, dict[str, None]] = defaultdict(dict)
    cost: dict[str, int] = defaultdict(int)
    for backend in backends:
        for family in filter(_is_lost, backend.aims):
            families[family.why_lost][family.family] = None
            losers[family.why_lost][backend.name] = None
            cost[family.why_lost] += family.total - family.asked
    reasons = sorted(cost, key=lambda reason: -cost[reason])
    lines = []
    for reason in reasons[:_MOST_REASONS]:
        who = "" if len(losers[reason]) == len(backends) else f" on {_some([*losers[reason]], 2)}"
        lines.append(f"Lost{who}: {_some([*families[reason]], _MOST_FAMILIES)} ({abridged(reason, _LONGEST_REASON)})")
    others = {family: None for reason in reasons[_MOST_REASONS:] for family in families[reason]}
    if others:
        lines.append(f"Lost for other reasons, which -v gives: {_some([*others], 2 * _MOST_FAMILIES)}")
    return lines


def _some(names: list[str], most: int) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def _in_full(backend: BackendInfo) -> list[str]:
    by_reason = defaultdict(list)
    for family in backend.aims:
        if family.asked < family.total:
            by_reason[family.why_lost].append(f"{family.family} ({family.total - family.asked} of {family.total})")
    lines = [f"Aims asked of {backend.name}: {_asked(backend):,} of {_total(backend):,}"]
    return lines + [f"Lost: {', '.join(names)} (mostly: {reason})" for reason, names in by_reason.items()]
