"""`error`: how wrong a wrong result is, as a share of the right value."""

import itertools
import math

import pytest
import torch
from planted.declare import Design, declare
from planted.fault import options, put
from planted.faults import FAULTS
from planted.harness import run

from attn_conformance.measure import sections
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.error_sizes import ErrorSize
from attn_conformance.reports.records import UNBOUNDED, Outcome, Verdict

CASE = "q=40,kv=40,h=2,d=32,dtype=fp16,causal=br"


def times(factor):
    return lambda x, s: x * factor


def noise(x, s):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)


def judged(hooks, case=CASE):
    return run(declare("k", Design(layout="varlen"), hooks), case)


@pytest.mark.parametrize(
    ("hooks", "clause", "error"),
    [
        ({"out": times(1.03)}, "output", 0.03),
        ({"out": times(0.5)}, "output", 0.5),
        ({"dv": times(3)}, "grad", 2),
        ({"dq": times(1.03), "dk": times(3), "dv": times(1.1)}, "grad", 2),
        ({"lse": lambda x, s: x + math.log(1.2)}, "lse", 0.2),
        ({"out": lambda x, s: put(x, (7, 1, 3), torch.nan)}, "output", UNBOUNDED),
        ({"dq": times(1.03), "dv": lambda x, s: put(x, (7, 1, 3), torch.inf)}, "grad", UNBOUNDED),
        ({"lse": lambda x, s: x + 500}, "lse", UNBOUNDED),
    ],
)
def test_the_size_is_that_of_the_worst_result(hooks, clause, error):
    assert judged(hooks)[clause].error == pytest.approx(error, rel=0.1)


def test_a_pass_has_no_error():
    assert {verdict.error for verdict in judged({}).values()} == {None}


def test_garbage_shows_even_in_a_few_small_rows():
    assert judged({"out": noise})["output"].error >= 1
    assert judged({"dv": lambda x, s: put(x, -1, noise(x, s)[-1])})["grad"].error >= 1


def test_a_row_whose_right_value_is_zero_does_not_make_a_slight_fault_huge():
    # The first query has one key, so its dQ is 0.
    assert 0.01 < judged({"dq": lambda x, s: x + 0.003}, CASE.replace("fp16", "fp32"))["grad"].error < 0.1


def test_the_worst_section_gives_the_size(monkeypatch):
    monkeypatch.setattr(sections, "_ELEMENTS", 1000)
    hooks = {"out": lambda x, s: x * (0.5 if s.index else 1.03)}
    assert judged(hooks, f"{CASE},b=2")["output"].error == pytest.approx(0.5)


def test_one_wrong_key_is_smaller_than_an_ignored_mask():
    case = "q=2,kv=300,h=1,d=32,dtype=fp32,causal=br,window=99:"
    one_key = judged(options(window=(100, None)), case)["mask"].error
    assert 0 < 5 * one_key < judged(options(window=None), case)["mask"].error


def test_a_second_call_has_a_size():
    calls = itertools.count()
    hooks = {"dk": lambda x, s: x * 1.5 if next(calls) == 4 else x}
    assert judged(hooks, f"{CASE},reuse=repeat")["isolation"].error == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("fault", "case", "least"),
    [
        ("lse-plus-inf", "q=9,kv=4,h=2,d=64,dtype=fp16,causal=br", UNBOUNDED),
        ("cache-never-written", "q=5,kv=19,h=2,d=64,dtype=fp16,append=1", 1),
        ("dsinks-sign", "q=9,kv=9,h=4/2,d=64,dtype=fp16,sinks=1,learned=sinks", 2),
        ("empty-part-lse-zero", "q=4,kv=9,h=2,d=64,dtype=bf16,parts=9+0", 0.01),
    ],
)
def test_the_other_clauses_on_numbers_have_a_size(fault, case, least):
    assert run(FAULTS[fault].kernel, case)[FAULTS[fault].clause].error >= least


def test_a_slight_fault_does_not_hide_garbage_on_a_second_call():
    calls = itertools.count()
    hooks = {"out": lambda x, s: x * (torch.nan if next(calls) == 5 else 1.03)}
    verdicts = judged(hooks, f"{CASE},reuse=repeat")
    assert verdicts["output"].error < 0.04 and verdicts["isolation"].error == UNBOUNDED


def test_an_empty_row_is_measured_against_the_others():
    hooks = {"out": lambda x, s: put(x, 0, x[-1])}
    assert 1 < judged(hooks, "q=9,kv=8,h=2,d=32,dtype=fp32,causal=br")["empty-output"].error < 8


@pytest.mark.parametrize(("recorded", "now", "grown"), [(0.4, 1.0, True), (0.5, 0.9, False), (0.7, 1.0, False)])
def test_a_large_accepted_error_may_not_become_zeros(recorded, now, grown):
    verdict = Verdict("mine", "q=1,kv=1,h=1,d=16,dtype=fp32", Clause.OUTPUT, Outcome.FAIL, error=now)
    assert ErrorSize(share=recorded).is_outgrown_by(verdict) == grown
