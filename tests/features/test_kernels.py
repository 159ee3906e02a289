"""Correct kernels and planted faults in the features of today's engines, with the scripts that show the faults."""

import contextlib
import io
from dataclasses import replace

import pytest
import torch
from planted import features, formats
from planted.declare import declare
from planted.harness import answer, failures, run, why_not
from planted.styles import FEATURE_STYLES, FOR_FEATURES

from attn_conformance import Case, repro
from attn_conformance.backends import discovery
from attn_conformance.backends.call import Call
from attn_conformance.cases import corpus, regrouping, tensors
from attn_conformance.judge import exercised, judge
from attn_conformance.measure import dropout_masks
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome

OWN_CLAUSES = {"append": Clause.CACHE, "dropout": Clause.DROPOUT, "learned": Clause.LEARNED_GRAD}
FAULTS = {fault.name: fault for faults in features.FAMILIES.values() for fault in faults}


# Those of the stored formats and of int8 are in tests/formats, on the cases that aim at them.
@pytest.mark.parametrize("feature", [name for name in FEATURE_STYLES if name not in formats.SOUND])
def test_a_correct_kernel_passes_the_features_cases_in_smoke(feature):
    cases = [case for case in corpus.select("smoke") if FOR_FEATURES[feature][0](case)]
    runs = [(c, run(kernel, c)) for kernel in FEATURE_STYLES[feature] for c in cases if not why_not(kernel, c)]
    assert runs
    for case, verdicts in runs:
        own = OWN_CLAUSES.get(feature, Clause.OUTPUT if any(case.kv) else Clause.EMPTY_OUTPUT)
        assert not failures(verdicts) and verdicts[own].outcome == Outcome.PASS


@pytest.mark.parametrize(
    "trigger",
    [
        "q=4,kv=40,b=256,h=5/1,d=128,dtype=bf16,causal=br,fp8=qkvo",
        "q=130,kv=130,h=32/2,d=256,dtype=bf16,causal=br,fp8=qkv",
        "q=4,kv=3,h=16/1,d=576,dv=512,dtype=bf16,causal=br,latent=1,fp8=qkv",
        "q=9+8+8,kv=9+8+8,h=2,d=64,dtype=fp16,gaps=3+0+0,qgaps=3+0+0",
        "q=1,kv=70,b=2,h=4/2,d=64,dtype=fp16,views=plain+longer+longer-permuted+plain",
    ],
)
def test_the_triggers_of_public_reports_are_in_standard(trigger):
    assert Case.parse(trigger) in corpus.select("standard")


BF16, FP16 = "d=128,dtype=bf16", "d=64,dtype=fp16"
DROPOUT = f"q=30,kv=140,b=2,h=2,{FP16},dropout=0.25"
APPEND = f"q=5+1,kv=19+4,h=4/2,{FP16},causal=br,append=1,rotary=32,interleaved=1"
SHOWN_BY = {
    "out-scale-unused": f"q=3,kv=20,h=2,{BF16},fp8=qkvo",
    "first-heads-scales": f"q=3,kv=20,h=4/2,{BF16},fp8=qkv,head_scales=1",
    "gap-is-attended": f"q=9+8,kv=9+8,h=2,{BF16},gaps=9+0,qgaps=1",
    "left-padding-ignored": f"q=1+1,kv=9+8,h=2,{BF16},leftpad=5+2",
    "last-page-from-the-rows-end": f"q=1+1,kv=9+40,h=2,{BF16},table=stale",
    "shared-page-read-once": f"q=1+1,kv=20+40,h=2,{BF16},shared=16",
    "tree-as-a-chain": f"q=7,kv=20,h=2,{BF16},mask=tree",
    "padding-wraps-around": f"q=7+2,kv=40+9,h=2,{BF16},topk=16",
    "dbias-times-scale": f"q=9,kv=9,b=2,h=2,{FP16},bias=per-head,learned=bias",
    "dbias-dropped": f"q=9,kv=9,b=2,h=2,{FP16},bias=keys,learned=bias",
    "dsinks-sign": f"q=9,kv=9,h=4/2,{FP16},sinks=1,learned=sinks",
    **dict.fromkeys(("cache-never-written", "write-fills-the-page", "rotary-always-halves"), APPEND),
    **{fault.name: DROPOUT for fault in features.FAMILIES["dropout"]},
}


@pytest.mark.parametrize("name", SHOWN_BY)
def test_a_script_fails_on_its_fault_and_passes_once_that_is_mended(name, monkeypatch):
    fault, case = FAULTS[name], Case.parse(SHOWN_BY[name])
    problem = tensors.build(case)
    finding = judge(problem, answer(fault.kernel, case, problem))[Clause(fault.clause)]
    script = repro.script(fault.kernel, "planted.py", case, finding.lead)
    assert max(map(len, script.splitlines())) <= 120
    with contextlib.redirect_stdout(io.StringIO()):
        monkeypatch.setattr(discovery, "load", lambda source: [fault.mended])
        exec(script, {})
        monkeypatch.setattr(discovery, "load", lambda source: [fault.kernel])
        with pytest.raises(AssertionError):
            exec(script, {})


