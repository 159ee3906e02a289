"""Measures the suite's speed, each figure beside its baseline in the same run.

Usage: python benchmarks/speed.py [oracle] [tensors] [long] [large] [model] [cli] [overhead] [sharing] [memory]
                                  [standard=BACKEND] [cold] [narrow] [declining] [candidates] [report]
                                  [functions] [formats]
With no argument it takes every measure that this machine allows.
"""

import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import checking
import large as model_sizes
import mods
import psutil
import stored_formats
import torch
from planted import harness
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_conformance import Case, check_kernel, reference_attention
from attn_conformance.backends import discovery
from attn_conformance.backends.function import Kernel
from attn_conformance.cases import corpus
from attn_conformance.cases.tensors import build
from attn_conformance.gate.ruling import Gate
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section
from attn_conformance.reports import results
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.runner.agenda import draw_up
from attn_conformance.runner.fitting import fit_backend
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.recorder import Recorder, Stopwatch
from attn_conformance.runner.session import Session
from attn_conformance.settings import Settings

ON_VALUES = [clause for clause in Clause if clause not in SPOT_CHECKS]  # each case of a file would get the others
GPU = torch.cuda.is_available()
SCRATCH = Path(tempfile.mkdtemp(prefix="attn-bench-"))
KERNEL = """\
import torch
from attn_conformance import kernel

@kernel(name="{name}", device="cpu", layout="bhsd", align="tl", backward=True)
def attend(q, k, v, *, causal):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
"""
NARROW = {
    "fp16, head dim 64, square tiles of 128": (
        lambda q, k, v: q,
        {"dtypes": "fp16", "head_dims": 64, "length_multiple": 128, "self_attention": True, "gqa": False},
    ),
    "bf16, head dim 256, causal self-attention with a window and softcap": (
        lambda q, k, v, window, softcap: q,
        {"dtypes": "bf16", "head_dims": 256, "self_attention": True, "always_causal": True},
    ),
    "bf16, head dim 64, causal, groups of 8, with sinks": (
        lambda q, k, v, sinks: q,
        {"dtypes": "bf16", "head_dims": 64, "always_causal": True, "heads": ((8, 1), (16, 2), (64, 8))},
    ),
    "bf16, head dim 80, self-attention": (
        lambda q, k, v: q,
        {"dtypes": "bf16", "head_dims": 80, "self_attention": True},
    ),
}
MANY_NARROW = """\
from itertools import product

import torch
from attn_conformance import kernel

def attend(q, k, v, *, causal):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

for d, tile in product((32, 64, 80, 128, 256), (8, 16, 32, 64, 128)):
    def declines(case, tile=tile):
        return None if case.q == case.kv and case.q[0] % tile == 0 else "takes only whole square tiles"

    options = {"device": "cpu", "layout": "bhsd", "dtypes": "fp16", "gqa": False}
    kernel(attend, name=f"d{d}-tile{tile}", head_dims=d, declines=declines, **options)
"""


def timed(action, repeats=1):
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def command(*words, module="attn_conformance", repeats=1):
    def call():
        done = subprocess.run([sys.executable, "-m", module, *map(str, words)], capture_output=True, cwd=SCRATCH)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    return timed(call, repeats)


def kernel_file(name):
    (SCRATCH / f"{name}.py").write_text(KERNEL.format(name=name))
    return SCRATCH / f"{name}.py"


def oracle():
    for device, heads in [("cuda", 16)] if GPU else [("cpu", 2)]:
        leaves = [torch.randn(1, 4096, heads, 128, dtype=torch.float64, device=device).requires_grad_() for _ in "qkv"]
        band = torch.ones(4096, 4096, dtype=torch.bool, device=device).tril().triu(-127)
        for name, ours, theirs in (
            ("dense", {}, {}),
            ("causal", {"causal": True}, {"is_causal": True}),
            ("128-key window", {"causal": True, "window": (127, 0)}, {"attn_mask": band}),
        ):

            def own(ours=ours, leaves=leaves):
                torch.autograd.grad(reference_attention(*leaves, **ours)[0].sum(), leaves)

            def math(theirs=theirs, leaves=leaves):
                with sdpa_kernel(SDPBackend.MATH):
                    out = torch.nn.functional.scaled_dot_product_attention(
                        *(x.transpose(1, 2) for x in leaves), **theirs
                    )
                torch.autograd.grad(out.sum(), leaves)

            a = timed(own, 3)
            b = timed(math, 3)
            print(
                f"oracle, {device}, {heads} heads, {name}: {a * 1e3:.1f} ms, math {b * 1e3:.1f} ms, {b / a:.2f} times"
            )


def tensors():
    checking.speed()


