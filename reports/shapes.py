"""The range of shapes on which a run gave verdicts."""

from collections.abc import Iterable

from attn_conformance.reports.case_ids import case_of
from attn_conformance.reports.records import DECLINED, Outcome, Verdict
from attn_conformance.reports.results import Run

_MOST_LISTED = 8
_MOST_RANGES = 2


def is_judged(verdict: Verdict) -> bool:
    return verdict.outcome not in DECLINED and verdict.outcome not in (Outcome.ERROR, Outcome.UNJUDGED)


def shapes_lines(run: Run, verbose: bool = False) -> list[str]:
    """Each range names its backends, unless all met the same one. Many ranges are told as one, but for `verbose`."""
    backends = run.by_backend()
    names: dict[str, list[str]] = {}
    everywhere = set()
    for backend, verdicts in backends:
        if ids := {verdict.case for verdict in verdicts if is_judged(verdict)}:
            names.setdefault(_ranges(ids), []).append(backend.name)
            everywhere |= ids
    if not names:
        return ["Shapes judged: none"]
    if len(next(iter(names.values()))) == len(backends):
        return [f"Shapes judged: {ranges}" for ranges in names]
    if len(names) > _MOST_RANGES and not verbose:
        return [f"Shapes judged on some backend (-v has each): {_ranges(everywhere)}"]
    return [f"Shapes judged on {', '.join(who)}: {ranges}" for ranges, who in names.items()]


def _ranges(ids: Iterable[str]) -> str:
    cases = [*map(case_of, ids)]
    axes = {
        "queries": _span({n for case in cases for n in case.q}),
        "keys": _span({n for case in cases for n in case.kv}),
        "batch": _span({case.batch for case in cases}),
        "heads": _span({case.heads for case in cases}),
        "groups": _few({case.heads // case.kv_heads for case in cases}),
        "head dims": _few({d for case in cases for d in (case.d, case.dv)}),
    }
    dtypes = ", ".join(sorted({case.dtype for case in cases}))
    return "; ".join([*(f"{axis} {values}" for axis, values in axes.items()), dtypes])


def _span(values: set[int]) -> str:
    return " to ".join(f"{n:,}" for n in sorted({min(values), max(values)}))


def _few(values: set[int]) -> str:
    """A gap matters here: groups of 1 to 8 need not include 7."""
    if len(values) > _MOST_LISTED:
        return f"{_span(values)} ({len(values)} of them)"
    return ", ".join(map(str, sorted(values)))
