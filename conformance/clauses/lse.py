"""`lse`: the LSE of each row that has keys is within its budget."""

import math

from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.compare import Miss
from attn_conformance.measure.diagnosis import Symptoms, only
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.reports.clauses import Clause


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if (symptoms.wrong_values(miss) == math.inf).all():
        return Diagnosis("lse-plus-inf", "the LSE is +inf")
    if nan := symptoms.nan(miss):
        return nan
    fitting = symptoms.fits.forward or symptoms.fits.lse
    return only(fitting) if fitting else symptoms.narrow_scores


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=lambda comparison: comparison.live("lse"),
    diagnose=_diagnose,
    needs=("lse",),
    follows=(Clause.MASK, Clause.OUTPUT),
    whatever_the_choice=True,
)