def test_a_probe_sees_one_key_in_fp8_or_is_unjudged():
    kernel = FAULTS["fp8-q-loses-the-last-key"].kernel
    for terms in ("kv=300,fp8=qkvo", "kv=1024,fp8=qkv", "kv=9000,fp8=qkv"):
        assert run(kernel, f"q=1,h=1,{BF16},{terms}")[Clause.MASK].outcome == Outcome.FAIL
    assert run(kernel, f"q=1,kv=9000,h=1,{BF16},fp8=qkvo")[Clause.MASK].outcome == Outcome.UNJUDGED


def test_zeros_written_to_free_slots_are_a_stray_write():
    right = FEATURE_STYLES["append"][0]

    def attend(q, k, v, **keywords):
        k[0, 9:] = 0
        return right.function(q, k, v, **keywords)

    attend.__signature__ = right.function.__signature__
    (verdict,) = failures(run(replace(right, function=attend), f"q=1,kv=9,h=2,{FP16},append=1"))
    assert verdict.diagnosis == "cache-stray-write"


def test_learned_sinks_go_with_parts():
    assert not failures(run(FEATURE_STYLES["learned"][0], f"q=4,kv=20,h=2,{FP16},sinks=1,parts=10+10,learned=sinks"))


def test_a_bias_whose_gradient_is_not_implemented_is_refused(write_kernel, judge_cases):
    body = """
class Constant(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError("no gradient for a bias")
return right(q, k, v, scale=scale, bias=Constant.apply(bias))"""
    kernel = write_kernel(body.strip(), keywords="scale, bias", options="backward=True")
    finished = judge_cases(kernel, ["q=4,kv=9,h=2,d=16,dtype=fp32,bias=dense,learned=bias"])
    outcomes = {verdict.clause: verdict.outcome for verdict in finished.run.verdicts}
    assert (outcomes[Clause.GRAD], outcomes[Clause.LEARNED_GRAD]) == (Outcome.PASS, Outcome.REFUSED)


def test_a_request_keeps_its_padding_in_another_batch():
    case = Case.parse(f"q=1+1+1,kv=33+257+16,h=2,{FP16},leftpad=5+70")
    assert regrouping.batch_case(case, (2, 1)).leftpad == (5, 70) and regrouping.batch_case(case, (1,)).leftpad == (70,)


def test_padded_rows_of_fp8_stay_aligned():
    case = Case.parse(f"q=1,kv=37,h=2,{BF16},fp8=kv,views=padded+padded+padded+plain")
    call = Call(FEATURE_STYLES["fp8"][0], case, tensors.build(case))
    assert all(x.stride(2) * x.itemsize % 16 == 0 and x.stride(2) > 128 for x in call.tensors)


@pytest.mark.parametrize("size", ["q=600,kv=131072", "q=2,kv=1048576,b=33"])
def test_lists_too_large_to_make_twice_still_have_empty_rows(size):
    clauses = exercised(tensors.outline(Case.parse(f"{size},h=1,d=16,dtype=bf16,topk=16")))
    assert {Clause.OUTPUT, Clause.EMPTY_OUTPUT} <= set(clauses)


def test_a_row_with_nothing_dropped_is_not_yet_a_repetition():
    whole = torch.ones(1, 1, 1, 160, dtype=torch.bool)
    assert not dropout_masks.repetition(whole, whole, 0.1)


def test_a_kernel_with_its_own_generator_is_not_accused_of_wrong_values():
    verdicts = run(FAULTS["own-generator"].kernel, DROPOUT)
    assert [verdict.clause for verdict in failures(verdicts)] == [Clause.DROPOUT]
    assert verdicts[Clause.OUTPUT].outcome == verdicts[Clause.GRAD].outcome == Outcome.UNJUDGED


@pytest.mark.parametrize("line", ["key-0", "last-key", "own-key", "last-row"])
def test_a_line_that_is_always_dropped_shows_in_a_ragged_batch(line):
    fault = FAULTS[f"always-drops-{line}"]
    ragged = declare("k", replace(fault.design, layout="varlen"), fault.hooks)
    (verdict,) = failures(run(ragged, f"q=4+5+6+7+8+9,kv=9+8+12+7+11+10,h=6,{FP16},dropout=0.25"))
    assert verdict.diagnosis == "dropout-rate"


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.95])
def test_fair_draws_pass_the_tests_on_the_kept_set_even_as_bytes(p):
    generator = torch.Generator().manual_seed(0)
    for shape in [(1, 1, 1, 1), (2, 2, 3, 3), (1, 2, 1, 700), (2, 4, 300, 300)]:
        draws = torch.randint(256, shape, generator=generator) <= int((1 - p) * 255)  # as flash-attn keeps
        assert not dropout_masks.wrong_rate(draws, draws | True, p)
        assert not dropout_masks.repetition(draws, draws | True, p)
    assert dropout_masks.wrong_rate(draws, draws | True, p + 0.015)
