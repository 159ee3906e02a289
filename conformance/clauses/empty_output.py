"""`empty-output`: the output of a row with no visible key is exactly 0."""

from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms, only
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Miss
from attn_conformance.reports.clauses import Clause


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if nan := symptoms.nan(miss):
        return nan
    if symptoms.fits.mean_of_v(miss.bad.any(2, keepdim=True)):
        if not symptoms.fits.forward:
            return Diagnosis("mean-of-v", "empty rows hold the mean of V")
        # With one key, say, the mean of V is also what a wrong mask gives.
        if not symptoms.failed(Clause.OUTPUT, Clause.MASK):
            return UNEXPLAINED
    return only(symptoms.fits.forward)


RULE = Rule(
    applies=lambda expected: expected.any_empty,
    measure=lambda comparison: comparison.exactly("out", 0.0),
    diagnose=_diagnose,
    follows=(Clause.MASK,),
    whatever_the_choice=True,
)
