"""`lse-grad`: a gradient sent into the LSE reaches Q and K, as ring attention needs."""

from dataclasses import replace

from attn_conformance.backends.caller import Caller
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Step
from attn_conformance.measure import lost_rows, other_calls
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import UNEXPLAINED, Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss
from attn_conformance.reports.clauses import Clause

_RESULTS = ("dq_lse", "dk_lse")


def _call(caller: Caller) -> Results:
    # A call of its own: compiled kernels free their saved tensors and cannot be differentiated twice.
    call = caller.attend(caller.problem)
    forward = caller.differing(call.results())
    with caller.free_memory(backward=True):
        gradients = call.lse_gradients()
    del call
    return caller.kept(gradients) | forward


def _measure(comparison: Comparison) -> Measure:
    measure = lost_rows.measure(comparison, _RESULTS, loss="dlse")
    if measure.miss:
        return measure
    return replace(measure, miss=other_calls.forward_miss(comparison, _STEP.name, "went wrong on a second call"))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if miss.name not in _RESULTS:
        return Diagnosis("stale-state", "the result changes when the call is repeated")
    got = symptoms.comparison.got
    # A backward pass that gives zeros for the output's gradient too has not dropped the LSE's in particular.
    gives_nothing = symptoms.failed(Clause.GRAD) and not got["dq"].any()
    if not gives_nothing and not any(got[name].any() for name in _RESULTS):
        return Diagnosis("lse-grad-dropped", "the LSE takes a gradient and drops it")
    return symptoms.nan(miss) or UNEXPLAINED


_STEP = Step(
    "lse-backward",
    _call,
    when=lambda caller: caller.lse_differentiable and "dq" in caller.main,
    during="in the backward pass of the LSE",
    main=True,
    replay=lambda case, problem, which: Replay(loss="lse"),
)

RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    needs=("lse", "dq", "dq_lse"),
    steps=(_STEP,),
    observed=lambda answer: "dq_lse" in answer.main or not answer.died,
    follows=(Clause.MASK, Clause.OUTPUT, Clause.LSE, Clause.GRAD),
)
