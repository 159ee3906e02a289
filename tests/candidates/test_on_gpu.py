"""A candidate that spoils the device fails alone. These need a GPU."""

import pytest
import torch

from attn_conformance import assert_kernel, check_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CASE = "q=70,kv=70,h=2,d=64,dtype=fp16"


def sdpa(q, k, v, *, scale):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)


def test_the_next_candidate_is_judged_after_a_fault_on_the_device():
    def spoils_the_device(q, k, v):
        return q + q.flatten()[torch.tensor([2**30], device=q.device)]

    (cause,) = check_kernel(spoils_the_device, cases=CASE, layout="bhsd", fail_fast=True).causes
    assert cause.outcome == "crash" and "device-side assert" in cause.message
    # This one runs in processes that had set up CUDA ahead.
    result = assert_kernel(sdpa, cases=CASE, layout="bhsd")
    assert {"output", "bounds", "stream"} <= {
        verdict.clause for verdict in result.verdicts if verdict.outcome == "pass"
    }


def test_a_triton_kernel_that_is_sent_by_value_compiles():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def double(x, block: tl.constexpr):
        places = x + tl.program_id(0) * block + tl.arange(0, block)
        tl.store(places, 2 * tl.load(places))

    def attend(q, k, v, *, scale):
        out = sdpa(q, k, v / 2, scale=scale).contiguous()
        double[(out.numel() // 64,)](out, 64)
        return out

    assert_kernel(attend, cases=CASE, clauses="output", layout="bhsd")
