"""What is red once a run has been accepted."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path
from xml.etree import ElementTree

import pytest
from gate.kit import EMPTY, EMPTY_TOO, MINE, PLAIN, TODAY, write_run

from attn_conformance.cases import corpus
from attn_conformance.cases.selector import Selector
from attn_conformance.gate import expectations
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.settings import Settings

IDLE = replace(MINE, name="idle")
UNSEEN = "q=1,kv=1,h=1,d=16,dtype=fp32"


@pytest.fixture(autouse=True)
def _accepted(cli, _in_an_empty_folder):
    assert cli("accept", write_run(), "--expectations=known.toml").status == 0


def rule(changes=None, *, strict=False, asked=(), **fields):
    run = results.read(write_run(checks=TODAY | (changes or {}), **fields))
    return Gate(Settings(expectations="known.toml", strict=strict)).rule(run, asked)


def statuses(ruling):
    return {str(status) for status, verdicts in ruling.verdicts.items() if verdicts} - {"fine", "known"}


@pytest.mark.parametrize(
    ("check", "now", "found", "exit_status"),
    [
        ((PLAIN, "output"), "pass", set(), 0),
        ((PLAIN, "grad"), "pass", set(), 0),
        ((UNSEEN, "output"), "unsupported", set(), 0),
        ((EMPTY, "empty-lse"), "pass", {"fixed"}, 0),
        ((EMPTY, "empty-lse"), None, {"fixed"}, 0),
        ((EMPTY, "empty-lse"), "fail/nan", {"new"}, 1),
        ((EMPTY, "empty-lse"), "unstable", {"new"}, 1),
        ((EMPTY, "empty-lse"), "unsupported", {"lost"}, 1),
        ((EMPTY_TOO, "empty-lse"), "fail/lse-plus-inf", {"new"}, 1),
        ((UNSEEN, "empty-lse"), "fail/lse-plus-inf", {"new"}, 1),
        ((PLAIN, "grad"), "fail/nan", {"new"}, 1),
        ((PLAIN, "lse"), "unsupported", {"lost"}, 1),
        ((PLAIN, "lse"), "refused", {"lost"}, 1),
        ((PLAIN, "lse"), None, {"lost"}, 1),
        ((PLAIN, "completes"), "error", {"new"}, 2),
    ],
)
def test_one_change(check, now, found, exit_status):
    ruling = rule({check: now})
    assert (statuses(ruling), ruling.exit_status) == (found, exit_status)


def test_a_broad_entry_hides_nothing_while_there_is_a_lock():
    Path("known.toml").write_text('[[deviation]]\nbackend = "*"\nclause = "empty-lse"\nreason = "anything"\n')
    another = {(EMPTY_TOO, "empty-lse"): "fail/nan"}
    assert (rule().exit_status, rule(another).exit_status) == (0, 1)
    Path("known.lock").unlink()
    assert rule(another).exit_status == 0
    assert "without a lock" in rule(another).notes[-1]
    assert rule({(EMPTY, "empty-lse"): "crash"}).exit_status == 1
    assert [rule({(EMPTY, "empty-lse"): "pass"}, strict=strict).exit_status for strict in (False, True)] == [0, 1]


def test_the_lock_alone_excuses_nothing_and_a_misspelt_backend_is_named():
    Path("known.toml").write_text(Path("known.toml").read_text().replace('"mine"', '"mien"'))
    ruling = rule()
    assert ruling.exit_status == 1
    assert "no entry in the expectations covers it" in ruling.history[ruling.red[0]]
    assert ruling.notes == ["known.toml:5: no backend here is called 'mien'; did you mean 'mine'?"]


def test_strict_makes_a_fix_red():
    assert rule({(EMPTY, "empty-lse"): "pass"}, strict=True).exit_status == 1


def test_a_crash_is_one_finding_and_not_also_lost_checks():
    assert statuses(rule({(PLAIN, "completes"): "crash", (PLAIN, "output"): None, (PLAIN, "lse"): None})) == {"new"}


def test_clauses_that_were_not_asked_for_are_not_lost():
    assert rule({(PLAIN, "lse"): None}, filters={"clause": ["output"]}).exit_status == 0


def test_an_unstable_check_may_pass_or_waver_but_not_always_fail(cli):
    cli("accept", write_run(checks=TODAY | {(PLAIN, "output"): "unstable"}), "--expectations=known.toml")
    outcomes = ("pass", "fail/nan", "unstable", "crash")
    assert [rule({(PLAIN, "output"): now}, strict=True).exit_status for now in outcomes] == [0, 1, 0, 1]


def test_a_lock_from_a_newer_suite_gives_no_verdict():
    lock = Path("known.lock")
    lock.write_text(lock.read_text().replace(f"revision = {corpus.REVISION}", "revision = 999"))
    assert "upgrade attn-conformance" in rule().refusals[0]


@pytest.mark.parametrize(
    ("fields", "exit_status", "words"),
    [
        ({"closed": False}, 2, "partial"),
        ({"changes": dict.fromkeys(TODAY, "unsupported")}, 2, "nothing was checked"),
        ({"changes": dict.fromkeys(TODAY), "backend": replace(MINE, absent="no GPU")}, 2, "now cannot run: no GPU"),
        ({"backend": replace(MINE, name="renamed")}, 1, "mine.py no longer defines it"),
        ({"backend": replace(MINE, name="other", library="other.py"), "asked": ["*"]}, 2, "is not in this run"),
        ({"backends": (MINE, IDLE)}, 2, "nothing was checked on idle"),
        ({"backends": (MINE, IDLE), "filters": {"family": ["gqa"]}}, 0, "in this selection was checked on idle"),
        ({"backend": replace(MINE, arch="sm90")}, 0, "held to its outcomes on cpu"),
        ({"backend": replace(MINE, declares=("causal", "sinks", "d=96"))}, 2, "declares sinks, d=96, and was never"),
        ({"backend": replace(MINE, warnings=("prebuilt",))}, 0, "mine: prebuilt"),
        ({"changes": {(EMPTY_TOO, "empty-lse"): None, (EMPTY_TOO, "completes"): None}}, 0, "this run has 2"),
    ],
)
def test_a_run_that_proves_less_than_it_seems_to(fields, exit_status, words):
    ruling = rule(**fields)
    assert ruling.exit_status == exit_status
    assert words in " ".join(ruling.refusals + ruling.problems + ruling.notes)


def test_a_missing_lock_is_an_error_even_without_the_comments(cli):
    Path("known.lock").unlink()
    lines = Path("known.toml").read_text().splitlines()
    Path("known.toml").write_text("\n".join(line.partition("#")[0] for line in lines))
    status, text = cli("report", write_run(), "--expectations=known.toml")
    assert status == 2 and "known.lock is missing" in text


def test_own_expectations_replace_the_shipped_ones(cli, monkeypatch):
    Path("shipped").mkdir()
    Path("shipped/all.toml").write_text('[[deviation]]\nbackend = "*"\nclause = "empty-lse"\nreason = "old"\n')
    monkeypatch.setattr(expectations, "SHIPPED", Path("shipped"))
    Path("none.toml").touch()
    built_in = write_run("built-in.jsonl", backend=replace(MINE, entry_point="lib.attend"))
    options = ("--gate", "--expectations=none.toml", "--no-known")
    assert [cli("report", built_in, option).status for option in options] == [0, 1, 1]
    assert cli("report", write_run(), "--gate").status == 1


def test_a_thousand_entries_are_not_each_tried_on_a_thousand_failures(cli, monkeypatch):
    cases = [f"q={q},kv={kv},h=1,d=16,dtype=fp32" for q in range(1, 11) for kv in range(1, 101)]
    entry = '[[deviation]]\nbackend = "mine"\nclause = "output"\ncases = "{0}"\nreason = "{0}"\n'
    Path("many.toml").write_text("".join(map(entry.format, cases)))
    run = write_run(checks={(case, "output"): "fail/nan" for case in cases} | {(PLAIN, "lse"): "pass"})
    tries, matches = [], Selector.matches
    monkeypatch.setattr(Selector, "matches", lambda *pair: tries.append(None) or matches(*pair))
    for command in ("report", "accept", "report"):  # without a lock, and with one
        tries.clear()
        assert cli(command, run, "--expectations=many.toml").status == 0
        assert len(tries) < 50 * len(cases)
    labelled = Gate(Settings(expectations="many.toml")).relabel(results.read(run))
    assert [verdict.known.reason for verdict in labelled.verdicts[:-1]] == cases


def test_the_first_entry_that_covers_a_failure_labels_it():
    entry = '[[deviation]]\nbackend = "mine"\nclause = "empty-lse"\ncases = "{0}"\nreason = "({0})"\n'
    for selectors in permutations(("", "q>kv", EMPTY, "!window")):
        Path("known.toml").write_text("".join(map(entry.format, ("window", *selectors))))
        labelled = Gate(Settings(expectations="known.toml")).relabel(results.read(write_run()))
        assert labelled.verdicts[0].known.reason == f"({selectors[0]})"


def test_junit_and_the_summary_show_what_is_red(cli):
    Path("summary.md").write_text("earlier step\n")
    run = write_run(checks=TODAY | {(PLAIN, "lse"): None})
    assert cli("report", run, "--expectations=known.toml", "--junit=junit.xml", "--summary=summary.md").status == 1
    (suite,) = ElementTree.parse("junit.xml").getroot()
    assert {test.get("name"): [child.tag for child in test] for test in suite} == {
        EMPTY: ["skipped"],
        EMPTY_TOO: [],
        PLAIN: ["failure"],
    }
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert Path("summary.md").read_text().startswith("earlier step\n## attn-conformance: RED")
    assert "when accepted: pass" in Path("summary.md").read_text()
