"""For each clause: zeros, noise or NaN in any one result of any one of its calls is never a pass, nor `varies`."""

from dataclasses import replace
from functools import wraps
from itertools import product

import pytest
import torch
from planted.declare import ALL, APPEND, Design, declare
from planted.tiled import Style

from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, tensors
from attn_conformance.clauses import STEPS, steps_for
from attn_conformance.judge import judge, judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.reports.clauses import Clause

SPOILERS = {
    "zeros": torch.zeros_like,
    "noise": lambda x: torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x),
    "nan": lambda x: torch.full_like(x, torch.nan),
}
FORWARD = ("out", "lse")
BACKWARD = ("dq", "dk", "dv")
PLAIN = "q=5,kv=9,h=2,d=16"
EMPTY = "q=9,kv=5,h=2,d=16,causal=br,window=1:,mask=random"
# For each clause that a CPU can judge: cases, and the results that it reads from each step's calls.
READS = [
    (Clause.OUTPUT, PLAIN, {"forward": ["out"]}),
    (Clause.LSE, PLAIN, {"forward": ["lse"], "probes": ["lse"]}),
    (Clause.GRAD, PLAIN, {"backward": BACKWARD}),
    (Clause.LSE_GRAD, PLAIN, {"lse-backward": [*FORWARD, "dq", "dk"]}),
    (Clause.EMPTY_OUTPUT, EMPTY, {"forward": ["out"]}),
    (Clause.EMPTY_LSE, EMPTY, {"forward": ["lse"]}),
    (Clause.EMPTY_GRAD, "q=9,kv=20,h=2,d=16,causal=br,window=1:,mask=rows", {"backward": BACKWARD}),
    (Clause.LEARNED_GRAD, f"{PLAIN},bias=dense,learned=bias", {"learned-backward": [*FORWARD, "dbias"]}),
    (Clause.MASK, "q=5,kv=200,h=2,d=16", {"probes": ["out"]}),
    (Clause.DROPOUT, "q=16,kv=32,h=2,d=16,dropout=0.25", {"kept": ["out"]}),
    (Clause.CACHE, f"{PLAIN},append=1", {"cache": FORWARD}),
    (Clause.MERGE, f"{PLAIN},parts=4+5", {"parts": FORWARD}),
    (Clause.ISOLATION, f"{PLAIN},views=padded+padded+padded+plain", {"gaps": FORWARD + BACKWARD}),
    (Clause.ISOLATION, f"{PLAIN},b=2,poison=nan", {"neighbours": FORWARD + BACKWARD}),
    (Clause.ISOLATION, f"{PLAIN},reuse=repeat", {"repeat": ["out", "dk"]}),
    (Clause.DETERMINISTIC, PLAIN, {"again": FORWARD + BACKWARD}),
    (Clause.BATCH_INVARIANT, f"{PLAIN},b=2", {"regrouped": FORWARD}),
    (Clause.DECODE_INVARIANT, f"{PLAIN},causal=br", {"decoded": FORWARD}),
]
ZERO_IS_RIGHT = (Clause.EMPTY_OUTPUT, Clause.EMPTY_GRAD)


