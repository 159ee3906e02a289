"""With no failure to point at, a script holds each whole result to the widest of its budgets."""

from attn_conformance.cases.problem import Problem
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import sections


def widest(problem: Problem, precision: str, of_lse_loss: bool = False) -> dict[str, float]:
    found = dict.fromkeys(("dq_lse", "dk_lse") if of_lse_loss else ("out", "lse", "dq", "dk", "dv"), 0.0)
    for section in sections(problem):
        reference = Expected(section).reference(precision, 1 + of_lse_loss)
        for name, budget in ((name, reference.budget[name]) for name in found):
            if name == "lse" and problem.q.itemsize == 2:  # the LSE may come back in 16 bits
                budget = budget + 2**-8 * reference.right["lse"].nan_to_num(0, 0, 0).abs()
            found[name] = max(found[name], ELEMENT_LIMIT * float(budget.max()) if budget.numel() else 0.0)
    return found
