"""With no failure to point at, a script holds each whole result to the widest of its budgets."""

from attn_conformance.cases.problem import Problem
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import sections


def widest(problem: Problem, precision: str, of_lse_loss: bool = False) -> dict[str, float]:
    names = ("dq_lse", "dk_lse") if of_lse_loss else ("out", "lse", "dq", "dk", "dv")
    losses = 2 if of_lse_loss else 1
    tolerances = dict.fromkeys(names, 0.0)
    for section in sections(problem):
        reference = Expected(section).reference(precision, losses)
        for name in names:
            budget = reference.budget[name]
            if name == "lse" and problem.q.itemsize == 2:  # the LSE may come back in 16 bits
                budget = budget + 2**-8 * reference.right["lse"].nan_to_num(0, 0, 0).abs()
            if budget.numel():
                tolerances[name] = max(tolerances[name], ELEMENT_LIMIT * float(budget.max()))
    return tolerances
