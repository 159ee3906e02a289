"""`learned-grad`: for a loss on the output, the gradient of a bias or of sinks is within its budget."""

import math

import torch
from torch import Tensor

from attn_conformance.backends.caller import Caller
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure import learned_gradients, other_calls, sizes
from attn_conformance.measure.budget import ELEMENT_LIMIT
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.findings import Diagnosis, Lead
from attn_conformance.measure.hypotheses import FORWARD
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Element


def _call(caller: Caller) -> Results:
    # A call of its own: compiled kernels free their saved tensors and cannot be differentiated twice.
    call = caller.attend(caller.problem)
    forward = caller.differing(call.results())
    name = str(caller.case.learned)
    with caller.free_memory(backward=True):
        gradient = call.learned_gradient()
    if gradient is None:
        gradient = torch.zeros_like(call.options[name])
    return caller.kept({f"d{name}": gradient}) | forward


def _applies(expected: Expected) -> object:
    """The gradient sums over the whole problem, so it is judged once, with the first section."""
    section = expected.section
    first = section.sequences.start == 0 and section.kv_heads.start == 0
    return expected.problem.learned and first and not expected.problem.sample


def _got(comparison: Comparison) -> tuple[str, Tensor]:
    name = f"d{comparison.problem.learned}"
    return name, comparison.answer.further[STEP.name][name].double()


def _measure(comparison: Comparison) -> Measure:
    name, got = _got(comparison)
    problem = comparison.problem
    if not got.numel():
        return Measure()
    right, limit = learned_gradients.gradient(problem, comparison.answer.precision)
    ratios = ((got - right).abs_() / limit).nan_to_num_(nan=math.inf, posinf=math.inf)
    worst = ELEMENT_LIMIT * float(ratios.max())
    bad = ratios > 1
    if not bad.any():
        miss = other_calls.forward_miss(comparison, STEP.name, "went wrong on a second call")
        found = comparison.sharpness_of_elements(right.abs(), limit)
        return Measure(miss, worst, sharpness={name: found} if found else {})
    index = tuple(bad.nonzero()[0].tolist())
    element = Element(f"{name}{[*index]}", f"{right[index].item() + 0.0:.7g}", f"{got[index].item():.7g}")
    counted = f"{int(bad.sum()):,} of {bad.numel():,} elements are outside the budget"
    message = f"{element.where}: expected {element.expected}, got {element.actual}; {counted}"
    lead = Lead(STEP.name, result=name, index=index, tolerance=float(limit[index]))
    # A row is a query's for a bias, and all the heads' for sinks.
    error = sizes.of_rows(got=got, right=right, rows=bad.any(-1, keepdim=True), budget=limit)
    return Measure(Miss(name=name, element=element, message=message, lead=lead, bad=bad, error=error), worst)


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    comparison = symptoms.comparison
    name, got = _got(comparison)
    option = comparison.problem.learned
    if miss.name != name:
        return Diagnosis("stale-state", "the result changes when the call is repeated")
    if got.isnan().any():
        return Diagnosis("nan", f"{name} is NaN")
    if symptoms.failed(*FORWARD, Clause.GRAD):
        return UNEXPLAINED
    if not got.any():
        return Diagnosis("learned-grad-dropped", f"{option} requires grad, and gets none")
    right, limit = learned_gradients.gradient(comparison.problem, comparison.answer.precision)
    factor = float((got * right).sum() / right.square().sum())
    is_multiple = ((got - factor * right).abs() <= limit * max(1, abs(factor))).all()
    # Any one number is a multiple of any other, so it takes two that stand clear of their rounding.
    clear = int((right.abs() > 4 * limit).sum())
    if is_multiple and clear > 1:
        return Diagnosis("learned-grad-scaled", f"{name} is {factor:.3g} times what it should be")
    return UNEXPLAINED


STEP = Step(
    "learned-backward",
    _call,
    when=lambda caller: caller.case.learned and "dq" in caller.main,
    during="in the backward pass of a bias or of sinks",
    replay=lambda case, problem, which: Replay(loss="out", learned=True),
)

RULE = Rule(
    applies=_applies,
    measure=_measure,
    diagnose=_diagnose,
    steps=(STEP,),
    observed=lambda answer: STEP.name in answer.further,
    follows=(*FORWARD, Clause.GRAD),
)
