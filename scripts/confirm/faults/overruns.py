"""Experiments on reads and writes outside a tensor."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from .memory import gradient_of_q


def under_memcheck(b, call):
    """What compute-sanitizer first reports of `call`, an expression on the bench `b`."""
    bench = f"import bench, calls, torch; b = bench.Bench({b.name!r}, *calls.CALLS[{b.name!r}][1:])"
    options = "--padding=4096", "--print-limit=1", "--show-backtrace=no", "--report-api-errors=no"
    command = ["compute-sanitizer", *options, sys.executable, "-c"]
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
    said = under_memcheck(b, "b.call(*b.qkv(5, 129))")
    return bool(re.match("a write in .*combine_kernel, .* after .* of size 40 bytes", said)), said


def empty_request_lse_overrun(b):
    said = under_memcheck(b, "b.call(*b.qkv(78, 9), lengths=([3, 5, 70], [4, 5, 0]))")
    return bool(re.match("a write in .*splitkv_kernel, .* after .* of size 624 bytes", said)), said


def strided_q_spoils_canary(b):
    """The library takes its workspace from torch.empty, so that is given a tail which must stay as it is."""
    empty = torch.empty
    tails = []

    def with_tail(*size, **options):
        if options.get("dtype") != torch.uint8:
            return empty(*size, **options)
        whole = torch.full((size[0] + 2**20,), 64, **options)
        tails.append(whole[size[0] :])
        return whole[: size[0]]

    torch.empty = with_tail
    gradient_of_q(b, "plain")
    assert tails and (torch.cat(tails) == 64).all()
    gradient_of_q(b, "part of QKV")
    changed = int((torch.cat(tails) != 64).sum())
    return changed > 0, f"{changed} bytes past the workspace have changed"


def attend_to_narrow_values(b):
    from flash_attn_interface import flash_attn_with_kvcache

    q, k, v = b.qkv(67, 128, d=64)
    cache = k.view(8, 16, 2, 64), v[..., :16].contiguous().view(8, 16, 2, 16)
    table = torch.arange(8, dtype=torch.int32, device=b.device)[None]
    flash_attn_with_kvcache(q, *cache, page_table=table, cache_seqlens=128, causal=True)


def narrow_values_overread(b):
    said = under_memcheck(b, "from faults import overruns; overruns.attend_to_narrow_values(b)")
    return bool(re.match("a read in .* after .* of size 8,?192 bytes", said)), said


def longer_k_cache_overread(b):
    views = "lambda k: torch.cat([k, k], 1)[:, : k.shape[1]], torch.clone"
    said = under_memcheck(b, f"b.call(*b.qkv(1, 256), views=({views}))")
    return bool(re.match("a read in .*mha.* after .* of size 131,?072 bytes", said)), said


def no_queries_backward_reads_before(b):
    backward = "b.call(*b.qkv(8, 99, d=64, grad=True), lengths=({}, [4, 5, 90]))[0].float().sum().backward()"
    assert under_memcheck(b, backward.format([1, 4, 3])).startswith("no report")
    said = under_memcheck(b, backward.format([0, 5, 3]))
    return bool(re.match("a read in .*fmha_cutlassB.* before .* of size 2,?048 bytes", said)), said
