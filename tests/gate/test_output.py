"""What the commands print: one block for each cause, and nothing that a terminal or a CI runner would obey."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from gate.kit import CASES, EMPTY, EMPTY_TOO, MINE, PLAIN, PLUS_INF, write_kernel, write_run

from attn_conformance.gate import expectations
from attn_conformance.reports import results
from attn_conformance.reports.records import Kind, Known, Reason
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


def test_causes_come_first_and_the_matrix_waits_for_verbose(cli):
    results.write(Path("run.jsonl"), samples.mixed())
    short, long = (cli("report", "run.jsonl", *more).text for more in ([], ["-v"]))
    assert short.startswith("Not expected:\n\nalpha-flash: `mask` fail") and short.count("replay:") == 2
    assert f"  alpha-flash (2 cases): bug: The window is dropped. {samples.LINK}\n" in short
    assert "gamma is not installed" in short and "alpha-flash: 5 cases judged" in short
    for detail in ("Numbers are cases", f"- `merge` on {samples.MASKED}", "++++#-"):
        assert detail in long and detail not in short


def test_bounds_is_said_to_hold_only_where_the_results_were_guarded(cli):
    unguarded = replace(samples.verdict(PLAIN, "bounds", "unsupported"), reason=Reason.UNGUARDED)
    results.write(Path("run.jsonl"), samples.run(samples.verdict(EMPTY, "bounds"), unguarded))
    assert "held: bounds (on 1 of 2 cases)" in cli("report", "run.jsonl").text


def test_a_fault_of_a_library_is_one_block_and_each_backend_has_a_line(cli):
    names = ("alpha-dense", "alpha-paged", "beta-dense")
    checks = [("stream", "fail", "wrong-stream"), ("graph", "fail", "not-in-graph"), ("bounds",)]
    checks += [("deterministic",), ("batch-invariant", "varies"), ("decode-invariant", "unsupported")]
    verdicts = [samples.verdict(PLAIN, *check, backend=name) for name in names for check in checks]
    verdicts.append(samples.verdict(EMPTY, "completes", "unsupported", backend=names[0]))
    backends = tuple(samples.backend(name, entry_point=name) for name in names)
    results.write(Path("run.jsonl"), samples.run(*verdicts, backends=backends))
    status, text = cli("report", "run.jsonl", "--gate")
    assert status == 1 and text.count("replay:") == 2 and text.count("also in alpha-paged (1 case)") == 1
    assert (
        "beta-dense: 1 case judged; held: bounds, deterministic; varies: batch-invariant; broken: stream, graph" in text
    )
    assert text.endswith("\nRED: 2 new causes on 1 case; 1 of 2 cases judged\n")


@pytest.mark.parametrize(("more", "blocks"), [(",window=:20", 1), ("", 2)])
def test_an_unexplained_failure_joins_a_block_only_under_its_trigger(cli, more, blocks):
    checks = {(samples.WINDOW, "mask"): "fail/window-ignored", (PLAIN + more, "mask"): "fail/unexplained"}
    text = cli("report", write_run(checks=checks), "--gate").text
    assert text.count("replay:") == blocks and f"RED: {blocks} new cause" in text and f" {PLAIN}{more}\n" in text
    assert ("perhaps the same fault" in text) == (blocks == 1)


def test_junit_and_the_summary_lead_with_causes(cli):
    checks = {(PLAIN, "completes"): "pass", (EMPTY_TOO, "empty-lse"): "fail/nan", (EMPTY, "empty-lse"): "fail/nan"}
    cli("report", write_run(checks=checks), "--junit=junit.xml", "--summary=summary.md")
    assert [test.get("name") for test in ElementTree.parse("junit.xml").iter("testcase")] == [EMPTY, EMPTY_TOO, PLAIN]
    summary = Path("summary.md").read_text()
    assert summary.startswith("## attn-conformance: RED: 1 new cause on 2 cases; 3 cases judged\n")
    assert summary.index("replay:") < summary.index("| Backend |")


def test_the_last_line_of_several_runs_is_the_worst(cli):
    green = write_run("green.jsonl", {(PLAIN, "completes"): "pass"}, backend=replace(MINE, name="other"))
    status, text = cli("report", write_run(), green, "--gate")
    assert status == 1 and "\nGREEN" in text and text.splitlines()[-1].startswith("RED")


def test_pytest_s_verbosity_brings_the_matrix(their_pytest):
    write_kernel(PLUS_INF)
    ours = ("--attn-backend=mine.py", f"--attn-case={EMPTY}", "--attn-clause=empty-lse")
    for more in ([], ["-vv"]):
        # pytest's own short summary follows ours, and repeats each failure in full when it finds itself in CI.
        summary = their_pytest(*ours, *more).text.split("= attn-conf")[-1].split("= short test summary")[0]
        assert summary.count("replay:") == 1 and ("Numbers are cases" in summary) == bool(more)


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
        "report": ["report", "-v"],
        "gate": ["report", "--gate", "--summary=summary.md"],
        "diff": ["diff", "old.jsonl"],
        "accept": ["accept", "--expectations=known.toml"],
    }
    assert_inert(cli(*arguments[command], "new.jsonl").text)
    if command == "gate":
        assert_inert(Path("summary.md").read_text())


def test_a_known_bug_comes_before_a_convention_with_more_cases(cli):
    habit, bug = Known(Kind.CONVENTION, "A habit."), Known(Kind.BUG, "A bug.")
    verdicts = [samples.verdict(case, "lse", "fail", known=habit) for case in (PLAIN, EMPTY)]
    results.write(Path("run.jsonl"), samples.run(*verdicts, samples.verdict(PLAIN, "output", "fail", known=bug)))
    assert re.findall(r"A \w+\.", cli("report", "run.jsonl").text) == ["A bug.", "A habit."]
