"""What the commands print: one block for each cause, and nothing that a terminal or a CI runner would obey."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import CASES, EMPTY, PLAIN, PLUS_INF, write_kernel

from attn_conformance.gate import expectations
from attn_conformance.reports import results
from attn_conformance.reports.text import log_text

from ..reports import samples

COMMANDS = "::error::a ##[error]b\n::stop-commands::c\r::d\x1b[2J\x9b1m"


def assert_inert(text):
    assert "stop-commands" in text
    assert not re.search(r"(?m)^\s*::|##\[|[\x1b\x9b\r]", text)


def test_one_fault_is_one_block_and_one_entry(cli):
    cases = [f"q={n},kv={n},h=2,d=16,dtype=fp32,window=1:0" for n in (9, 4, 6)]
    kernel = write_kernel(keywords="scale, causal, window")
    status, text = cli("run", kernel, *(f"--case={case}" for case in cases), "--junit=junit.xml")
    assert status == 1 and text.count("replay:") == 1 and f"--case {cases[1]}" in text
    assert "breaks `output` (3), `lse` (3), `mask` (3) on 3 cases" in text
    assert Path("junit.xml").read_text().count("replay:") == 3
    cli("accept", "attn-results", "--expectations=known.toml")
    assert [entry.clauses for entry in expectations.read(Path("known.toml"))] == [("output", "lse", "mask")]


def test_log_text_keeps_ordinary_text_as_it_is():
    text = "## Title\n  std::vector, test.py::test[a]\n    ##+.\n"
    assert log_text(text) == text


def test_a_kernel_s_name_and_errors_stay_text(cli, their_pytest):
    write_kernel(PLUS_INF, before=f"if not causal: raise ValueError({COMMANDS!r})")
    Path("mine.py").write_text(Path("mine.py").read_text().replace('"mine"', repr("::stop-commands::a ##[error]b")))
    files = ("--junit=junit.xml", "--summary=summary.md")
    ours = ("--attn-backend=mine.py", f"--attn-case={EMPTY}", f"--attn-case={PLAIN}", "-ra")
    assert_inert(cli("run", "--backend=mine.py", *CASES, *files).text)
    assert_inert(Path("summary.md").read_text() + Path("junit.xml").read_text())
    assert_inert(cli("backends", "--backend=mine.py").text)
    assert_inert(their_pytest(*ours).text)
    cli("accept", "attn-results", "--expectations=known.toml")
    known = Path("known.toml").read_text()
    Path("known.toml").write_text(re.sub("reason = .*", lambda _: r'reason = "\n::stop-commands::\u001b[2J"', known))
    status, text = their_pytest(*ours, "--attn-expectations=known.toml")
    assert status == 0
    assert_inert(text)


def test_the_error_of_a_file_that_does_not_load_stays_text(cli, their_pytest):
    Path("mine.py").write_text(f"raise ImportError({COMMANDS!r})")
    assert_inert(cli("run", "--backend=mine.py").text)
    assert_inert(their_pytest("--attn-backend=mine.py", f"--attn-case={PLAIN}").text)


@pytest.mark.parametrize("command", ["report", "gate", "diff", "accept"])
def test_every_field_of_a_results_file_stays_text(cli, monkeypatch, command):
    monkeypatch.setattr(samples, "HOSTILE", COMMANDS)
    new, old = samples.hostile()
    new.verdicts = [replace(v, picture=replace(v.picture, kind="mask")) for v in new.verdicts]
    results.write(Path("new.jsonl"), new)
    results.write(Path("old.jsonl"), old)
    arguments = {
        "report": ["report"],
        "gate": ["report", "--gate", "--summary=summary.md"],
        "diff": ["diff", "old.jsonl"],
        "accept": ["accept", "--expectations=known.toml"],
    }
    assert_inert(cli(*arguments[command], "new.jsonl").text)
    if command == "gate":
        assert_inert(Path("summary.md").read_text())