def functions():
    mods.main()


def formats():
    stored_formats.measure("cuda" if GPU else "cpu")


def long():
    for length in (32768, 131072) if GPU else ():
        expected = Expected(
            Section.whole(build(Case.parse(f"q={length},kv={length},h=1,d=128,dtype=bf16,causal=br"), "cuda"))
        )
        assert expected.attentions  # the inputs, in float64
        torch.cuda.reset_peak_memory_stats()
        inputs = torch.cuda.memory_allocated()
        seconds = timed(lambda expected=expected: expected.reference("fp32", 2))
        extra = (torch.cuda.max_memory_allocated() - inputs) / 2**30
        print(f"oracle and budget, with backward, {length:,} causal: {seconds:.1f} s, {extra:.2f} GiB beyond inputs")


def large(backend="flash-attn-2" if GPU else "torch-sdpa-cpu-flash"):
    if not GPU:
        model_sizes.cpu_memory(backend)
    elif backend != "flash-attn-2" or importlib.util.find_spec("flash_attn"):
        model_sizes.speed(backend)
        model_sizes.gpu_memory(backend)


def model():
    if GPU and importlib.util.find_spec("flash_attn"):
        seconds = command("run", "--backend=flash-attn-2", "--model=Qwen2.5-7B", "--batch=256", "--context=128k")
        print(f"Qwen2.5-7B on flash-attn-2, a batch of 256 and 128k of context: {seconds:.1f} s")


def cli():
    smoke = command("run", "--backend", "torch-math", "--profile", "smoke", "--out", "smoke")
    print(f"smoke on torch-math: {smoke:.1f} s")
    print(f"python alone: {command('-h', module='timeit', repeats=3):.2f} s")
    for words in (["--help"], ["diff", "smoke", "smoke"], ["report", "smoke", "--out", "page"]):
        print(f"{words[0]}: {command(*words, repeats=3):.2f} s")


def overhead():
    """What a case costs under pytest, less the same calls and checks made in one process."""
    file = kernel_file("light")
    few = 20
    many = 1020
    cases = [Case.parse(f"q=4,kv=8,h=2,d=16,dtype=fp32,seed={seed}") for seed in range(many)]
    (backend,) = discovery.load(str(file))

    def in_process():
        for case in cases[few:]:
            harness.run(backend, case)

    def under_pytest(count):
        (SCRATCH / "cases.txt").write_text("\n".join(case.id for case in cases[:count]))
        options = [f"--attn-backend={file}", "--attn-cases=cases.txt", *(f"--attn-clause={c}" for c in ON_VALUES)]
        return command("-q", "--pyargs", "attn_conformance", *options, module="pytest", repeats=2)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    work = timed(in_process, 2)
    whole = under_pytest(many) - under_pytest(few)
    torch.set_num_threads(threads)
    print(f"a tiny case: {whole:.1f} ms under pytest, {work:.1f} ms in one process, {whole - work:.1f} ms of overhead")


def sharing():
    files = [f"--backend={kernel_file(f'kernel{n}')}" for n in range(8)]
    together = command("run", "--family=tile-edges", *files)
    apart = sum(command("run", "--family=tile-edges", file) for file in files)
    print(f"eight backends on tile-edges: {together:.1f} s together, {apart:.1f} s apart, {apart / together:.1f} times")


def memory():
    """The peak of the whole process tree, on as many small cases as `standard` has, and on ten times as many."""
    small = []
    for case in corpus.select():
        with contextlib.suppress(ValueError):  # some options need a longer sequence
            small.append(case.but(q=(min(case.q[0], 9),), kv=(min(case.kv[0], 9),), parts=None))
    for seeds in (1, 10):
        cases = [case.but(seed=n + seed * len(small)) for seed in range(seeds) for n, case in enumerate(small)]
        (SCRATCH / "cases.txt").write_text("\n".join(case.id for case in cases))
        words = ["run", "--backend=torch-math", "--cases=cases.txt", "--out=memory"]
        words += [f"--clause={clause}" for clause in ON_VALUES]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        run = psutil.Popen([sys.executable, "-m", "attn_conformance", *words], cwd=SCRATCH, **quiet)
        sizes = []
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes.append(sum(each.memory_info().rss for each in (run, *run.children(recursive=True))) / 2**20)
            time.sleep(0.1)
        marks = ", ".join(f"{sizes[len(sizes) * n // 4]:,.0f}" for n in (1, 2, 3))
        print(f"{len(cases):,} cases: {marks} MiB at each quarter of the run, {max(sizes):,.0f} MiB at the peak")


