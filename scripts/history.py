"""Runs the unchanged suite on old releases from PyPI, and checks that it finds the faults they had.

Usage: python scripts/history.py. The old releases go under build/history/, and shadow the installed ones.
"""

import os
import subprocess
import sys
from pathlib import Path

from attn_conformance.reports import results

ROOT = Path("build/history")
LONE_WINDOW = "q=8,kv=8,h=2,d=32,dtype=fp32,window=2:0"
EMPTY_ROWS = "q=9,kv=9,h=2,d=32,dtype=fp32,mask=rows,values=offset"
CAUSAL_WINDOW = "q=150,kv=150,h=2,d=32,dtype=fp32,causal=br,window=16:"

# What to install (nothing: the current release), the backend, the case, the clause, and what must come of it.
STORIES = [
    (["jax==0.8.0", "jaxlib==0.8.0"], "jax-xla", LONE_WINDOW, "mask", "window-ignored"),
    ([], "jax-xla", LONE_WINDOW, "mask", "pass"),
    (["onnxruntime==1.24.4"], "ort-attention", EMPTY_ROWS, "empty-output", "mean-of-v"),
    ([], "ort-attention", EMPTY_ROWS, "empty-output", "pass"),
    # GroupQueryAttention's window changed its meaning between these two, and the adapter must follow it.
    (["onnxruntime==1.23.2"], "ort-gqa", CAUSAL_WINDOW, "mask", "pass"),
    (["onnxruntime==1.24.4"], "ort-gqa", CAUSAL_WINDOW, "mask", "pass"),
    ([], "ort-gqa", CAUSAL_WINDOW, "mask", "pass"),
]


def environment(packages):
    if not packages:
        return os.environ
    site = ROOT / packages[0].replace("==", "-")
    if not site.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *packages], check=True
        )
    return {**os.environ, "PYTHONPATH": str(site.resolve())}


def tell(packages, backend, case, clause, wanted):
    command = [sys.executable, "-m", "attn_conformance", "run", "--backend", backend, "--case", case, "--no-known"]
    ran = subprocess.run([*command, "--out", ROOT / "out"], env=environment(packages), capture_output=True, text=True)
    if ran.returncode > 1:
        sys.exit(ran.stderr + ran.stdout)
    run = results.read(ROOT / "out")
    found = next((v.diagnosis or v.outcome for v in run.verdicts if v.clause == clause), "no verdict")
    print(f"{'ok   ' if found == wanted else 'WRONG'}  {backend} {run.header.backends[0].version}  {clause}: {found}")
    return found == wanted


sys.exit(0 if all([tell(*story) for story in STORIES]) else 1)  # noqa: C419
