"""Experiments on strides, alignment, overruns, and results that depend on other memory or other calls."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from bench import far_from, raises, textbook


def _offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def unaligned_faults(b):
    q, k, v = b.qkv(20, 37)
    return raises(
        lambda: b.call(_offset_by_one(q) if "paged" in b.name else q, k, _offset_by_one(v)),
        ["misaligned address", "illegal instruction"],
    )


def unaligned_wrong(b):
    q, k, v = b.qkv(20, 37)
    return far_from(b.call(_offset_by_one(q), k, v)[0], textbook(q, k, v)[0])


def inner_stride_wrong(b):
    q, k, v = b.qkv(37 if b.name.endswith("prefill") else 1, 37)
    assert not far_from(b.call(q, k, v)[0], textbook(q, k, v)[0])[0]
    return far_from(b.call(torch.stack([q, -q], -1)[..., 0], k, v)[0], textbook(q, k, v)[0])


def second_dout_layout_wrong(b):
    q, k, v = b.qkv(20, 37, batch=2, grad=True)
    dout = torch.randn_like(q)
    padded = torch.cat([dout, dout], 3)[..., :128]
    return far_from(*(torch.autograd.grad(b.call(q, k, v)[0], v, each)[0] for each in (dout, padded)))


def other_request_leaks(b):
    q, k, v = b.qkv(20, 37, batch=2)
    v[1] = math.nan
    out = b.call(q, k, v)[0]
    return bool(out[0].isnan().any()), f"first request's out {out[0, 0, 0, 0]}"


def unused_slots_leak(b):
    inputs = b.qkv(1, 37)
    assert not b.call(*inputs)[0].isnan().any()
    out = b.call(*inputs, unused=math.nan)[0]
    return bool(out.isnan().any()), f"out {out.flatten()[0]}"


def causal_bias_gradient_unwritten(b):
    q, k, v = b.qkv(256, 256, grad=True)
    bias = q.new_zeros(1, 2, 256, 256, requires_grad=True)
    out = b.call(q, k, v, causal=True, bias=bias)[0]
    dout = torch.ones_like(out)
    b.dirty(math.nan)
    (gradient,) = torch.autograd.grad(out, bias, dout)
    assert not gradient.tril().isnan().any()
    return bool(gradient.isnan().any()), f"{int(gradient.isnan().sum())} elements hold what the allocator left"


def head_dim_96_faults(b):
    return raises(lambda: b.call(*b.qkv(20, 70, d=96)), ["illegal memory access"])


def second_refused_backward_sigsegv(b):
    for _ in range(2):
        q, k, v = b.qkv(1, 70, d=576, grad=True, heads=(16, 1))
        out = b.call(q, k, v[..., :512].contiguous())[0]
        raises(lambda out=out: out.backward(torch.ones_like(out)), [])
    return False, "returned"


def _under_memcheck(b, call):
    """What compute-sanitizer first reports of `call`, an expression on the bench `b`."""
    bench = f"import bench, calls, torch; b = bench.Bench({b.name!r}, *calls.CALLS[{b.name!r}][1:])"
    command = ["compute-sanitizer", "--padding=4096", "--print-limit=1", "--show-backtrace=no", sys.executable, "-c"]
    done = subprocess.run(
        [*command, f"{bench}; {call}; torch.cuda.synchronize()"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    found = re.search(r"(?s)Invalid __global__ (\w+).*? at (?:void )?([\w:]+).*?and is ([^\n]*)", done.stdout)
    return f"a {found[1]} in {found[2]}, {found[3]}" if found else f"no report: {(done.stdout + done.stderr)[-200:]}"


def split_lse_overrun(b):
    said = _under_memcheck(b, "b.call(*b.qkv(5, 129))")
    return bool(re.match("a write in .*combine_kernel, .* after .* of size 40 bytes", said)), said


def empty_request_lse_overrun(b):
    said = _under_memcheck(b, "b.call(*b.qkv(78, 9), lengths=([3, 5, 70], [4, 5, 0]))")
    return bool(re.match("a write in .*splitkv_kernel, .* after .* of size 624 bytes", said)), said


def mixed_batch_changes_bits(b):
    q, k, v = b.qkv(201, 330)
    alone = b.call(q[:, :1], k[:, :130], v[:, :130], causal=True)[0]
    beside_a_prefill = b.call(q, k, v, causal=True, lengths=([1, 200], [130, 200]))[0][:, :1]
    differing = int((alone != beside_a_prefill).sum())
    return differing > 0, f"{differing} of {alone.numel()} elements differ"
