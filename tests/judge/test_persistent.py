"""A real persistent kernel, whose fault shows only when there are more tiles than SMs."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from attn_conformance.cases import Case, corpus

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FILE = Path(__file__).parents[2] / "benchmarks/planted/persistent.py"
FORMAT = "d=64,dtype=fp16" if INTERPRETED else "d=128,dtype=bf16"
ONE_WAVE = Case.parse(f"q=150,kv=150,h=2,causal=br,{FORMAT}")
WAVES = Case.parse(f"q=5,kv=5,b=20,h=32,causal=br,{FORMAT}")


@pytest.mark.skipif(
    not ((INTERPRETED or torch.cuda.is_available()) and find_spec("triton")),
    reason="needs Triton, and a CUDA GPU or TRITON_INTERPRET=1",
)
@pytest.mark.parametrize(("twin", "outcome"), [("sound", "pass"), ("stale", "fail")])
def test_standard_tells_the_twins_apart_from_the_second_wave(judge_cases, twin, outcome):
    assert WAVES in corpus.select("standard")
    finished = judge_cases(f"{FILE}:persistent-{twin}", [ONE_WAVE, WAVES], "--clause=output")
    assert finished.outcomes("output") == {ONE_WAVE.id: "pass", WAVES.id: outcome}