def narrow():
    """How many cases of `standard` a narrow kernel gets, and how long planning them takes."""
    rows = [row for source in discovery.BUILT_IN for row in discovery.built_in(source)]
    kernels = [Kernel(function=function, name=name, **options) for name, (function, options) in NARROW.items()]
    kernels += [row for row in rows if row.capabilities.latent or row.name.startswith("ort-gqa-append")]
    tiers = Plan.of(Settings()).tiers
    wanted = [each.case for tier in tiers for each in tier]
    for backend in kernels:
        start = time.process_time()
        try:
            tailored = fit_backend(backend, tiers, may_call=False, fatal=(), announce=print).tailored
        except ImportError as error:
            print(f"{backend.name}: cannot be planned without {error.name}")
            continue
        seconds = time.process_time() - start
        taken = {case for place, case in enumerate(wanted) if place not in tailored.declined}
        given = taken | {each.case for each in tailored.fitted}
        print(f"{backend.name}: {len(given):,} cases, {len(taken):,} of them as they stand; planned in {seconds:.2f} s")


def declining():
    """The processor time that 25 narrow kernels in one file spend on the cases that they decline."""
    (SCRATCH / "many.py").write_text(MANY_NARROW)
    plan = Plan.of(Settings())
    with Pool([str(SCRATCH / "many.py")], timeout=60) as pool:
        start = _processor_seconds()
        agenda = draw_up(plan, pool)
        planned = _processor_seconds()
        for turn in agenda.turns.values():
            turn.takers.clear()
        session = Session(pool, Gate(Settings()), agenda=agenda)
        with Recorder(SCRATCH / "declining", plan.header(pool.infos)) as recorder:
            stopwatch = Stopwatch()
            for case, family in plan.cases.items():
                recorder.add(stopwatch.stamp(session.judge(case, family)))
        recorded = _processor_seconds()
    count = sum(len(turn.declined) for turn in agenda.turns.values())
    print(f"25 narrow kernels: {recorded - planned:.1f} s on {count:,} declines, after {planned - start:.1f} s to plan")


def _processor_seconds():
    """Of this process and all its workers, with those that have ended."""
    seconds = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def candidates():
    """From the second candidate on. Each is a new function, as an autotuner or a generator would give."""

    def candidate(factor):
        def attend(q, k, v, *, scale, causal):
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return factor * sdpa(q, k, v, scale=scale, is_causal=causal, enable_gqa=True)

        return attend

    def check(factor, **arguments):
        result = check_kernel(candidate(factor), "smoke", device="cpu", layout="bhsd", align="tl", **arguments)
        assert result.ok == (factor == 1), str(result)

    print(f"check_kernel on smoke, the first candidate: {timed(partial(check, 1)):.1f} s")
    for label, factors, arguments in (
        ("a right candidate", [1] * 5, {}),
        ("a right one with backward", [1] * 5, {"backward": True}),
        ("a wrong one with fail_fast", [1.1 + number / 100 for number in range(15)], {"fail_fast": True}),
    ):
        start = _processor_seconds()
        seconds = statistics.median(timed(partial(check, factor, **arguments)) for factor in factors)
        spent = (_processor_seconds() - start) / len(factors)
        print(f"  {label}: {seconds:.2f} s, and {spent:.2f} s of processor time, at a load of {os.getloadavg()[0]:.1f}")


def report():
    """What `make report` runs after it has installed."""
    seconds = command("run", "--backend=torch-*", "--backend=ort-*", "--out=report")
    print(f"make report: {seconds:.0f} s")


def cold():
    if GPU and importlib.util.find_spec("flashinfer"):
        os.environ["FLASHINFER_WORKSPACE_BASE"] = str(SCRATCH)
        for cache in ("cold", "warm"):
            print(f"with a {cache} JIT cache, ", end="")
            standard("flashinfer-paged-fa2")


def standard(backend="torch-sdpa-flash" if GPU else "torch-*"):
    seconds = command("run", "--backend", backend, "--out", "standard")
    run = results.read(SCRATCH / "standard")
    ran = {verdict.case for verdict in run.verdicts if verdict.outcome != "unsupported"}
    print(f"standard on {backend}: {seconds:.1f} s for {run.header.cases:,} cases, of which it runs {len(ran):,}")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name() if GPU else 'no GPU'}, {os.cpu_count()} cores, torch {torch.__version__}")
    for word in sys.argv[1:] or [
        "oracle",
        "tensors",
        "functions",
        "formats",
        "long",
        "large",
        "model",
        "cli",
        "overhead",
        "sharing",
        "memory",
        "standard",
        "cold",
        "narrow",
        "declining",
        "candidates",
        "report",
    ]:
        name, _, argument = word.partition("=")
        globals()[name](*filter(None, [argument]))
