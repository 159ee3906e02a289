"""What a kernel really receives."""

import math

import pytest
import torch
from planted.harness import failures, run

from attn_conformance import Case
from attn_conformance.backends import storage
from attn_conformance.backends.adapters import flex
from attn_conformance.backends.call import Call
from attn_conformance.backends.function import Kernel
from attn_conformance.backends.memory import NAN_BYTE, free_memory_holds
from attn_conformance.cases import tensors


def call(case, layout="bshd", fill=math.nan):
    case = Case.parse(f"{case},h=4/2,d=16,dtype=fp32")
    inputs = tensors.build(case)
    return Call(Kernel(function=lambda q, k, v: q, device="cpu", layout=layout), case, inputs, fill), inputs


@pytest.mark.parametrize(
    ("view", "strides", "offset"),
    [
        ("plain", (320, 64, 16, 1), 0),
        ("permuted", (320, 16, 80, 1), 0),
        ("packed", (960, 192, 16, 1), 64),
        ("strided", (640, 128, 16, 1), 0),
        ("padded", (480, 96, 24, 1), 0),
        ("offset", (320, 64, 16, 1), 1024),
        ("broadcast", (80, 16, 0, 1), 0),
        ("inner", (640, 128, 32, 2), 0),
        ("unaligned", (320, 64, 16, 1), 1),
    ],
)
def test_views_reach_the_kernel_with_poison_around_them(view, strides, offset):
    made, inputs = call(f"q=5,kv=7,b=2,views={view}+plain+plain+plain")
    q = made.tensors[0]
    assert (q.stride(), q.storage_offset()) == (strides, offset)
    assert torch.equal(q.flatten(0, 1), inputs.q) and q.data_ptr() != inputs.q.data_ptr()
    whole = torch.empty(0).set_(q.untyped_storage())
    assert (~whole.isnan()).sum() == q.numel() // (4 if view == "broadcast" else 1)


def test_a_far_view_spans_more_than_2_to_the_31():
    strides, _ = storage.geometry((2, 20, 2, 128), "far", -2)
    assert strides[0] > 2**31 and strides[1:] == (256, 128, 1)


@pytest.mark.parametrize("page", [1, 4, 256])
def test_pages_are_shuffled_and_all_else_is_poison(page):
    made, inputs = call(f"q=1+2+1,kv=9+0+6,page={page}", "paged")
    cache, table = made.tensors[1], made.options["block_table"]
    owned = [cache[pages].flatten(0, 1)[:length] for pages, length in zip(table, (9, 0, 6), strict=True)]
    assert torch.equal(torch.cat(owned), inputs.k)
    assert (~cache.isnan()).sum() == inputs.k.numel() and cache[0].isnan().all()
    used = table[table > 0].tolist()
    assert page == 256 or used != sorted(used)


def test_fresh_memory_holds_nan():
    torch.zeros(5000).add_(1)
    with free_memory_holds(NAN_BYTE, torch.device("cpu")):
        fresh = [torch.empty(5000, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    assert all(x.isnan().all() for x in fresh)


@pytest.mark.parametrize(
    ("function", "lengths", "declined"),
    [
        (lambda q, k, v, *, kv_lens: q, "q=2+3,kv=5+5", True),
        (lambda q, k, v, *, kv_lens: q, "q=2+2,kv=4+5", False),
        (lambda q, k, v, *, cu_seqlens_q, max_seqlen_k: q, "q=2+2,kv=4+5", True),
        (lambda q, k, v, *, cu_seqlens_q, max_seqlen_k: q, "q=2+3,kv=5+5", False),
    ],
)
def test_a_kernel_gets_no_uneven_lengths_that_it_is_not_told(function, lengths, declined):
    case = Case.parse(f"{lengths},h=2,d=16,dtype=fp32")
    assert bool(Kernel(function=function, layout="cache").declines(case)) == declined


@pytest.mark.parametrize("more", ["q=20,kv=45,causal=br", "q=45,kv=20", "q=20,kv=45,align=tl,window=3:"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_is_given_the_chunks(more, monkeypatch):
    flex_attention = pytest.importorskip("torch.nn.attention.flex_attention").flex_attention
    monkeypatch.setattr(flex, "compiled_flex", lambda: flex_attention)  # uncompiled, it runs on the CPU
    verdicts = run(Kernel(function=flex.flex, device="cpu", layout="bhsd"), f"{more},h=2,d=16,dtype=fp32,chunk=16")
    assert verdicts["mask"].outcome == "pass" and not failures(verdicts)
