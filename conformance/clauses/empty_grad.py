"""`empty-grad`: with empty rows or unseen keys every gradient is finite, and theirs are exactly 0."""

from attn_conformance.cases.problem import GRADIENTS
from attn_conformance.clauses.rule import Rule
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.hypotheses import FORWARD
from attn_conformance.measure.misses import Measure, all_of


def _measure(comparison: Comparison) -> Measure:
    zero = [comparison.exactly(name, 0.0) for name in GRADIENTS]
    finite = [_finite(comparison, name) for name in GRADIENTS]
    return all_of(*zero, *finite)


def _finite(comparison: Comparison, name: str) -> Measure:
    got = comparison.got[name]
    return Measure(comparison.miss(name, comparison.error(name, got).isinf(), got, "are not finite"))


RULE = Rule(
    applies=lambda expected: expected.any_empty or expected.any_unseen,
    measure=_measure,
    diagnose=Symptoms.gradients,
    needs=("dq",),
    follows=FORWARD,
)
