"""Measures cases of a model's size: their time beside plain float64 attention, and the memory that judging takes."""

import re
import resource
import time
from pathlib import Path

import psutil
import torch
from planted.harness import answer

from attn_conformance import Case
from attn_conformance.backends import discovery
from attn_conformance.backends.call import Call
from attn_conformance.cases import tensors
from attn_conformance.gate.ruling import Gate
from attn_conformance.judge import judge
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.session import Session
from attn_conformance.settings import Settings

SHAPES = ("q=2048,kv=2048,h=32/8,b=2", "q=4096,kv=4096,h=28/4", "q=1,kv=131072,h=32/8", "q=1,kv=2000,h=32/8,b=64")
CASES = [Case.parse(f"{shape},d=128,dtype=bf16,causal=br") for shape in SHAPES]
# Start-up: it sets up CUDA and its libraries, and is the smallest case of each known deviation, which gets the script.
FIRST = Case.parse("q=512,kv=512,h=4/2,d=128,dtype=bf16,causal=br")


def plain(case):
    """Float64 attention with backward on random inputs, one KV head at a time."""
    sq = case.q[0]
    sk = case.kv[0]
    group = case.heads // case.kv_heads
    hidden = torch.ones(sq, sk, dtype=torch.bool, device="cuda").triu(sk - sq + 1).repeat(group, 1)
    for _ in range(case.kv_heads):
        q, k, v = (
            torch.randn(case.batch, n, case.d, dtype=torch.float64, device="cuda").requires_grad_()
            for n in (group * sq, sk, sk)
        )
        out = (q @ k.mT * case.softmax_scale).masked_fill(hidden, -torch.inf).softmax(2) @ v
        out.backward(torch.randn_like(out))
    torch.cuda.synchronize()


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def peak(action, *arguments):
    torch.cuda.reset_peak_memory_stats()
    action(*arguments)
    return torch.cuda.max_memory_allocated() / 2**30


def speed(name):
    baselines = [min(seconds(plain, case) for _ in range(3)) for case in CASES]
    torch.cuda.empty_cache()
    with Pool([name], 60) as pool:
        session = Session(pool, Gate(Settings()))
        session.judge(FIRST, "")
        times = [seconds(session.judge, case, "") for case in CASES]
        assert not session.red, session.red
    for case, ours, theirs in zip(CASES, times, baselines, strict=True):
        print(f"{case}: {ours:.3f} s, plain float64 {theirs:.3f} s")
    print(f"all four on {name}: {sum(times):.2f} s, {sum(times) / sum(baselines):.1f} times plain float64")


def gpu_memory(name):
    backend = next(each for source in discovery.BUILT_IN for each in discovery.built_in(source) if each.name == name)

    def kernel_alone(case, problem):
        call = Call(backend, case, problem)
        call.attend()
        call.gradients()

    def whole(case):
        problem = tensors.build(case, "cuda")
        judge(problem, answer(backend, case, problem))

    for case in CASES:
        own = peak(kernel_alone, case, tensors.build(case))
        ours = peak(whole, case)
        print(f"{case}: {ours:.2f} GiB at the peak, {ours - own:.2f} GiB beyond the kernel's own {own:.2f}")


def cpu_memory(name):
    with Pool([name], 600) as pool:
        session = Session(pool, Gate(Settings()))
        case = CASES[2].but(causal=False)
        spent = seconds(session.judge, case, "")
        assert not session.red, session.red
        workers = [each for each in psutil.Process().children(recursive=True) if each.is_running()]
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in workers)
        peaks = [int(kib) for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status)]
    most = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, *peaks) / 2**20
    print(f"{case} on {name}: {spent:.0f} s, {most:.2f} GiB in the largest process")
