"""llama.cpp, OpenVINO, MLX and ONNX Runtime, run for real on the CPU."""

import os
import subprocess
import sys

import pytest

from attn_conformance.backends import discovery

ROWS = [backend for source in discovery.BUILT_IN for backend in discovery.built_in(source)]


def judged(judge_cases, *arguments):
    finished = judge_cases(*arguments)
    if "cannot run here" in finished.printed:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(finished.printed)
    return finished


@pytest.mark.parametrize("library", ["ggml", "openvino", "mlx"])
def test_smoke_shows_only_known_deviations(judge_cases, library):
    finished = judged(judge_cases, f"{library}-*", [], "--profile=smoke")
    assert finished.status == 0, finished.printed
    rows = {row.name for row in ROWS if row.name.startswith(library)}
    for clause in ("output", "mask", "isolation"):
        assert {v.backend for v in finished.run.verdicts if (v.clause, v.outcome) == (clause, "pass")} == rows


def test_a_fault_of_ggml_gets_a_script_that_shows_it(judge_cases, tmp_path):
    case = "q=70,kv=33,h=2,d=32,dtype=fp32,softcap=50,values=offset,logits=-100000,kv_format=fp16"
    finished = judged(judge_cases, "ggml-f16", [case], "--no-known", "--clause=output")
    (verdict,) = finished.run.verdicts[:1]
    (tmp_path / "script.py").write_text(verdict.script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "AssertionError" in done.stderr, done.stderr


def test_a_bias_in_any_dtype_leaves_onnx_runtime_green(judge_cases):
    cases = [f"q=5,kv=9,h=2,d=32,dtype=fp32,bias=dense{more}" for more in ("", ",bias_dtype=bf16", ",bias_dtype=fp16")]
    finished = judged(judge_cases, "ort-mha", cases)
    assert finished.status == 0 and "pass" in finished.outcomes("output").values()