class Spoilt:
    """A right kernel, but for one result of one call of one step."""

    def __init__(self, case, *, step="", call=0, result="", spoil=None):
        self.step, self.call, self.result, self.spoil = step, call, result, spoil
        self.calls = {}  # by step
        self.running = ""
        design = Design(f"{ALL} {APPEND}", layout="cache") if case.append else Design(f"{ALL} dropout_p")
        right = declare("k", replace(design, style=Style((64, 256))))
        self.kernel = replace(right, function=wraps(right.function)(lambda *a, **k: self.attend(right, *a, **k)))

    def attend(self, right, q, k, v, **keywords):
        number = self.calls[self.running] = self.calls.get(self.running, -1) + 1

        def spoilt(name, x):
            due = (self.running, number, name) == (self.step, self.call, self.result)
            return self.spoil(x) if due else x

        def watched(name, x):
            if x is not None and x.requires_grad:
                x = x.view_as(x)
                x.register_hook(lambda gradient: spoilt(f"d{name}", gradient))
            return x

        keywords["bias"] = watched("bias", keywords["bias"])
        out, lse = right.function(watched("q", q), watched("k", k), watched("v", v), **keywords)
        for name, x in (("out", out), ("lse", lse)):
            x.data = spoilt(name, x.data)
        return out, lse

    def outcome(self, case, problem, clause):
        caller = Caller(self.kernel, case, problem)
        asked = [clause, Clause.MASK] if clause is Clause.LSE else [clause]  # `lse` reads the probes if they are made
        for step in steps_for(caller, asked):
            self.running = step.name
            caller.note(step.name, step.run(caller), step.main)
        return judge_all(problem, [Answer(caller.main, caller.further)], [clause])[0][clause].outcome


@pytest.mark.parametrize("inputs", ["dtype=fp32", "dtype=bf16,logits=-100000"])
@pytest.mark.parametrize(("clause", "terms", "reads"), READS, ids=[f"{row[0]}-{next(iter(row[2]))}" for row in READS])
def test_a_spoilt_result_is_never_a_pass(clause, terms, reads, inputs):
    case = Case.parse(f"{terms},{inputs}")
    problem = tensors.build(case)
    sound = Spoilt(case)
    assert sound.outcome(case, problem, clause) in (
        ("pass", "varies") if inputs == "dtype=fp32" else ("pass", "varies", "unjudged")
    )
    vouched = []
    for step, results in reads.items():
        last = sound.calls.get(step, 0)
        for call, result, kind in product(sorted({0, 1, last} if last > 3 else range(last + 1)), results, SPOILERS):
            if kind == "zeros" and clause in ZERO_IS_RIGHT:
                continue
            spoilt = Spoilt(case, step=step, call=call, result=result, spoil=SPOILERS[kind])
            allowed = ("fail",) if inputs == "dtype=fp32" else ("fail", "unjudged")
            if (outcome := spoilt.outcome(case, problem, clause)) not in allowed:
                vouched.append((step, call, result, kind, outcome))
    assert vouched == []


@pytest.mark.parametrize("kind", SPOILERS)
@pytest.mark.parametrize("clause", [Clause.STREAM, Clause.GRAPH])
def test_nor_is_it_on_the_calls_that_need_a_gpu(clause, kind):
    case = Case.parse(f"{PLAIN},dtype=fp32")
    problem = tensors.build(case)
    caller = Caller(Spoilt(case).kernel, case, problem)
    for step in steps_for(caller, []):
        caller.note(step.name, step.run(caller), step.main)
    steps = [step.name for step, owner in STEPS.items() if owner is clause]
    for step, (name, x) in product(steps, caller.main.items()):
        further = {each: {} for each in steps} | {step: {name: SPOILERS[kind](x)}}
        assert judge_all(problem, [Answer(caller.main, further)], [clause])[0][clause].outcome == "fail"


def test_every_clause_on_numbers_is_walked():
    walked = {clause for clause, _, _ in READS} | {Clause.STREAM, Clause.GRAPH}
    assert set(Clause) - walked == {Clause.COMPLETES, Clause.BOUNDS}


def test_a_blunt_gradient_is_named_and_the_others_do_not_vouch_for_it():
    case = Case.parse("q=5,kv=9,h=2,d=16,dtype=bf16,logits=-30000")
    problem = tensors.build(case)
    caller = Caller(Spoilt(case).kernel, case, problem)
    for step in steps_for(caller, []):
        caller.note(step.name, step.run(caller), step.main)
    found = judge(problem, Answer(caller.main))
    assert (found[Clause.GRAD].outcome, found[Clause.GRAD].reason) == ("unjudged", "blunt")
    assert "dv" not in found[Clause.GRAD].message and found[Clause.OUTPUT].outcome == "pass"
