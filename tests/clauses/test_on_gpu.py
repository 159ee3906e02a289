"""Planted Triton kernels, and torch ones, whose faults need a device. CI has no GPU, so run these by hand."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("triton")), reason="needs a GPU and Triton"
)

FILE = Path(__file__).parents[2] / "benchmarks/planted/device.py"
CASES = ["q=1,kv=70,h=2,d=32,dtype=fp32", "q=5+70+1,kv=9+700+33,h=4/2,d=32,dtype=fp32,causal=br"]
FAULTS = {
    "unmasked-load": ("bounds", "reads-past-q"),
    "store-past-result": ("bounds", "writes-past-lse"),
    "read-past-table": ("bounds", "reads-past-block-table"),
    "default-stream": ("stream", "wrong-stream"),
    "baked-length": ("graph", "baked-length"),
    "atomics": ("deterministic", "forward-varies"),
}
DENSE = "q=70,kv=70,h=2,d=32,dtype=fp32"
SDPA = "out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)"


def script_fails(finished, clause, folder):
    script = next(v.script for v in finished.run.verdicts if v.clause == clause and v.script)
    (folder / "repro.py").write_text(script)
    done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)
    assert done.returncode and ("AssertionError" in done.stderr or "Invalid __global__" in done.stdout), done


def test_the_sound_twin_passes(judge_cases):
    finished = judge_cases(f"{FILE}:sound", CASES)
    assert finished.status == 0
    for clause in ("bounds", "stream", "graph", "deterministic", "batch-invariant"):
        assert finished.outcomes(clause) == dict.fromkeys(CASES, "pass")


@pytest.mark.parametrize("twin", FAULTS)
def test_each_planted_fault_is_named_and_its_script_shows_it(judge_cases, tmp_path, twin):
    (clause, diagnosis), finished = FAULTS[twin], judge_cases(f"{FILE}:{twin}", CASES)
    assert finished.status == 1 and (clause, diagnosis) in finished.failures()
    assert finished.outcomes("output") == dict.fromkeys(CASES, "pass")
    if clause != "bounds" or shutil.which("compute-sanitizer"):
        script_fails(finished, clause, tmp_path)


def test_a_backward_pass_on_the_default_stream_is_caught(write_kernel, judge_cases, tmp_path):
    body = f"""
        def astray(dout):
            with torch.cuda.stream(torch.cuda.default_stream()):
                return dout * 1
        {SDPA}
        if out.requires_grad: out.register_hook(astray)
        return out
    """
    finished = judge_cases(write_kernel(body, "scale", "layout='bhsd', backward=True", "cuda"), [DENSE])
    assert finished.failures() == {("stream", "wrong-stream")} and "the backward pass" in finished.printed
    script_fails(finished, "stream", tmp_path)


def test_a_kernel_that_cannot_be_captured_is_unsupported_and_goes_on(write_kernel, judge_cases):
    body = f"q.sum().item()\ntorch.rand(1, device='cuda')\n{SDPA}\nreturn out"
    finished = judge_cases(write_kernel(body, "scale", "layout='bhsd'", "cuda"), [DENSE, CASES[0]])
    assert finished.status == 0 and set(finished.outcomes("graph").values()) == {"unsupported"}
    assert set(finished.outcomes("stream").values()) == {"pass"}


def test_a_capture_that_ran_out_of_memory_is_tried_again(write_kernel, judge_cases, tmp_path):
    once = tmp_path / "once"
    body = f"""
    import os
    if torch.cuda.is_current_stream_capturing() and not os.path.exists({str(once)!r}):
        os.mkdir({str(once)!r})
        raise torch.OutOfMemoryError("CUDA out of memory")
    {SDPA}
    return out
    """
    finished = judge_cases(write_kernel(body, "scale", "layout='bhsd'", "cuda"), [DENSE])
    assert once.exists() and finished.status == 0 and set(finished.outcomes("graph").values()) == {"pass"}


def test_a_call_that_waits_for_ever_in_a_capture_is_not_accused(write_kernel, judge_cases):
    body = f"""
    import time
    while torch.cuda.is_current_stream_capturing():
        time.sleep(1)
    {SDPA}
    return out
    """
    kernel_file = write_kernel(body, "scale", "layout='bhsd'", "cuda")
    finished = judge_cases(kernel_file, [DENSE, f"{DENSE},b=2"], "--timeout=4")
    assert finished.status == 0
    assert list(finished.outcomes("graph").values()) == ["unsupported", "unsupported"]
    assert set(finished.outcomes("deterministic").values()) == {"pass"}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "twin", "status"), [("memcheck", "unmasked-load", 1), ("memcheck", "sound", 0), ("initcheck", "sound", 0)]
)
def test_the_sanitizer_names_the_kernel(judge_cases, tool, twin, status):
    finished = judge_cases(f"{FILE}:{twin}", CASES, f"--sanitize={tool}")
    assert finished.status == status and ("in the kernel _forward" in finished.printed) == bool(status)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_initcheck_finds_a_read_that_changes_no_value(write_kernel, judge_cases):
    body = f"torch.empty_like(q).sum()\n{SDPA}\nreturn out"
    finished = judge_cases(write_kernel(body, "scale", "layout='bhsd'", "cuda"), [DENSE], "--sanitize=initcheck")
    assert finished.failures() == {("isolation", "uninitialised")}
