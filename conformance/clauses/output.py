"""`output`: the output of each row that has keys is within its budget."""

from dataclasses import replace

import torch
from torch import Tensor

from attn_conformance.cases.problem import Data
from attn_conformance.clauses.rule import Rule
from attn_conformance.measure import sharpness, sizes
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import Symptoms, only
from attn_conformance.measure.error_places import edge
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.measure.output_rows import OutputRow
from attn_conformance.measure.row_factors import with_factor_rule
from attn_conformance.measure.sharpness import Sharpness
from attn_conformance.reports.clauses import Clause
from attn_conformance.rounding import FP8_ROUNDOFF, Terms, g


def _measure(comparison: Comparison) -> Measure:
    measure = _held_to_budget(comparison)
    if not comparison.arithmetic.int8:
        return measure
    if not measure.miss:
        measure = with_factor_rule(comparison, measure)
    right = comparison.right["out"]
    errors = sizes.distance(comparison.got["out"], right).masked_fill_(comparison.expected.empty, 0)
    return replace(measure, squares=(float(errors.square().sum()), float(right.square().nansum())))


def _held_to_budget(comparison: Comparison) -> Measure:
    measure = comparison.live("out")
    if measure.miss:
        return replace(measure, miss=replace(measure.miss, keys=_misweighted_keys(comparison, measure.miss)))
    if comparison.problem.options.get("dropout_p") or "q" in comparison.problem.fp8:  # the weights do not add up to 1
        return measure
    if comparison.problem.data is Data.OFFSET:
        return _averages_v(comparison, measure)
    coarse = any(each.catches > sharpness.SMALL_ERROR for each in measure.sharpness.values())
    if comparison.problem.data is Data.UNKNOWN and coarse:
        # Any one value of V lies in the range, so on such data it can find a fault and cannot vouch for anything.
        return replace(measure, miss=_averages_v(comparison, measure).miss)
    return measure


def _misweighted_keys(comparison: Comparison, miss: Miss) -> str:
    token, head, _ = miss.first
    found = OutputRow(comparison.expected, token, head).misweighted(comparison.got["out"][token, head])
    if found is None:
        return ""
    keys, factor = found
    start = edge(keys.start, comparison.problem.page)
    return f"in the first bad row, keys {keys[0]}-{keys[-1]}{start} have {round(factor, 2) + 0:g} times their weight"


def _averages_v(comparison: Comparison, measure: Measure) -> Measure:
    """Where logits are so large that the budget says little, the output must still be an average of V."""
    low, high = comparison.expected.value_range
    # A score_mod with a threshold can leave a row with no weight, though it is not empty.
    live = ~comparison.expected.empty & comparison.right["lse"].isfinite()
    got = comparison.got["out"]
    right = comparison.right["out"]
    slack = ELEMENT_LIMIT * _error_of_sum(comparison) * torch.maximum(low.abs(), high.abs())
    outside = ((got < low - slack) | (got > high + slack)) & live
    limit = torch.where(got > right, high - right, right - low) + slack
    miss = comparison.miss("out", outside, got, "are not between the least and the greatest visible V", limit=limit)
    furthest = torch.maximum(high - right, right - low) + slack
    catches = sharpness.of_elements(size=right.abs(), limit=furthest).catches
    of_range = Sharpness(catches, judged=bool(((low > slack) & live).any()))
    of_both = {name: of_budget.or_else(of_range) for name, of_budget in measure.sharpness.items()}
    return Measure(miss, measure.ratio, sharpness=of_both)


def _error_of_sum(comparison: Comparison) -> Tensor:
    """How far from 1 rounding can put the sum of a row's weights, however wrong its logits are."""
    arithmetic = comparison.arithmetic
    lse = comparison.right["lse"].abs().nan_to_num(posinf=0)
    keys = max(comparison.problem.kv_lens)
    summing = Terms(arithmetic, power=1, length=keys).g(keys)
    in_fp8 = FP8_ROUNDOFF + keys * arithmetic.flush / 2 if arithmetic.int8 else 0  # the limit is twice this
    return 3 * arithmetic.u + 2 * arithmetic.stored + in_fp8 + summing + g(0) * lse + keys * arithmetic.eta


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if nan := symptoms.nan(miss):
        return nan
    if symptoms.fits.forward:
        return only(symptoms.fits.forward)
    wrong_rows = symptoms.comparison.got["out"][miss.bad.any(2)]
    if not wrong_rows.any():
        return Diagnosis("zeros", "rows that have keys come back as zeros")
    return symptoms.narrow_scores


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    follows=(Clause.MASK, Clause.DROPOUT),
)
