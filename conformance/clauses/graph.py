"""`graph`: captured in a CUDA graph, and replayed with other values and lengths, the forward pass is right."""

from functools import partial
from typing import Any

import torch

from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.call import Call, layout_of
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.memory import ran_out
from attn_conformance.backends.streams import NotCapturable, through_graph
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import other_calls
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss


def _call(caller: Caller, other_lengths: bool) -> Results:
    caller.require_gpu()
    call = Call(caller.backend.for_graph(caller.case), caller.case, caller.problem)
    lengths = call.layout.other_lengths(caller.case) if other_lengths else {}
    at_capture = [(call.options[name], other) for name, other in lengths.items()]

    def attend() -> Any:
        if not torch.cuda.is_current_stream_capturing():
            return call.attend()
        # Nothing runs during a capture, so a call that waits for its results, as JAX does, waits for ever.
        with caller.declining_if_hung("cannot be captured: the call waits for the device"):
            return call.attend()

    try:
        call.out, call.lse = through_graph(attend, call.tensors, at_capture)
    except NotCapturable as error:
        if ran_out(str(error)):  # which says nothing of capture, and earns the case another try
            raise (error.__cause__ or error) from None
        raise Unsupported(f"cannot be captured: {error}") from None
    return caller.differing(call.results())


def _step(name: str, *, other_lengths: bool) -> Step:
    def when(caller: Caller) -> object:
        if not other_lengths:
            return not caller.case.random
        if caller.case.extension:  # its arguments hold for the case's own lengths
            return False
        # Without the plain replay, a failure here could not be laid to the lengths.
        return "replayed" in caller.further and layout_of(caller.backend, caller.case).other_lengths(caller.case)

    replay = Replay(graph="lengths" if other_lengths else "values")
    run = partial(_call, other_lengths=other_lengths)
    return Step(name, run, stage=Stage.SPOT_CHECK, when=when, during="in a CUDA graph", replay=lambda *_: replay)


_DIAGNOSES = {
    _step("replayed", other_lengths=False): Diagnosis(
        "not-in-graph", "the capture succeeds, and misses some of the call's work"
    ),
    _step("replayed-longer", other_lengths=True): Diagnosis(
        "baked-length", "the graph keeps the lengths that it was captured with"
    ),
}


def _measure(comparison: Comparison) -> Measure:
    return other_calls.measure(
        comparison, [step.name for step in _DIAGNOSES], "went wrong when replayed from a CUDA graph"
    )


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if repeat := other_calls.of_any_repeat(symptoms.misses):
        return repeat
    return next(diagnosis for step, diagnosis in _DIAGNOSES.items() if step.name == miss.lead.step)


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    steps=tuple(_DIAGNOSES),
    observed=lambda answer: "replayed" in answer.further,
)
