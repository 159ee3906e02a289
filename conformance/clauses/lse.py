"""`lse`: the LSE of each row that has keys is within its budget."""

import math
from dataclasses import replace

from attn_conformance.clauses.rule import Rule
from attn_conformance.measure import probes
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms, only
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.reports.clauses import Clause


def _measure(comparison: Comparison) -> Measure:
    measure = comparison.live("lse")
    return measure if measure.miss else replace(measure, miss=probes.lse_miss(comparison))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if miss.lead.step == probes.STEP:
        is_nan = miss.element.actual == "nan"
        return Diagnosis("nan", "the LSE is NaN with equal logits") if is_nan else UNEXPLAINED
    if (symptoms.wrong_values(miss) == math.inf).all():
        return Diagnosis("lse-plus-inf", "the LSE is +inf")
    if nan := symptoms.nan(miss):
        return nan
    fitting = symptoms.fits.forward or symptoms.fits.lse
    return only(fitting) if fitting else symptoms.narrow_scores


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    needs=("lse",),
    follows=(Clause.MASK, Clause.OUTPUT),
    whatever_the_choice=True,
)
