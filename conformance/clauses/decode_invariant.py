"""`decode-invariant`: a token gets the same bits when it is decoded alone as it gets at the end of a prefill."""

from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, regrouping
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import bitwise
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Miss


def _is_prefill(case: Case) -> bool:
    """One whose last queries are the same problem when they are alone.

    They sit on their last keys, need no row of a mask, a bias or a function, rotate no other key, and draw
    nothing at random.
    """
    alike = not (case.mask_elements or case.has_functions or case.rotary or case.random or "tl" in case.features)
    return min(case.q) > 0 and max(case.q) > 1 and alike


def _decode(case: Case) -> Case:
    decode = case.but(q=(1,) * case.batch, causal=False, align="br", parts=None)
    # Causal masking hides nothing from a lone query. Without it, top-left kernels can run the call too.
    return decode.but(causal=case.causal) if "br" in decode.features else decode


def _call(caller: Caller) -> Results:
    problem = caller.problem
    decode = _decode(caller.case)
    if reason := caller.why_not_compare(decode):
        raise Unsupported(reason)
    again = caller.kept(caller.attend(problem.changed(regrouping.last_queries(decode)), decode).results())
    return bitwise.differences(caller.main, again, tokens=regrouping.last_tokens(problem.q_lens))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if miss.only_bits:
        return Diagnosis("decode-differs", "a token gets other bits in decode than in prefill")
    return Diagnosis("decode-wrong", "a prefill's last token goes wrong when it is decoded alone")


def _replay(case: Case, problem: Problem, which: tuple[int, ...]) -> Replay:
    return Replay([*regrouping.last_queries(_decode(case))], _decode(case), same_bits="changes")


_STEP = Step(
    "decoded",
    _call,
    stage=Stage.SPOT_CHECK,
    when=lambda caller: _is_prefill(caller.case),
    during="in decode",
    replay=_replay,
)

RULE = Rule(
    applies=lambda expected: expected.any_live and max(expected.problem.q_lens) > 1,
    measure=lambda comparison: bitwise.measure(comparison, _STEP.name, ["when it is decoded alone"]),
    diagnose=_diagnose,
    steps=(_STEP,),
    observed=lambda answer: _STEP.name in answer.further,
)
