"""From tensors alone: no false alarm on inputs that are far from noise, and each planted fault caught and named."""

from dataclasses import replace

import pytest
import torch
from judge.test_planted import likeliest_first
from planted.faults import FAMILIES
from planted.hunt import SYMPTOMS, cases_for
from planted.styles import STYLES
from planted.tensors import KINDS, in_hand, of_kind

from attn_conformance import Case, check_attention, reference_attention
from attn_conformance.cases.problem import Data
from attn_conformance.measure.independence import data_of

# By kind of input, the styles whose rounding can be as large as a whole result, mostly because its terms cancel.
BLUNT = {
    "positive": {"scaled-q"},
    "small": {"paged"},  # dQ is below the smallest normal fp16
    "nearly one token": set(STYLES),
    "a shared mean": {"scaled-q"},
    "two that cancel": {"scaled-q"},
    "a sum, v off zero": {"scaled-q"},
    "huge columns": set(STYLES),
    "logits near 1e9": set(STYLES),
}


@pytest.mark.parametrize("kind", KINDS)
def test_correct_kernels_pass_whatever_the_inputs(kind):
    for style, terms in (
        ("exp2", "q=150,kv=150,h=1,dtype=bf16,causal=br"),
        ("paged", "q=3,kv=900,h=2/1,dtype=fp16"),
        ("plain", "q=20,kv=500,h=1,dtype=fp32"),
        ("scaled-q", "q=40,kv=130,h=2/1,dtype=bf16"),
    ):
        case = Case.parse(f"{terms},d=32")
        result = check_attention(**in_hand(STYLES[style], case, of_kind(kind, case)))
        may_be_blunt = style in BLUNT.get(kind, ())
        assert result.ok or (may_be_blunt and result.status == "unproven"), f"{style}: {result}"


@pytest.mark.parametrize("kind", KINDS)
def test_only_noise_is_taken_for_noise(kind):
    problem = replace(of_kind(kind, Case.parse("q=200,kv=200,h=2,d=64,dtype=bf16")), dlse=None)
    noisy = {"noise": Data.INDEPENDENT, "whole numbers": Data.INDEPENDENT, "a sum for a loss": Data.INDEPENDENT_QKV}
    assert data_of(problem) == noisy.get(kind, Data.UNKNOWN)


@pytest.mark.parametrize("kind", ["noise", "ones", "positive", "small", "few tokens", "outliers", "a shared mean"])
def test_5_percent_fails_on_one_query_and_30000_keys(kind):
    problem = of_kind(kind, Case.parse("q=1,kv=30000,h=1,d=32,dtype=bf16"))
    inputs = [x[None] for x in (problem.q, problem.k, problem.v)]
    out = reference_attention(*inputs)[0]
    assert [check_attention((out * by).to(torch.bfloat16), *inputs).status for by in (1, 1.05)] == ["right", "wrong"]


def _named(fault):
    """Only a second call, with other bytes in free memory, tells an unwritten result from any other NaN."""
    return "nan" if fault.diagnosis == "uninitialised" else fault.diagnosis


def cases_that_may_show(family, fault):
    """Where the fault's kernel declines a case, it gets those that are fitted to it."""
    for case, profile in likeliest_first(family, fault).items():
        yield from cases_for(fault, case, profile)


def _shows_in_one_call(fault):
    """The others show only when the suite poisons memory, calls again, probes, or knows what a cache held before."""
    needs_the_suite = fault.diagnosis == "cache-stray-write" or fault.name == "fp8-q-loses-the-last-key"
    return fault.clause not in ("isolation", "dropout") and not needs_the_suite


@pytest.mark.parametrize(
    ("family", "fault"),
    [pytest.param(family, f, id=f.name) for family, each in FAMILIES.items() for f in each if _shows_in_one_call(f)],
)
def test_each_planted_fault_is_caught_and_named(family, fault):
    loss = "lse" if fault.clause == "lse-grad" else "out"
    for case in cases_that_may_show(family, fault):
        found = {verdict.diagnosis for verdict in check_attention(**in_hand(fault.kernel, case, loss=loss)).failures}
        assert found <= {fault.diagnosis, *fault.also, *SYMPTOMS, "unexplained"}
        if found and _named(fault) in {None, *found}:
            assert check_attention(**in_hand(fault.mended, case, loss=loss)).status in ("right", "unproven")
            return
    pytest.fail("no case shows it")


@pytest.mark.parametrize("kind", ["noise", "a sum for a loss", "small", "each token 16 times", "outliers", "smooth"])
@pytest.mark.parametrize("index", range(3), ids=["dq", "dk", "dv"])
def test_5_percent_in_one_gradient_fails(kind, index):
    case = Case.parse("q=400,kv=400,h=1,d=32,dtype=bf16")
    given = in_hand(STYLES["exp2"], case, of_kind(kind, case))
    grads = [x * 1.05 if n == index else x for n, x in enumerate(given["grads"])]
    (failure,) = check_attention(**given | {"grads": grads}).failures
    assert failure.element.where.startswith(f"d{'qkv'[index]}[")
