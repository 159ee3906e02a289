"""Reading compute-sanitizer's reports, and starting a worker under it. `test_on_gpu.py` runs the real program."""

import pytest

from attn_conformance import Case
from attn_conformance.judge import with_sighting
from attn_conformance.measure.answer import Answer
from attn_conformance.runner import sanitizer
from attn_conformance.runner.process import Launcher
from attn_conformance.runner.supervisor import Worker
from attn_conformance.runner.worker import Role

CASE = "q=3,kv=8,h=2,d=16,dtype=fp32"
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"
MEMCHECK = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at void flash::combine_kernel<Traits<(int)64>>(Params)+0x1f0
=========     by thread (4,0,0) in block (0,0,0)
=========     Access to 0x7f7ea4825c08 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f7ea4825c00 of size 8 bytes
=========
"""
RACECHECK = """\
========= Warning: Race reported between Read access at harmless()+0x10
========= Error: Race reported between Write access at tiles(float *)+0x70 in tiles.cu:4
=========     and Read access at tiles(float *)+0xf0 in tiles.cu:9 [508 hazards]
"""


@pytest.mark.parametrize(
    ("tool", "output", "outcome", "said"),
    [
        ("memcheck", MEMCHECK, "fail", "in the kernel flash::combine_kernel: Invalid __global__ write of size 4 bytes"),
        ("racecheck", RACECHECK, "fail", "in the kernel tiles: Race reported between Write access and Read access"),
        ("memcheck", "========= COMPUTE-SANITIZER\nInvalid __global__ read, says the kernel itself\n", "pass", ""),
        ("memcheck", "========= Error: Device not supported. Please refer to the manual\n", "error", "not supported"),
    ],
)
def test_a_report_becomes_a_finding(tool, output, outcome, said):
    (found,) = with_sighting({}, Answer(sighting=sanitizer.read(tool, output))).values()
    assert found.outcome == outcome and said in found.message


def test_a_report_is_laid_to_the_case_that_caused_it(write_kernel):
    kernel = write_kernel(f"if q.shape[1] == 3: print({MEMCHECK!r}, flush=True)\n{RIGHT}")
    watching, case = sanitizer.Sanitizing("mine", "memcheck"), Case.parse(CASE)
    with Worker(Launcher(kernel, Role(under=("/usr/bin/env",))), 60) as worker:
        found = [len(watching.check(worker, each, backward=False).faults) for each in (case, case.but(q=(4,)))]
    assert found == [1, 0]


def test_what_cannot_be_sanitized_is_refused(write_kernel, judge_cases, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    refusals = {
        "memchek": "did you mean 'memcheck'",
        "memcheck": "needs compute-sanitizer",
        "initcheck": "runs on a GPU",
    }
    for tool, said in refusals.items():
        if tool == "initcheck":
            (tmp_path / "compute-sanitizer").touch(mode=0o755)
        finished = judge_cases(write_kernel(RIGHT), [CASE], f"--sanitize={tool}")
        assert finished.status == 2 and said in finished.printed
