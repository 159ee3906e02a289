"""`empty-lse`: the LSE of a row with no visible key is exactly -inf; with a sink, the sink's logit."""

import math

from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms, only
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.reports.clauses import Clause


def _measure(comparison: Comparison) -> Measure:
    if comparison.expected.has_sinks:
        return comparison.measure("lse", skip=~comparison.expected.empty)
    return comparison.exactly("lse", -math.inf)


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    wrong = symptoms.wrong_values(miss)
    if nan := symptoms.nan(miss):
        return nan
    if (wrong == math.inf).all():
        return symptoms.sentinel(wrong)
    if symptoms.fits.forward or symptoms.comparison.expected.has_sinks:
        return only(symptoms.fits.forward or symptoms.fits.lse)
    # Where the kernel attended to keys in these rows, a finite LSE is no sentinel.
    attended = symptoms.failed(Clause.EMPTY_OUTPUT) and symptoms.failed(Clause.MASK, Clause.OUTPUT)
    return UNEXPLAINED if attended else symptoms.sentinel(wrong)


RULE = Rule(
    applies=lambda expected: expected.any_empty,
    measure=_measure,
    diagnose=_diagnose,
    needs=("lse",),
    follows=(Clause.MASK,),
    whatever_the_choice=True,
)
