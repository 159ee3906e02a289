"""Ways in which a worse kernel, or no kernel at all, could pass for the one that was accepted."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from gate.kit import CASES, EMPTY_TOO, PLAIN, write_kernel

from attn_conformance.reports import results

GATE = "--expectations=known.toml"
ONE = f"--case={PLAIN}"
OURS = ("--attn-backend=mine.py", f"--attn-case={PLAIN}", "--attn-junit=junit.xml")
# Wrong on the first calls of all, as counted in a file, since each try has a process of its own.
WRONG_AT_FIRST = "open('calls', 'a').write('x'); v = v + (len(open('calls').read()) <= {})"


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ({"options": "precision='scores16'"}, "precision=scores16"),
        ({"options": "precision='int8'"}, "precision=int8"),
        ({"options": "precision='tf32'"}, "precision=tf32"),
        ({"returns": "out, lse.to(q.dtype)"}, "lse=bf16 on dtype=bf16"),
    ],
)
def test_a_wider_budget_is_red_until_it_is_accepted(cli, kernel, words):
    cases = (ONE, f"--case={EMPTY_TOO}")
    cli("run", write_kernel(), *cases, "--out=base")
    cli("accept", "base", GATE)
    status, text = cli("run", write_kernel(**kernel), *cases, GATE)
    assert status == 1 and f"wider budget than was accepted, for {words}" in text
    assert cli("diff", "base", "attn-results").status == 1
    assert f"now allows a wider budget, for {words}" in cli("accept", "attn-results", GATE).text
    assert [cli("report", run, GATE).status for run in ("attn-results", "base")] == [0, 0]
    cli("accept", "base", GATE)
    assert cli("report", "attn-results", GATE).status == 1


def test_an_unstable_check_is_excused_only_while_it_sometimes_passes(cli):
    run = ("run", "--backend=mine.py", ONE, "--clause=output")
    write_kernel(before=WRONG_AT_FIRST.format(1))
    assert cli(*run).status == 1 and cli("accept", "attn-results", GATE).status == 0
    for wrong_calls, status, outcome in [(5, 0, "unstable"), (10**6, 1, "fail")]:
        Path("calls").unlink()
        write_kernel(before=WRONG_AT_FIRST.format(wrong_calls))
        assert cli(*run, GATE).status == status
        assert [verdict.outcome for verdict in results.read("attn-results").verdicts] == [outcome]


@pytest.mark.parametrize(
    "command",
    [("run", ONE), ("run", ONE, "--resume"), ("run", "--profile=smoek"), ("run", "--timeout=0"), ("fuzz",)],
    ids=" ".join,
)
def test_a_run_that_cannot_start_leaves_nothing_green(cli, command):
    assert cli("run", write_kernel(), ONE, "--junit=junit.xml").status == 0
    Path("mine.py").write_text("import not_installed")
    assert cli(*command, "--backend=mine.py", "--junit=junit.xml").status == 2
    assert not Path("junit.xml").exists() and not Path("attn-results/index.html").exists()
    assert cli("report", "attn-results", "--gate").status == 2


@pytest.mark.parametrize(("source", "more"), [("import not_installed", ()), (None, ("-k", "nothing"))])
def test_nor_does_one_under_pytest(cli, their_pytest, source, more):
    write_kernel()
    assert their_pytest(*OURS).status == 0
    assert their_pytest(*OURS, "--collect-only").status == 0 and Path("junit.xml").exists()
    if source:
        Path("mine.py").write_text(source)
    assert their_pytest(*OURS, *more).status == 2
    assert not Path("junit.xml").exists() and not [*Path("attn-results").iterdir()]


def test_resuming_a_finished_run_says_that_its_results_are_old(cli, their_pytest):
    cli("run", write_kernel(), ONE)
    path, started = Path("attn-results/results.jsonl"), "2020-01-02T03:04:05+00:00"
    path.write_text(path.read_text().replace(results.read(path).header.started, started, 1))
    for status, text in (cli("run", "--backend=mine.py", ONE, "--resume"), their_pytest(*OURS, "--attn-resume")):
        assert (
            status == 0
            and "nothing was run" in text
            and f"old results from an earlier run, started at {started}" in text
        )


def test_junit_has_the_time_that_each_case_took(cli):
    cli("run", write_kernel(before="import time; time.sleep(0.1 * causal)"), *CASES, "--junit=run.xml")
    cli("report", "attn-results", "--junit=report.xml")
    (suite,) = ElementTree.parse("run.xml").getroot()
    slow, quick = (float(test.get("time")) for test in suite)
    assert slow > 0.1 and quick > 0 and float(suite.get("time")) == pytest.approx(slow + quick)
    assert Path("report.xml").read_text() == Path("run.xml").read_text()
