"""Holds another call of the same problem to the budget. What the problem's own call got wrong is not told twice."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from attn_conformance.cases.problem import Results
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss, first_of
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.reports.clauses import Clause

_FAR_WORSE = 4  # times the worst error of the problem's own call


def newly_wrong(comparison: Comparison, name: str, again: Tensor) -> Tensor:
    """What was wrong the first time is another clause's to report, unless it has become far worse."""
    first = comparison.got[name]
    # The row rule looks only at the worst rows, so it can judge the same values differently beside other ones.
    wrong = ~comparison.within(name, again) & (again != first)
    if not wrong.any():
        return wrong
    was_right = comparison.within(name, first)
    bar = _FAR_WORSE * comparison.error(name, first).max()
    if not bar < comparison.right[name].nan_to_num(0, 0, 0).abs().max():
        return wrong & was_right  # nothing is far worse than garbage
    far_worse = comparison.error(name, again) > bar + ELEMENT_LIMIT * comparison.budget(name)
    return wrong & (was_right | far_worse)


def measure(comparison: Comparison, steps: list[str], why: str) -> Measure:
    """For steps that give only the results which differ from those of the problem's own call."""
    miss = first_of(_miss(comparison, comparison.further(step), step=step, why=why) for step in steps)
    differing = [name for step in steps for name in comparison.answer.further.get(step, {})]
    return Measure(miss, sharpness=sharpness(comparison, differing))


def of_any_repeat(misses: Mapping[Clause, Miss]) -> Diagnosis | None:
    """If a plain repeat goes wrong too, then what was special about another call is not shown to be the cause."""
    repeat = misses.get(Clause.DETERMINISTIC)
    if repeat is None or repeat.only_bits:
        return None
    return Diagnosis("repeat-wrong", "a plain repeat of the call goes wrong too", Clause.DETERMINISTIC)


def forward_miss(comparison: Comparison, step: str, why: str) -> Miss | None:
    """For a step that is about something else, and gives an output or an LSE that differs only in passing."""
    given = comparison.answer.further.get(step, {})
    forward = {name: x for name, x in given.items() if name in ("out", "lse")}
    return _miss(comparison, comparison.cut(forward), step=step, why=why)


def _miss(comparison: Comparison, results: Results, *, step: str, why: str) -> Miss | None:
    miss = first_of(comparison.miss(name, newly_wrong(comparison, name, x), x, why) for name, x in results.items())
    return miss and miss.leading(step=step)


def sharpness(comparison: Comparison, differing: Iterable[str]) -> dict[str, Sharpness]:
    """Of `newly_wrong`. A result with the same bits needs no budget, so only one that differs can be in doubt."""
    differing = set(differing)
    found = {}
    for name in comparison.got:
        if name != "out" and name not in differing:
            continue
        if own := comparison.sharpness_of_within(name):
            found[name] = own._replace(judged=own.judged or name not in differing)
    return found
