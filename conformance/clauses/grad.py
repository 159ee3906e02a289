"""`grad`: for a loss on the output, dQ, dK and dV are within their budgets."""

from attn_conformance.cases.problem import GRADIENTS
from attn_conformance.clauses.rule import Rule
from attn_conformance.measure import lost_rows
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.hypotheses import FORWARD

RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=lambda comparison: lost_rows.measure(comparison, GRADIENTS, loss="dout"),
    diagnose=Symptoms.gradients,
    needs=("dq",),
    follows=FORWARD,
)
