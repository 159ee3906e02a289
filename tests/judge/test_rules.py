"""Single rules of the judge, each on a case chosen for it."""

import math
import time
from dataclasses import replace

import pytest
import torch
from planted.declare import Design, declare
from planted.fault import options
from planted.faults import FAULTS
from planted.harness import answer, failures, run
from planted.styles import STYLES

from attn_conformance import check_attention, reference_attention
from attn_conformance.backends.caller import Caller
from attn_conformance.cases import Case, corpus, tensors
from attn_conformance.clauses import mask
from attn_conformance.judge import exercised, judge, judge_all
from attn_conformance.measure import bitwise
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Outcome

DENSE = Design()
RAGGED = Design(layout="varlen")


def judged(hooks, case, design=DENSE):
    return run(declare("faulty", design, hooks), Case.parse(case))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("asked", "hooks", "diagnosis"),
    [
        ("window=3:3", options(window=None), "window-ignored"),
        ("causal=br", options(causal=False), "causal-ignored"),
        ("causal=br", options(align="tl"), "causal-alignment"),
        ("chunk=5", options(chunk=None), "chunk-ignored"),
        ("scale=0.25", options(scale=64**-0.5), "scale-ignored"),
        ("softcap=2", options(softcap=None), "softcap-ignored"),
        ("alibi=1", options(alibi_slopes=None), "alibi-ignored"),
        ("sinks=1", options(sinks=None), "sinks-ignored"),
        ("mask=random", options(mask=None), "mask-ignored"),
        ("bias=dense", options(bias=None), "bias-ignored"),
        ("seed=1", {"kv_head": lambda heads, s: torch.arange(4) % 2}, "gqa-order"),
    ],
)
def test_a_kernel_that_drops_an_option_fails(asked, hooks, diagnosis, dtype):
    judgement = judged(hooks, f"q=12,kv=20,h=4/2,d=64,dtype={dtype},{asked}")
    assert {Clause.OUTPUT, Clause.LSE, Clause.GRAD} <= {verdict.clause for verdict in failures(judgement)}
    assert {verdict.diagnosis for verdict in failures(judgement)} == {diagnosis}


@pytest.mark.parametrize(
    ("hooks", "case"),
    [
        pytest.param(options(causal=False), "q=2,kv=2,causal=br", id="causal ignored, or off by one"),
        pytest.param(options(align="tl"), "q=8,kv=9,causal=br", id="top-left, or off by one"),
        pytest.param(options(window=None), "q=8,kv=8,causal=br,window=6:", id="window ignored, or off by one"),
        pytest.param(options(window=(3, 8)), "q=64,kv=8,window=3:9", id="window clamped, or off by one"),
        pytest.param({"tiles": lambda tiles, s: tiles[:1]}, "q=1,kv=65,causal=br", id="last key, or own position"),
        pytest.param(options(scale=0.13), "q=20,kv=20", id="no hypothesis"),
        pytest.param(options(window=None, softcap=None), "q=20,kv=20,window=2:2,softcap=2", id="two faults at once"),
    ],
)
def test_doubt_gives_unexplained(hooks, case):
    judgement = judged(hooks, f"{case},h=2,d=64,dtype=fp32")
    assert {verdict.diagnosis for verdict in failures(judgement)} == {"unexplained"}


def test_gradients_that_vanish_fit_no_hypothesis():
    case = Case.parse("q=3,kv=1027,h=2,d=64,dtype=fp16,values=rising")
    (verdict,) = failures(run(FAULTS["backward-always-causal"].kernel, case))
    assert (verdict.clause, verdict.diagnosis) == (Clause.GRAD, "unexplained")


def test_consequences_point_at_their_cause():
    hooks = {"reach": lambda reach, s: (reach[0] + 1, reach[1])}
    verdicts = judged(hooks, "q=40,kv=40,h=2,d=64,dtype=bf16,causal=br,window=16:")
    assert verdicts[Clause.MASK].explanation == "window keeps 18 keys, 17 asked"
    assert [verdicts[clause].follows for clause in (Clause.MASK, Clause.OUTPUT, Clause.GRAD)] == [None, "mask", "mask"]


def recovered(hooks, text, design=DENSE):
    kernel, case = declare("faulty", design, hooks), Case.parse(text)
    problem = tensors.build(case)
    return mask.recover(Caller(kernel, case, problem), judge(problem, answer(kernel, case, problem))[Clause.MASK].lead)


@pytest.mark.parametrize("d", [2, 64])
def test_mask_recovery_reads_back_the_attended_keys(d):
    picture = recovered(options(align="tl"), f"q=3,kv=5,h=2,d={d},dtype=bf16,causal=br,window=2:")
    assert picture.rows == ("#--..", "+#--.", "++#--")


def test_mask_recovery_shows_the_sequence_that_is_wrong():
    picture = recovered(options(causal=False), "q=1+3,kv=6+3,h=2,d=16,dtype=fp16,causal=br", RAGGED)
    assert picture.caption.startswith("sequence 1")
    assert picture.rows == ("#++", "##+", "###")


def test_one_wrong_key_survives_shrinking_the_picture():
    picture = recovered({"tiles": lambda tiles, s: tiles[:4]}, "q=1,kv=257,h=1,d=64,dtype=bf16")
    assert picture.shape == (1, 257)
    assert picture.rows == ("#" * 51 + "-",)


