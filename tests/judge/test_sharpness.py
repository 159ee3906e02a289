"""Small errors on long rows, and errors that only a second call or a merge shows."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from planted.declare import Design, declare
from planted.fault import options, put
from planted.harness import answer, failures, run
from planted.styles import STYLES
from planted.tiled import Style
from smallest_error import smallest_errors

from attn_conformance import Case, reference_attention
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import tensors
from attn_conformance.cases.problem import Data
from attn_conformance.judge import judge

SPLIT = Design("scale causal", backward=False, style=Style((16, 512), splits=16, round_p=True))


@pytest.mark.parametrize(
    "shape", ["kv=64,h=2,d=128", "kv=4096,h=2,d=128", "kv=4096,h=4/1,d=64", "kv=32768,h=1,d=64", "kv=131072,h=1,d=32"]
)
def test_one_query_shows_3_percent_in_the_output_and_10_in_a_gradient(shape):
    found = smallest_errors(Case.parse(f"q=1,{shape},dtype=bf16"))
    assert max(found[column] for column in ("output", "lse", "isolation")) <= 0.03
    assert max(found[column] for column in ("dQ", "dK", "dV", "lse-grad", "merge")) <= 0.1
    assert found["one split"] <= 0.2


@pytest.mark.parametrize("keys", [5, 17, 300, 1100])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_same_errors_show_on_short_rows_and_3_percent_in_a_split_with_segments(keys, dtype):
    case = Case.parse(f"q=1,kv={keys},h=2,d=64,dtype={dtype}")
    found = smallest_errors(case)
    assert found["output"] <= 0.03 and max(found[column] for column in ("dQ", "dK", "dV")) <= 0.1
    assert keys < 64 or smallest_errors(case.but(values="segments"))["one split"] <= 0.03


def test_one_wrong_row_among_many_is_not_averaged_away():
    kernel = declare("k", SPLIT, {"out": lambda x, s: put(x, (40, 1), x[40, 1] * 1.05)})
    verdict = run(kernel, "q=64,kv=2048,h=2,d=64,dtype=bf16")["output"]
    assert "query=40, head=1" in verdict.message and verdict.ratio < 2


@pytest.mark.parametrize(("values", "factor"), [("normal", 1.5), ("normal", 0), ("segments", 1.05)])
def test_one_wrongly_weighted_split_fails_and_is_placed(values, factor):
    kernel = declare("k", SPLIT, {"weights": lambda x, s: put(x, 5, x[5] * factor)})
    verdict = run(kernel, f"q=1,kv=32768,h=1,d=128,dtype=bf16,values={values}")["output"]
    assert verdict.outcome == "fail"
    assert values == "segments" or "keys 10240-12287 (from the edge of a tile of 512) have" in verdict.explanation


def test_a_race_in_the_backward_pass_is_kept():
    calls = itertools.count()
    kernel = declare("k", Design(), {"dk": lambda x, s: x * 1.5 if next(calls) == 4 else x})
    (verdict,) = failures(run(kernel, "q=9,kv=20,h=2,d=32,dtype=fp32,reuse=repeat"))
    assert (verdict.clause, verdict.diagnosis) == ("isolation", "stale-state") and verdict.message.startswith("dk[")


def lined_up(kind, problem):
    """Tensors whose rounding errors are far from independent."""
    q, k, v = problem.q, problem.k, problem.v
    key = torch.arange(len(k))
    sign = (1 - 2 * (key % 2))[:, None, None]
    return {
        "constant": (q * 0 + 0.3, k * 0 + 0.7, v * 0 + 0.1),
        "few tokens": (q, k[key * key % 7], v[key * key % 7]),
        "two that cancel": (q / 64, k[key % 2], v[:1] * sign),
        "halves that cancel": (q / 8, k, v[:1] * sign[key * 2 // len(k)]),
        "v is k": (q / 512, k, k),
        "one heavy key": (q.abs(), put(k, 0, 1.5), v * 0 + 1.1),
        "random": (q, k, v),
    }[kind]


KINDS = ["constant", "few tokens", "two that cancel", "halves that cancel", "v is k", "one heavy key", "random"]


def judged_as_unknown(kernel, kind, text):
    case = Case.parse(text)
    problem = tensors.build(case)
    q, k, v = (x.to(problem.q.dtype) for x in lined_up(kind, problem))
    problem = replace(problem, q=q, k=k, v=v, data=Data.UNKNOWN)
    return judge(problem, answer(kernel, case, problem, ["output"]))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_errors_that_line_up_raise_no_false_alarm(kind, dtype):
    for kernel in (STYLES["exp2"], STYLES["paged"]):
        found = judged_as_unknown(kernel, kind, f"q=5,kv=2000,h=2,d=64,dtype={dtype}")
        assert [each.message for each in found.values() if each.outcome == "fail"] == []


@pytest.mark.parametrize("kind", ["constant", "few tokens", "one heavy key", "random"])
def test_5_percent_fails_on_a_long_row_whatever_the_data(kind):
    kernel = declare("k", SPLIT, {"out": lambda x, s: x * 1.05})
    assert judged_as_unknown(kernel, kind, "q=1,kv=30000,h=1,d=64,dtype=bf16")["output"].outcome == "fail"


def top_left_in_base_2(q, k, v, *, causal):
    out, lse = reference_attention(q, k, v, causal=causal, align="tl")
    return out.to(q.dtype), (lse / math.log(2)).float()


def eager(q, k, v, *, scale):
    return (q @ k.mT * scale).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def test_a_wrong_alignment_is_named_beside_a_wrong_base():
    verdict = run(Kernel(function=top_left_in_base_2, device="cpu"), "q=4,kv=6,h=2,d=32,dtype=fp32,causal=br")["mask"]
    assert verdict.diagnosis == "causal-alignment" and verdict.explanation.endswith("also, the LSE is base 2")


@pytest.mark.parametrize("more", ["dtype=bf16,values=peaked", "dtype=fp16,logits=100", "dtype=bf16,logits=-100"])
def test_the_16_bit_scores_of_eager_attention_are_named(more):
    kernel = Kernel(function=eager, device="cpu", layout="bhsd", backward=True)
    found = failures(run(kernel, f"q=20,kv=70,h=2,d=128,{more}"))
    assert {verdict.diagnosis for verdict in found} == {"narrow-scores"} and "scores16" in found[0].explanation


def test_tf32_is_named():
    found = failures(run(replace(STYLES["tf32"], precision="fp32"), "q=20,kv=70,h=2,d=64,dtype=fp32"))
    assert {verdict.diagnosis for verdict in found} == {"narrow-scores"} and "tf32" in found[0].explanation


@pytest.mark.parametrize("stage", ["options", "backward_options"])
def test_a_diagnosis_does_not_stop_at_a_size(stage):
    kernel = declare("k", Design(style=Style((512, 512))), options(stage, window=(10, None)))
    case = Case.parse("q=11600,kv=11600,h=1,d=16,dtype=fp32,causal=br,window=9:")
    problem = tensors.build(case)
    found = judge(problem, answer(kernel, case, problem, ["output"]))
    assert case.scores > 2**27 and found["grad"].diagnosis.id == "window-off-by-one"


def test_an_unexplained_failure_says_where_the_errors_lie():
    hooks = {"out": lambda x, s: put(x, (slice(128, None), slice(2, 4)), 1)}
    kernel = declare("k", Design(layout="varlen"), hooks, lambda s: s.index == 1)
    explanation = run(kernel, "q=5+150+140,kv=9+20+9,h=8,d=32,dtype=fp32")["output"].explanation
    assert (
        "lie in sequence 1 of 3, heads 2-3 of 8, queries 128-149 of 150 (from the edge of a tile of 128)" in explanation
    )


@pytest.mark.hints
def test_two_wrong_declarations_get_a_hint_from_a_kernel_that_takes_few_shapes(write_kernel, judge_cases):
    body = """
    assert q.shape[1] in (4, 8)
    out, lse = right(q, k, v, scale=scale, causal=causal, align='tl')
    return out, lse / math.log(2)"""
    printed = judge_cases(write_kernel(body), ["q=4,kv=6,h=2,d=32,dtype=fp32,causal=br"]).printed
    assert 'passes them with lse_base="2" and align="tl"' in printed


@pytest.mark.hints
def test_eager_attention_gets_a_hint_of_its_precision(write_kernel, judge_cases):
    body = "return (q @ k.mT * scale).softmax(-1, dtype=torch.float32).to(q.dtype) @ v"
    kernel = write_kernel(body, "scale", "layout='bhsd', dtypes='bf16'")
    assert 'with precision="scores16"' in judge_cases(kernel, ["q=20,kv=70,h=2,d=128,dtype=bf16,logits=100"]).printed
