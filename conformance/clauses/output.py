"""`output`: the output of each row that has keys is within its budget."""

from dataclasses import replace

import torch

from attn_conformance.cases.problem import Data
from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison, Measure, Miss
from attn_conformance.measure.diagnosis import Symptoms, only
from attn_conformance.measure.error_places import edge
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.output_rows import Row
from attn_conformance.reports.clauses import Clause
from attn_conformance.rounding import Terms, g


def _measure(comparison: Comparison) -> Measure:
    measure = comparison.live("out")
    if measure.miss:
        return replace(measure, miss=replace(measure.miss, keys=_misweighted_keys(comparison, measure.miss)))
    if comparison.problem.options.get("dropout_p") or comparison.arithmetic.flush:  # the weights do not add up to 1
        return measure
    if comparison.problem.data is Data.UNKNOWN and not measure.sharp:
        return replace(measure, miss=_averages_v(comparison, measure).miss)
    return _averages_v(comparison, measure) if comparison.problem.data is Data.OFFSET else measure


def _misweighted_keys(comparison: Comparison, miss: Miss) -> str:
    row = miss.first[:2]
    if not (found := Row(comparison.expected, *row).misweighted(comparison.got["out"][row])):
        return ""
    keys, factor = found
    start = edge(keys.start, comparison.problem.page)
    return f"in the first bad row, keys {keys[0]}-{keys[-1]}{start} have {round(factor, 2) + 0:g} times their weight"


def _averages_v(comparison: Comparison, measure: Measure) -> Measure:
    """Where logits are so large that the budget says little, the output must still be an average of V."""
    low, high = comparison.expected.value_range
    live = ~comparison.expected.empty
    got = comparison.got["out"]
    right = comparison.right["out"]
    arithmetic = comparison.arithmetic
    lse = comparison.right["lse"].abs().nan_to_num(posinf=0)
    keys = max(comparison.problem.kv_lens)
    rounding = 3 * arithmetic.u + Terms(arithmetic, 1, keys).g(keys) + g(0) * lse + keys * arithmetic.eta
    slack = ELEMENT_LIMIT * rounding * torch.maximum(low.abs(), high.abs())
    outside = ((got < low - slack) | (got > high + slack)) & live
    why = "are not between the least and the greatest visible V"
    miss = comparison.miss("out", outside, got, why, limit=torch.where(got > right, high - right, right - low) + slack)
    return Measure(miss, measure.ratio, measure.exercised or bool(((low > slack) & live).any()))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if nan := symptoms.nan(miss):
        return nan
    if not symptoms.fits.forward and not symptoms.comparison.got["out"][miss.bad.any(2)].any():
        return Diagnosis("zeros", "rows that have keys come back as zeros")
    return only(symptoms.fits.forward) if symptoms.fits.forward else symptoms.narrow_scores


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    follows=(Clause.MASK, Clause.DROPOUT),
)
