"""`stored/revision-2` holds a kernel file, and the results, expectations and lock that its release wrote.

`example/` is its CPU example, whose lock holds the whole of its `standard`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from attn_conformance.reports import results

STORED = Path(__file__).with_name("stored") / "revision-2"
GATE = "--expectations=expectations.toml"
RUN = ("run", "--backend=kernels.py", "--cases=cases.txt", GATE)


@pytest.fixture(autouse=True)
def _stored(_in_an_empty_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def test_its_results_open_whole_and_pass_its_gate(cli):
    written = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    read = [json.loads(results.encode(record)) for record in results.read("results.jsonl").records]
    assert [{key: again[key] for key in line} for line, again in zip(written[1:], read[1:], strict=True)] == written[1:]
    assert {"no-lse", "no-backward", "detached-lse"} <= {line.get("reason") for line in read}
    assert cli("report", "results.jsonl", GATE, "--strict").status == 0


def test_its_kernels_are_green_under_its_lock_and_accept_then_holds_the_size_of_their_errors(cli):
    status, text = cli(*RUN, "--strict")
    assert status == 0 and "records how large each accepted error is" in text
    assert cli("diff", "results.jsonl", "attn-results").status == 0
    assert cli("accept", "attn-results", GATE).status == 0
    assert Path("expectations.toml").read_text() == (STORED / "expectations.toml").read_text()

    Path("kernels.py").write_text(Path("kernels.py").read_text().replace("1.03", "3.0").replace("0.03", "2.0"))
    status, text = cli(*RUN)
    assert status == 1 and "the error has grown" in text and "off by 200% of the right value" in text
    assert "far worse now" in cli("diff", "results.jsonl", "attn-results").text


def test_the_lock_of_its_whole_corpus_is_green_and_what_is_new_is_pending(cli, monkeypatch):
    monkeypatch.chdir("example")
    status, text = cli("run", "--backend=attn_kernel.py", "--profile=smoke", GATE)
    assert status == 0 and re.search(r"GREEN: 1 pending cause .* 1 known cause", text)
    assert cli("report", "attn-results", GATE, "--strict").status == 1
