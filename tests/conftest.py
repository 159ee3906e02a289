import gc
import textwrap
from dataclasses import dataclass

import pytest
import torch

from attn_conformance.cli import main
from attn_conformance.reports import results
from attn_conformance.runner import hints

# With a pytest-xdist worker on each core, threads spin on one another and small operations get many times slower.
torch.set_num_threads(1)
gc.set_threshold(50_000)  # at the default of 700, collecting is a sixth of the time of a test that reads a run

KERNEL_FILE = """\
import ctypes, math, os, pathlib, sys, time
import torch
from attn_conformance import Unsupported, kernel, reference_attention

HERE = pathlib.Path(__file__).parent
state = {{}}

def right(q, k, v, **options):
    out, lse = reference_attention(q, k, v, **options)
    return out.to(q.dtype), lse.float()

@kernel(name="mine", device="{device}", {options})
def attend(q, k, v, *, {keywords}):
{body}
"""


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch, transformers and every test


@pytest.fixture(autouse=True)
def _hints_only_where_marked(request, monkeypatch):
    """The search for a better declaration takes longer than the few cases of most red runs here."""
    if not request.node.get_closest_marker("hints"):
        monkeypatch.setattr(hints._Trial, "better_options", lambda self: {})


@dataclass
class Finished:
    status: int
    printed: str
    run: results.Run | None

    def outcomes(self, clause):
        return {verdict.case: verdict.outcome for verdict in self.run.verdicts if verdict.clause == clause}

    def failures(self):
        fine = ("pass", "unsupported", "varies")
        return {(v.clause, v.diagnosis or v.outcome) for v in self.run.verdicts if v.outcome not in fine}


@pytest.fixture
def write_kernel(tmp_path):
    """Writes a user's kernel file around a function body, in which `right(...)` gives the right answer."""

    def write(body, keywords="scale, causal", options="", device="cpu"):
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        path = tmp_path / "mine.py"
        path.write_text(KERNEL_FILE.format(body=body, keywords=keywords, options=options, device=device))
        return str(path)

    return write


@pytest.fixture
def judge_cases(tmp_path, capsys):
    """Calls `attn-conformance run` (or another command) in this process."""

    def call(backend, cases, *more, command="run"):
        out = tmp_path / "out"
        status = main([command, "--backend", backend, "--out", str(out), *(f"--case={case}" for case in cases), *more])
        printed = capsys.readouterr()
        return Finished(
            status, printed.out + printed.err, results.read(out) if (out / results.FILE_NAME).exists() else None
        )

    return call
