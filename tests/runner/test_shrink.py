"""Shrinking a case that the fuzzer did not draw."""

import shlex
from functools import cache

import pytest

from attn_conformance import Case
from attn_conformance.cli import main
from attn_conformance.shrink import smallest

DECODE = "q=1,kv=131072,h=28/4,d=128,dtype=bf16,b=256,causal=br,page=16"


@pytest.mark.parametrize(
    ("start", "fails", "end"),
    [
        (DECODE, lambda c: c.kv[0] > 65536, "q=1,kv=65537,h=1,d=16,dtype=bf16"),
        (DECODE, lambda c: c.batch > 200 and c.page, "q=1,kv=1,h=1,d=16,dtype=bf16,b=201,page=16"),
        (DECODE, lambda c: c.heads // c.kv_heads == 7 and c.d == 128, "q=1,kv=1,h=7/1,d=128,dtype=bf16"),
        (
            "q=9000,kv=9000,h=8,d=64,dtype=fp16,causal=tl,window=4095:",
            lambda c: c.q == c.kv and c.window and c.kv[0] > c.window[0] + 64,
            "q=65,kv=65,h=1,d=16,dtype=fp16,window=0:",
        ),
        ("q=1+1+700,kv=5000+17+700,h=2,d=16,dtype=fp16", lambda c: max(c.q) > 128, "q=129,kv=1,h=1,d=16,dtype=fp16"),
        (
            "q=1,kv=4096,h=2,d=16,dtype=fp16,parts=96+2000+2000",
            lambda c: c.parts and min(c.parts),
            "q=1,kv=2,h=1,d=16,dtype=fp16,parts=1+1",
        ),
    ],
)
def test_each_axis_comes_down_to_where_the_fault_begins(start, fails, end):
    remembering = cache(lambda case: bool(fails(case)))
    assert smallest(Case.parse(start), remembering) == Case.parse(end)
    assert remembering.cache_info().misses < 80


def test_a_large_failure_comes_with_a_command_that_shrinks_it(write_kernel, judge_cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = write_kernel("out, _ = right(q, k, v)\nout[40:] *= 2\nreturn out", "scale")
    printed = judge_cases(kernel, ["q=1,kv=60,h=7/1,d=32,dtype=bf16,b=64"]).printed
    assert main(shlex.split(printed.partition("shrink: attn-conformance ")[2].splitlines()[0])) == 1
    assert "q=1,kv=1,h=1,d=16,dtype=bf16,b=41 " in (tmp_path / "attn-results/findings.txt").read_text()


def test_a_case_that_passes_has_nothing_to_shrink(write_kernel, judge_cases):
    kernel, shrink = write_kernel("return right(q, k, v)", "scale"), "--shrink=q=3,kv=9,h=2,d=16,dtype=fp32"
    finished = judge_cases(kernel, [], shrink, command="fuzz")
    assert finished.status == 0 and len(finished.outcomes("output")) == 1
    assert "takes neither --seconds" in judge_cases(kernel, [], shrink, "--seconds=5", command="fuzz").printed
