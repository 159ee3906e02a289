"""Kernels that fault on a real GPU or use up its memory. CI has no GPU, so run these before changing the runner."""

import pytest
import torch

from attn_conformance.runner import giving_up

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CASES = [f"q={n},kv=8,h=2,d=16,dtype=fp32" for n in (3, 4, 5, 6)]
LARGE = "q=1024,kv=1024,h=2,d=64,dtype=fp32"  # its reference is computed on the GPU
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"
ASSERT = "q.flatten()[torch.tensor([q.numel()], device='cuda')]"


def take(share):
    return f"torch.empty(int(torch.cuda.mem_get_info()[1] * {share}), dtype=torch.uint8, device='cuda')"


@pytest.fixture
def on_gpu(write_kernel):
    return lambda body: write_kernel(body, device="cuda")


@pytest.mark.parametrize(
    ("misdeed", "outcome", "said"), [(ASSERT, "crash", "device-side assert"), (take(2), "raised", "out of memory")]
)
def test_only_the_guilty_case_is_blamed(on_gpu, judge_cases, misdeed, outcome, said):
    finished = judge_cases(on_gpu(f"if q.shape[1] == 4: {misdeed}\n{RIGHT}"), CASES)
    assert list(finished.outcomes("completes").values()) == ["pass", outcome, "pass", "pass"]
    assert finished.status == 1 and said in finished.printed


def test_a_kernel_that_always_asserts_is_given_up_on(on_gpu, judge_cases, monkeypatch):
    monkeypatch.setitem(giving_up.MAX_IN_A_ROW, "crash", 3)
    finished = judge_cases(on_gpu(f"{ASSERT}\n{RIGHT}"), CASES)
    assert finished.outcomes("completes") == dict.fromkeys(CASES[:3], "crash")
    assert finished.status == 1 and finished.run.partial


def test_a_leak_that_fills_the_gpu_blames_no_case(on_gpu, judge_cases):
    cases = [*CASES[:2], LARGE]
    finished = judge_cases(on_gpu(f"if q.shape[1] not in state: state[q.shape[1]] = {take(0.55)}\n{RIGHT}"), cases)
    assert finished.status == 0 and finished.outcomes("output") == dict.fromkeys(cases, "pass")
