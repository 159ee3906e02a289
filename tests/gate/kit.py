"""Small runs built from records, and small kernel files."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from attn_conformance.cases import revisions
from attn_conformance.reports import results
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo, Closing, Header, Outcome, Verdict

ROOT = Path(__file__).parents[2]
EMPTY = "q=5,kv=3,h=2,d=16,dtype=fp32,causal=br"
EMPTY_TOO = "q=7,kv=2,h=2,d=16,dtype=bf16,causal=br"
PLAIN = "q=6,kv=9,h=2,d=16,dtype=fp32"
CASES = (f"--case={EMPTY}", f"--case={PLAIN}")
MINE = BackendInfo("mine", "mine.py", "0", device="cpu", arch="cpu")
BUILT_IN = replace(MINE, library="lib", entry_point="lib.attend")

# By case and clause: the outcome, with "/diagnosis" after a failure.
TODAY = {
    (EMPTY, "empty-lse"): "fail/lse-plus-inf",
    (EMPTY, "completes"): "pass",
    (EMPTY_TOO, "empty-lse"): "pass",
    (EMPTY_TOO, "completes"): "pass",
    (PLAIN, "output"): "pass",
    (PLAIN, "lse"): "pass",
    (PLAIN, "grad"): "unsupported",
    (PLAIN, "completes"): "pass",
}


class Said(NamedTuple):
    status: int
    text: str


def write_run(name: str = "run.jsonl", checks: Any = TODAY, *, backend=MINE, closed=True, **fields: Any) -> str:
    """A check whose outcome is None is left out. `@1.5` gives a ratio (`unexplained` has 3), then `~0.03` an error."""
    verdicts = []
    for (case, clause), spelt in checks.items():
        if spelt:
            spelt, _, error = spelt.partition("~")
            spelt, _, given = spelt.partition("@")
            outcome, _, diagnosis = spelt.partition("/")
            ratio = float(given) if given else 3.0 if diagnosis == "unexplained" else None
            verdict = Verdict(backend.name, case, Clause(clause), Outcome(outcome), diagnosis or None, ratio=ratio)
            verdict = replace(verdict, error=float(error) if error else None)
            verdicts.append(replace(verdict, message="" if outcome == "pass" else f"it gave {outcome}"))
    header = Header("0.1.0", revisions.REVISION, "2026-01-02T03:04:05+00:00", (backend,), profile="standard")
    closing = Closing("2026-01-02T03:05:05+00:00", 3) if closed else None
    results.write(Path(name), results.Run(replace(header, **fields), verdicts, closing))
    return name


def write_kernel(returns: str = "out, lse", *, options="", keywords="scale, causal", call="", before="pass") -> str:
    Path("mine.py").write_text(f"""\
import sys
import torch
from attn_conformance import Unsupported, kernel, reference_attention

@kernel(name="mine", device="cpu", {options})
def attend(q, k, v, *, {keywords}):
    {before}
    out, lse = reference_attention(q, k, v, scale=scale, causal=causal, {call})
    out, lse = out.to(q.dtype), lse.float()
    return {returns}
""")
    return "--backend=mine.py"


PLUS_INF = "out, lse.nan_to_num(neginf=torch.inf)"
