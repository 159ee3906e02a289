"""`stream`: called on a side stream, the kernel does its work there, forward and backward."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attn_conformance.backends.call import Call
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.streams import on_side_stream, side_stream
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure import other_calls
from attn_conformance.measure.compare import Comparison
from attn_conformance.measure.diagnosis import Symptoms
from attn_conformance.measure.findings import Diagnosis
from attn_conformance.measure.misses import Measure, Miss

_LONGEST_WAIT = 0.1
_waits = WeakKeyDictionary[Caller, float]()  # a case's two steps share one


def _launch_seconds(caller: Caller) -> float:
    """How long a stream must stay busy for the host to get through a pass. This also warms the side stream up."""
    call = Call(caller.backend, caller.case, caller.problem)
    dout = call.dout() if "dq" in caller.main else None
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()):
        start = time.perf_counter()
        call.attend()
        if dout is not None:
            call.differentiate(call.out, dout)
        seconds = time.perf_counter() - start
    torch.cuda.synchronize()
    return min(_LONGEST_WAIT, 2 * seconds + 5e-4)


def _delayed(caller: Caller, busy: str, call: Callable[[], Any], inputs: list[Tensor]) -> list[Any]:
    """The delay is counted in the GPU's clock cycles, and can last minutes on one that other processes share."""
    busy_stream = side_stream() if busy == "side" else torch.cuda.default_stream()
    delay_ended = torch.cuda.Event()

    def mark_and_call() -> Any:
        delay_ended.record(busy_stream)
        return call()

    with caller.untimed_until(delay_ended.query):
        return on_side_stream(mark_and_call, inputs, busy=busy, seconds=_waits[caller])


def _call(caller: Caller, busy: str) -> Results:
    caller.require_gpu()
    if caller not in _waits:
        _waits[caller] = _launch_seconds(caller)
    delayed = partial(_delayed, caller, busy)
    call = Call(caller.backend, caller.case, caller.problem)
    with caller.free_memory():
        call.out, call.lse = delayed(call.attend, call.tensors)
    results = caller.differing(call.results())
    if "dq" in caller.main:
        dout = call.dout()
        with caller.free_memory(backward=True):
            gradients = delayed(lambda: call.differentiate(call.out, dout), [dout])
        results |= caller.differing(call.packed_gradients(*gradients))
    return results


def _step(name: str, busy: str) -> Step:
    replay = Replay(busy_stream=busy)
    return Step(
        name, partial(_call, busy=busy), stage=Stage.SPOT_CHECK, during="on a side stream", replay=lambda *_: replay
    )


_DIAGNOSES = {
    _step("late-inputs", "side"): "reads its inputs before the caller's stream has written them",
    _step("early-results", "default"): "has not finished when the caller's stream has",
}


def _measure(comparison: Comparison) -> Measure:
    return other_calls.measure(comparison, [step.name for step in _DIAGNOSES], "went wrong on a side stream")


def _diagnose(symptoms: Symptoms, miss: Miss) -> Diagnosis:
    if repeat := other_calls.of_any_repeat(symptoms.misses):
        return repeat
    fault = next(fault for step, fault in _DIAGNOSES.items() if step.name == miss.lead.step)
    which = "forward" if miss.name in ("out", "lse") else "backward"
    return Diagnosis("wrong-stream", f"the {which} pass {fault}, so it works on another stream")


RULE = Rule(
    applies=lambda expected: expected.any_live,
    measure=_measure,
    diagnose=_diagnose,
    steps=tuple(_DIAGNOSES),
    observed=lambda answer: all(step.name in answer.further for step in _DIAGNOSES),
)