ZEROS = {"out": lambda out, s: out * 0}
EXTREME = "q=20,kv=70,h=2,d=128,dtype=bf16,logits=-100000"


def test_a_clause_that_zeros_would_pass_is_unjudged():
    for hooks in (ZEROS, {}):
        verdict = judged(hooks, EXTREME)[Clause.OUTPUT]
        assert (verdict.outcome, verdict.reason) == ("unjudged", "blunt") and "zeros in out would" in verdict.message


def test_a_clause_whose_right_answer_is_zero_still_counts():
    # A lone key has all the weight whatever Q is.
    verdict = judged({}, "q=3,kv=1,h=2,d=64,dtype=fp32,scale=0")[Clause.LSE_GRAD]
    assert verdict.outcome == Outcome.PASS


def test_the_range_of_v_holds_where_the_budget_says_nothing():
    case = f"{EXTREME},values=offset"
    verdict = judged(ZEROS, case)[Clause.OUTPUT]
    assert (verdict.outcome, verdict.diagnosis) == (Outcome.FAIL, "zeros")
    assert verdict.ratio < 2 and "between the least and the greatest visible V" in verdict.message
    assert judged({}, case)[Clause.OUTPUT].outcome == Outcome.PASS


@pytest.mark.parametrize(
    ("logit", "off_by", "ok"), [(-48, 0, True), (-80, 0, True), (-48, 3e-4, False), (-1e6, 3e-4, False)]
)
def test_a_sink_may_be_weighed_against_the_largest_logit_of_the_keys(logit, off_by, ok):
    q, k, v = torch.ones(1, 1, 64, 1), logit + torch.linspace(0, 1, 64).view(1, 1, 64, 1), torch.ones(1, 1, 64, 1)
    sinks, largest = torch.full((64,), 0.5), k.flatten()
    total = 1 + (sinks * math.log2(math.e) - largest * math.log2(math.e)).exp2()
    lse = (largest + total.log()).nan_to_num(posinf=0.5) + off_by
    result = check_attention(v / total[:, None], q, k, v, lse=lse.view(1, 64, 1), scale=1.0, sinks=sinks, layout="bshd")
    assert (result.verdicts["lse"].outcome == Outcome.PASS) == ok


@pytest.mark.parametrize("case", corpus.family("low-logits"), ids=str)
def test_low_logits_overflow_the_weight_of_a_padding_key_and_are_still_judged(case):
    problem = tensors.build(case)
    hidden = {name: problem.options[name] for name in ("mask", "bias")}
    assert reference_attention(problem.q[None], problem.k[None], problem.v[None], **hidden)[1].max() < -89
    judgement = judged({}, case.id)
    assert not failures(judgement) and judgement[Clause.GRAD].outcome == Outcome.PASS


def test_the_rms_rule_catches_what_each_element_allows():
    judgement = run(FAULTS["accumulator-16-bit"].kernel, Case.parse("q=17,kv=4099,h=2,d=128,dtype=bf16"))
    assert "RMS error" in judgement[Clause.OUTPUT].message and judgement[Clause.OUTPUT].ratio < 2


@pytest.mark.parametrize(("name", "case"), [("tf32", "dtype=fp32"), ("scores16", "dtype=bf16,logits=100")])
def test_coarse_arithmetic_passes_only_when_declared(name, case):
    case = Case.parse(f"q=20,kv=70,h=2,d=64,{case}")
    assert not failures(run(STYLES[name], case))
    assert run(replace(STYLES[name], precision="fp32"), case)[Clause.OUTPUT].outcome == Outcome.FAIL


def test_the_clauses_of_the_largest_mask_are_found_without_reading_it():
    case = max(corpus.select("standard"), key=lambda case: case.mask_elements)
    start = time.process_time()
    assert "mask" in exercised(tensors.outline(case))
    assert case.mask_elements > 2**32 and time.process_time() - start < 15  # reading it takes a minute


@pytest.mark.parametrize(("batch", "dtype"), [(200, "fp16"), (400, "bf16")])
def test_a_shared_bias_may_have_its_gradient_summed_in_its_own_dtype(batch, dtype):
    case = f"q=1x{batch},kv=29x{batch},h=1,d=16,dtype={dtype},bias=common,learned=bias"
    verdict = run(STYLES["split-kv"], case)[Clause.LEARNED_GRAD]
    assert verdict.outcome == Outcome.PASS and verdict.ratio < 1


@pytest.mark.parametrize(("races", "diagnosis"), [(False, "wrong-stream"), (True, "repeat-wrong")])
def test_a_stream_is_not_blamed_where_a_plain_repeat_goes_wrong_too(races, diagnosis):
    case = Case.parse("q=9,kv=20,h=2,d=16,dtype=fp32")
    problem = tensors.build(case)
    given = answer(STYLES["plain"], case, problem)
    wrong = {"out": 2 * given.main["out"]}
    given.further["late-inputs"] = wrong
    given.further["early-results"] = {}
    given.further["again"] = bitwise.differences(given.main, wrong if races else {})
    (found,) = judge_all(problem, [given], [Clause.STREAM, Clause.DETERMINISTIC])
    assert found[Clause.STREAM].diagnosis.id == diagnosis
