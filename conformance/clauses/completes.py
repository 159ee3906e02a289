"""`completes`: the forward and backward calls return."""

import torch

from attn_conformance.backends.call import Miswired, checked, layout_of, log_base
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.layouts.states import to_states
from attn_conformance.cases import variations
from attn_conformance.cases.problem import Results
from attn_conformance.clauses.rule import Replay, Rule, Stage, Step
from attn_conformance.measure.compare import Measure
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section


def _forward(caller: Caller) -> Results:
    caller.first = caller.attend(caller.problem)
    caller.lse_differentiable = caller.first.lse is not None and caller.first.lse.requires_grad
    return caller.kept(caller.first.results())


def _backward(caller: Caller) -> Results:
    with caller.free_memory(backward=True):
        gradients = caller.first.gradients()
    return caller.kept(gradients)


def _merge_op(caller: Caller) -> Results:
    """Gives a library's merge op the right state of each part, and returns its answer as the one state left."""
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
    steps=(FORWARD_STEP, BACKWARD_STEP, MERGE_OP_STEP),
    of_merge_ops=True,
    of_numbers=False,
    whatever_the_choice=True,
)
