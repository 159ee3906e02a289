"""Files and programs from the first release keep working. `stored/revision-1` is what it took and wrote."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from attn_conformance.gate import lock
from attn_conformance.reports import results

STORED = Path(__file__).with_name("stored") / "revision-1"
RUN = ("run", "--backend=kernels.py", "--cases=cases.txt", "--expectations=expectations.toml")


@pytest.fixture(autouse=True)
def _stored(_in_an_empty_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def edit(old, new):
    source = Path("kernels.py").read_text()
    assert old in source
    Path("kernels.py").write_text(source.replace(old, new))


def test_its_kernels_give_the_same_outcomes_and_are_green_under_its_lock(cli):
    status, text = cli(*RUN, "--strict")
    assert status == 0 and "too old to say" in text
    old, new = (
        {(v.backend, v.case, v.clause): (v.outcome, v.diagnosis) for v in results.read(path).verdicts}
        for path in ("results.jsonl", "attn-results")
    )
    assert old.items() <= new.items()
    assert cli("diff", "results.jsonl", "attn-results").status == 0

    entries = Path("expectations.toml").read_text()
    assert cli("accept", "attn-results", "--expectations=expectations.toml").status == 0
    assert Path("expectations.toml").read_text() == entries
    coarse, *others = lock.read(Path("expectations.lock"))
    assert coarse.allowances == {"precision=scores16", "lse=bf16 on dtype=bf16"}
    assert [other.allowances for other in others] == [set(), set()]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("out.transpose(1, 2).to", "1.5 * out.transpose(1, 2).to", "Not expected"),
        ('lse_base="2"', 'lse_base="2", precision="scores16"', "Judged when accepted, and not now"),
    ],
)
def test_a_regression_is_still_red_under_its_lock(cli, old, new, words):
    edit(old, new)
    status, text = cli(*RUN)
    assert status == 1 and words in text


def test_a_check_that_its_lock_holds_as_a_pass_is_red_when_it_fails(cli):
    status, text = cli(
        "run", "--backend=missed.py", "--case=q=1,kv=4096,h=2,d=128,dtype=bf16", "--expectations=missed.toml"
    )
    assert status == 1 and "when accepted: pass" in text


def test_its_results_pass_its_gate(cli):
    status, text = cli("report", "results.jsonl", "--expectations=expectations.toml", "--strict", "--junit=junit.xml")
    assert status == 0 and "GREEN: 1 known cause on 1 case; 6 cases judged" in text


def test_a_program_reads_every_field_of_its_results():
    run = results.read("results.jsonl")
    assert (run.partial, run.path, run.header.revision, run.closing.cases) == (False, Path("results.jsonl"), 1, 6)
    (failure,) = (v for v in run.verdicts if v.outcome == "fail")
    assert (failure.known.kind, failure.element.actual, failure.clause.value) == ("convention", "inf", "empty-lse")

    def holds(read, written):
        if isinstance(written, dict):
            return all(holds(read[key], value) for key, value in written.items() if key != "type")
        if isinstance(written, list):
            return all(holds(*pair) for pair in zip(read, written, strict=True))
        return read == written

    lines = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert holds([dataclasses.asdict(record) for record in run.records], lines)
