"""`merge`: KV cut into parts, run part by part and merged by the LSE as returned, equals one pass."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller
from attn_conformance.backends.memory import NAN_BYTE
from attn_conformance.cases import Case, variations
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.completes import MERGE_OP_STEP
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, UNINITIALISED, Symptoms
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.measure.misses import Measure, Miss, all_of, first_of
from attn_conformance.oracle import merge_states
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import NONE_IS_ENOUGH
from attn_conformance.rounding import UNIT_ROUNDOFF

_PARTS = "parts"
_REFILLED = "refill-parts"
# Changes to an LSE that callers make before merging. A failed merge records the first that would have saved it.
_FIXUPS: dict[str, Callable[[Tensor], Tensor]] = {
    "+inf to -inf": lambda lse: lse.masked_fill(lse == math.inf, -math.inf),
    "below -3e4 to -inf": lambda lse: lse.masked_fill(lse < -3e4, -math.inf),
}


def _call(caller: Caller, byte: int = NAN_BYTE) -> Results:
    states = []
    for number, part in enumerate(variations.parts(caller.problem)):
        case = variations.part_case(caller.case, number)
        states.append(caller.kept(caller.attend(part, case, byte=byte).results()))
    return {name: torch.stack([state[name] for state in states]) for name in ("out", "lse")}


def _has_nan(results: Results) -> bool:
    return any(x.isnan().any() for x in results.values())


def _states(comparison: Comparison) -> Results:
    return comparison.further(_PARTS) or comparison.further(MERGE_OP_STEP.name)


def _part_states(comparison: Comparison) -> Results:
    """The right state of each part."""
    states = [comparison.expected.of(part).forward() for part in variations.parts(comparison.problem)]
    return {"out": torch.stack([out for out, _ in states]), "lse": torch.stack([lse for _, lse in states])}


def _measure(comparison: Comparison) -> Measure:
    states = _states(comparison)
    measure = _merged(comparison, states["out"], states["lse"])
    if measure.miss is None or _PARTS not in comparison.answer.further:
        return measure
    miss = replace(measure.miss, lead=_worst_part(comparison))
    return replace(measure, miss=miss, fixup=_fixup(comparison, states))


def _fixup(comparison: Comparison, states: Results) -> str:
    for name, fix in _FIXUPS.items():
        if not _merged(comparison, states["out"], fix(states["lse"])).miss:
            return name
    return NONE_IS_ENOUGH


def _merged(comparison: Comparison, outs: Tensor, lses: Tensor) -> Measure:
    out, lse = merge_states(outs, lses[..., 0].mT)
    # A part's output carries one budget, and its weight another.
    lse_budget = 2 * comparison.budget("lse")
    out_budget = 2 * comparison.budget("out")
    if comparison.lse_dtype.itemsize == 2:
        weight_error = UNIT_ROUNDOFF[comparison.lse_dtype] * lses.abs().nan_to_num(0, 0, 0).amax(0)
        out_budget = out_budget + 2 * weight_error * outs.double().abs().nan_to_num(0).amax(0)
    return all_of(_held(comparison, "lse", lse.mT[..., None], lse_budget), _held(comparison, "out", out, out_budget))


def _held(comparison: Comparison, name: str, got: Tensor, budget: Tensor) -> Measure:
    error = comparison.error(name, got)
    ratios = error / budget
    why = "differ from one pass once the parts are merged"
    miss = comparison.miss(name, ratios > ELEMENT_LIMIT, got, why, limit=ELEMENT_LIMIT * budget)
    # The row rule has no term for the weights that a 16-bit LSE gives.
    row_factor = math.sqrt(2) if comparison.lse_dtype.itemsize > 2 else None
    limits = comparison.row_limits(name, error) if row_factor else None
    if row_factor and limits is not None:
        miss = first_of([miss, comparison.row_miss(name, got, error=error, limits=row_factor * limits)])
    if miss:
        return Measure(miss, float(ratios.max()))
    found = comparison.sharpness_within(name, ELEMENT_LIMIT * budget, row_factor=row_factor)
    return Measure(None, float(ratios.max()), sharpness={name: found} if found else {})


def _worst_part(comparison: Comparison) -> Lead:
    """A merge fails because some part's state is wrong, so a script shows that part."""
    right = _part_states(comparison)
    candidates = []
    for name, states in _states(comparison).items():
        limit = 2 * ELEMENT_LIMIT * comparison.budget(name).max()
        for number, state in enumerate(states):
            error = comparison.error(name, state, right[name][number])
            if miss := comparison.miss(name, error == error.max(), state, "", limit=limit):
                lead = replace(miss.lead, step=_PARTS, which=(number,))
                candidates.append((float(error.max() / limit), lead))
    _, worst = max(candidates, key=lambda candidate: candidate[0])
    return worst


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    comparison = symptoms.comparison
    states = _states(comparison)
    refilled = comparison.further(_REFILLED)
    if _has_nan(states):
        return UNINITIALISED if refilled and not _has_nan(refilled) else Diagnosis("nan", "a state is NaN")
    if _PARTS not in comparison.answer.further:
        return UNEXPLAINED
    empty = _part_states(comparison)["lse"] == -math.inf
    sentinels = states["lse"][empty & (states["lse"] != -math.inf)]
    if not len(sentinels):
        return UNEXPLAINED
    follows = Clause.EMPTY_LSE if symptoms.failed(Clause.EMPTY_LSE) else None
    return symptoms.sentinel(sentinels)._replace(follows=follows)


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    assert case.parts is not None
    number = which[0] if which else case.parts.index(min(case.parts))
    return Replay([*variations.part_recipe(problem, number)], variations.part_case(case, number))


_STEPS = (
    Step(_PARTS, _call, when=lambda caller: "lse" in caller.main, during="on one part of the split KV", replay=_replay),
    Step(_REFILLED, lambda caller: _call(caller, 0), when=lambda caller: _has_nan(caller.further.get(_PARTS, {}))),
)

RULE = Rule(
    applies=lambda expected: expected.problem.parts is not None and expected.section.count("out"),
    measure=_measure,
    diagnose=_diagnose,
    needs=("lse",),
    steps=_STEPS,
    observed=lambda answer: _PARTS in answer.further or "lse" not in answer.main,
    follows=(Clause.MASK, Clause.OUTPUT, Clause.LSE),
    of_merge_ops=True,
    takes_its_causes_name=True,
)
