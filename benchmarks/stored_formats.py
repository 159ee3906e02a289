"""What judging a stored format costs, as a multiple of judging the same shapes in bf16."""

import time

import torch

from attn_conformance import Case
from attn_conformance.cases import kv_formats, tensors
from attn_conformance.judge import judge_all
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import Section
from attn_conformance.reports.clauses import Clause

SHAPES = {
    "a small case": "q=40,kv=100,h=4/2,causal=br",
    "decode": "q=1,kv=2048,b=4,h=32/8",
    "prefill": "q=1024,kv=1024,h=8/2,causal=br",
}
MLA_SHAPES = {name: f"{shape.partition(',h=')[0]},h=16/1" for name, shape in SHAPES.items()}
MLA_SHAPES["prefill"] = "q=128,kv=1024,h=16/1,causal=br"
REPEATS = 7


def _judging(case, device):
    """Builds the case's tensors and judges a right output and LSE, as a judging process does."""
    out, lse = Expected(Section.whole(tensors.build(case, device))).forward()
    answer = Answer({"out": out.bfloat16(), "lse": lse.float()})

    def timed():
        start = time.process_time() if device == "cpu" else time.perf_counter()
        (findings,) = judge_all(tensors.build(case, device), [answer], (Clause.OUTPUT, Clause.LSE))
        assert all(finding.outcome == "pass" for finding in findings.values())
        return (time.process_time() if device == "cpu" else time.perf_counter()) - start

    return timed


def measure(device="cpu"):
    print(f"judging a stored format on {device}, as a multiple of judging bf16: {', '.join(SHAPES)}")
    for name in kv_formats.BUILT_IN:
        if name in kv_formats.SIXTEEN_BITS:
            continue
        ratios = []
        for shape in (MLA_SHAPES if name == kv_formats.MLA else SHAPES).values():
            head = "d=576,dv=512,latent=1" if name == kv_formats.MLA else "d=128"
            plain = Case.parse(f"{shape},{head},dtype=bf16")
            both = [_judging(case, device) for case in (plain, plain.but(kv_format=name))]
            # In turn, so that a busy machine slows both alike.
            seconds = [[timed() for timed in both] for _ in range(REPEATS)]
            in_bf16, stored = map(min, zip(*seconds, strict=True))
            ratios.append(stored / in_bf16)
        print(f"  {name:<22}" + "".join(f"{ratio:7.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure()
