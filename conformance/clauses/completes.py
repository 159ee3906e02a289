"""`completes`: the forward and backward calls return."""

from dataclasses import replace

import torch

from attn_conformance.backends import formats
from attn_conformance.backends.base import Unsupported
from attn_conformance.backends.call import Call, Miswired, checked, layout_of, log_base
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.layouts.states import to_states
from attn_conformance.cases import variations
from attn_conformance.cases.kv_formats import CUSTOM
from attn_conformance.cases.problem import Problem, Results
from attn_conformance.cases.recipes import follow
from attn_conformance.clauses.rule import Choice, Replay, Rule, Stage, Step
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.misses import Measure
from attn_conformance.measure.sections import Section


def _decoded(caller: Caller) -> Results:
    """A user's format is code that runs only in their worker, so the judge is sent what K and V decode to."""
    rows = Call(caller.backend, caller.case, caller.problem).caches()
    given = {"k": rows["cached_k"], "v": rows["cached_v"], "own_format": formats.own_format(caller.backend.kv_format)}
    made = follow(formats.from_rows(caller.case), given)
    if not all(made[name].isfinite().all() for name in "kv"):
        raise Unsupported("its kv_format cannot hold this case's K and V: they decode to NaN or an infinity")
    return caller.kept({name: made[name] for name in "kv"})


def _with_decoded(problem: Problem, answer: Answer) -> Problem | None:
    sent = answer.further.get(_DECODED_STEP.name)
    return replace(problem, k=sent["k"], v=sent["v"], decoded=True) if sent else None


def _forward(caller: Caller) -> Results:
    if caller.case.kv_format == CUSTOM:
        caller.decoded = _decoded(caller)
    caller.first = caller.attend(caller.problem)
    caller.lse_differentiable = caller.first.lse is not None and caller.first.lse.requires_grad
    return caller.kept(caller.first.results())


def _backward(caller: Caller) -> Results:
    with caller.free_memory(backward=True):
        gradients = caller.first.gradients()
    return caller.kept(gradients)


def _merge_op(caller: Caller) -> Results:
    """Gives a library's merge op the right state of each part, and returns its answer as the one state left."""
    if caller.problem.sample:
        raise Unsupported("the states of so large a case are known only for a sample of its rows")
    states = [Expected(Section.whole(part)).forward() for part in variations.parts(caller.problem)]
    outs = torch.stack([out for out, _ in states])
    lses = torch.stack([lse for _, lse in states])
    outs, lses = to_states(outs, lses, caller.device, caller.problem.q.dtype, base=log_base(caller.backend))
    with caller.free_memory():
        returned = caller.backend.attend((outs, lses), {})
    out, lse = checked(returned, outs, layout_of(caller.backend), caller.case)
    if lse is None:
        raise Miswired("a merge op must return the tensors (out, lse); it returned out alone")
    return caller.kept({"out": out[None], "lse": lse.mT[None, ..., None]})


FORWARD_STEP = Step("forward", _forward, stage=Stage.OWN_CALL, main=True)
_DECODED_STEP = Step("rows", lambda caller: caller.decoded, stage=Stage.OWN_CALL, when=lambda caller: caller.decoded)
BACKWARD_STEP = Step(
    "backward",
    _backward,
    stage=Stage.OWN_CALL,
    when=lambda caller: caller.first.backward,
    during="in the backward pass",
    main=True,
    replay=lambda case, problem, which: Replay(loss="out"),
)
MERGE_OP_STEP = Step("states", _merge_op, stage=Stage.OWN_CALL, merges=True)

RULE = Rule(
    applies=lambda expected: True,
    measure=lambda comparison: Measure(),
    steps=(FORWARD_STEP, _DECODED_STEP, BACKWARD_STEP, MERGE_OP_STEP),
    of_merge_ops=True,
    of_numbers=False,
    whatever_the_choice=True,
    choice=Choice(
        is_open=lambda problem: problem.options.get("kv_format") == CUSTOM and not problem.decoded,
        made=_with_decoded,
        unknown="what K and V decode to is not known",
    ),
)
