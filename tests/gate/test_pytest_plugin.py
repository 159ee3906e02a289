"""The suite under pytest, in a user's repository."""

import subprocess
import sys
from pathlib import Path

import pytest
from gate.kit import CASES, EMPTY, EMPTY_TOO, PLAIN, PLUS_INF, ROOT, write_kernel

from attn_conformance.reports import results

OURS = ("--attn-backend=mine.py", f"--attn-case={EMPTY}", f"--attn-case={PLAIN}")
THEIR_TEST = """
import sys
import backends, cases

def test_theirs():
    assert backends.OWNER == cases.OWNER == "them"
"""


def in_a_new_process(*arguments, cwd=None):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def write_their_project(more=""):
    for package in ("backends", "cases"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("OWNER = 'them'")
    Path("test_theirs.py").write_text(THEIR_TEST + more)


def test_being_installed_changes_nothing():
    write_their_project("    assert not {'torch', 'pandas', 'attn_conformance.suite'} & set(sys.modules)")
    Path("pyproject.toml").write_text("[tool.attn-conformance]\nbackend = 'mine.py'")
    done = in_a_new_process()
    assert done.returncode == 0 and done.stdout.splitlines()[-1].startswith("1 passed in")
    assert "attn" not in done.stdout and not Path("attn-results").exists()


def test_xdist_beside_their_packages_writes_the_results_that_run_does(cli):
    write_their_project()
    Path("cases.txt").write_text("".join(f"q={q},kv=2,h=2,d=16,dtype=fp32,causal=br\n" for q in (6, 5, 9, 8, 3, 7, 2)))
    assert cli("run", write_kernel(PLUS_INF), "--cases=cases.txt", "--out=alone").status == 1
    done = in_a_new_process("-n2", "--attn-backend=mine.py", "--attn-cases=cases.txt")
    assert done.returncode == 1 and "6 failed, 2 passed" in done.stdout
    spread, alone = results.read("attn-results"), results.read("alone")
    assert spread.verdicts == alone.verdicts and spread.header.backends == alone.header.backends
    assert not spread.partial


def test_the_checkout_collects_the_suite_once():
    done = in_a_new_process("-m", "conformance", "--collect-only", "conformance", *OURS, cwd=ROOT)
    assert done.returncode == 0 and done.stdout.count("::test_contract[") == 2


@pytest.mark.parametrize("arguments", [(), ("--pyargs", "attn_conformance")])
def test_the_marker_finds_the_settings_and_collects_the_suite_once(their_pytest, arguments):
    write_kernel()
    Path("pyproject.toml").write_text(f"[tool.attn-conformance]\nbackend = 'mine.py'\ncase = '{PLAIN}'")
    status, text = their_pytest(*arguments, "-m", "conformance")
    assert status == 0 and "\n1 passed" in text


def test_red_then_known_then_lost_then_fixed(their_pytest, cli):
    write_kernel(PLUS_INF)
    status, text = their_pytest(*OURS)
    assert status == 1 and "1 failed, 1 passed" in text and "[lse-plus-inf]" in text
    cli("accept", "attn-results", "--expectations=known.toml")
    gate = (*OURS, "--attn-expectations=known.toml")
    status, text = their_pytest(*gate, "--attn-junit=junit.xml")
    assert status == 0 and "1 passed, 1 xfailed" in text and Path("junit.xml").exists()
    write_kernel("out")
    status, text = their_pytest(*gate)
    assert status == 1 and "2 failed" in text
    write_kernel()
    assert [their_pytest(*gate, *strict).status for strict in ((), ["--attn-strict"])] == [0, 1]


@pytest.mark.parametrize(
    ("kernel", "more", "words"),
    [
        ({"returns": "out.double()"}, (), "the output has dtype"),
        ({"returns": "out.half()"}, (f"--attn-case={EMPTY_TOO}", f"--attn-case={EMPTY_TOO},seed=1"), "has dtype"),
        ({"returns": "out.double()"}, ("-x",), "the output has dtype"),
        ({"keywords": "casual"}, (), "did you mean 'causal'?"),
        ({}, ("--attn-clause=lsee",), "did you mean 'lse'?"),
        ({}, ("--attn-expectations=absent.toml",), "absent.toml: no such file"),
    ],
)
def test_what_cannot_run_fails_one_test_and_exits_2(their_pytest, kernel, more, words):
    write_kernel(**kernel)
    status, text = their_pytest(*OURS, *more)
    assert status == 2 and words in text and "\n1 failed" in text


@pytest.mark.parametrize(("before", "more"), [("raise Unsupported('no')", ()), ("pass", ("-k", "nothing"))])
def test_checking_nothing_exits_2(their_pytest, before, more):
    write_kernel(before=before)
    status, text = their_pytest(*OURS, *more)
    assert status == 2 and "nothing was checked" in text


def test_stopping_at_the_first_failure_is_red_and_can_be_resumed(their_pytest):
    write_kernel(PLUS_INF)
    assert their_pytest(*OURS, "-x").status == 1
    assert results.read("attn-results").stopped_early
    assert their_pytest(*OURS, "--attn-resume").status == 1
    run = results.read("attn-results")
    assert not run.partial and {verdict.case for verdict in run.verdicts} == {EMPTY, PLAIN}


def test_a_fitted_case_that_one_backend_gets_is_not_run_again(their_pytest):
    write_kernel(options="dtypes='fp32', head_dims=16, length_multiple=16")
    chosen = ("--attn-backend=mine.py", "--attn-backend=torch-math", "--attn-profile=smoke", "--attn-family=ordinary")
    chosen += ("--attn-clause=output",)
    assert their_pytest(*chosen, "--attn-resume").status == 0
    whole = results.read("attn-results")
    cases = {backend.name: {verdict.case for verdict in verdicts} for backend, verdicts in whole.by_backend()}
    assert cases["mine"] - cases["torch-math"]
    assert "nothing was run" in their_pytest(*chosen, "--attn-resume").text
    assert results.read("attn-results").verdicts == whole.verdicts


def test_a_selection_is_recorded_and_a_fixture_may_change_folder(their_pytest):
    write_kernel()
    Path("elsewhere").mkdir()
    fixture = "import pytest\n@pytest.fixture(autouse=True)\ndef move(monkeypatch): monkeypatch.chdir('elsewhere')"
    Path("conftest.py").write_text(fixture)
    assert their_pytest(*OURS, "-k", "causal").status == 0
    assert results.read("attn-results").header.filters["pytest"] == ["1 selected"]


def test_an_empty_shard_still_writes_its_results(their_pytest, cli):
    assert cli("run", write_kernel(), *CASES, "--shard=1/3", "--out=1").status == 0
    assert [their_pytest(*OURS, f"--attn-shard={n}/3", f"--attn-out={n}").status for n in (2, 3)] == [0, 0]
    assert cli("report", 1, 2, 3, "--gate").status == 0


def test_fuzzing_is_one_test(their_pytest):
    write_kernel()
    status, text = their_pytest("--attn-backend=mine.py", "--attn-fuzz=0.5")
    assert status == 0 and "\n1 passed" in text
    assert results.read("attn-results").header.command == "fuzz"
