"""`deterministic`: the same call gives the same bits, forward and backward."""

from attn_conformance.backends.caller import Caller
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import bitwise
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Miss

_REPEATS = 2
_REPEATS_FOR_RACES = 8


def _call(caller: Caller) -> Results:
    calls = _REPEATS_FOR_RACES if caller.case.reuse == "repeat" else _REPEATS
    return bitwise.differences(caller.main, bitwise.furthest_repeats(caller, calls))


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if not miss.only_bits:
        return Diagnosis("repeat-wrong", f"{miss.name} goes wrong when the same call is made again")
    if miss.name in ("out", "lse"):
        return Diagnosis("forward-varies", "the forward pass gives other bits from one call to the next")
    return Diagnosis("backward-varies", "the gradients get other bits from one call to the next, as with atomic sums")


_STEP = Step(
    "again", _call, stage=Stage.SPOT_CHECK, during="on a repeat", replay=lambda *_: Replay(same_bits="repeats")
)

RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=lambda comparison: bitwise.measure(comparison, _STEP.name, ["on a repeat"]),
    diagnose=_diagnose,
    steps=(_STEP,),
    observed=lambda answer: _STEP.name in answer.further,
)
