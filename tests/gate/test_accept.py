import os
from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import EMPTY, EMPTY_TOO, MINE, PLAIN, TODAY, write_run

from attn_conformance.cases import corpus, revisions
from attn_conformance.gate import expectations, lock
from attn_conformance.reports import results
from attn_conformance.reports.records import FamilyAims, Reason

KNOWN, LOCK = Path("known.toml"), Path("known.lock")
FIXED = TODAY | {(EMPTY, "empty-lse"): "pass"}
BOTH = TODAY | {(EMPTY_TOO, "empty-lse"): "fail/lse-plus-inf"}


@pytest.fixture
def accept(cli):
    return lambda checks=TODAY, **fields: cli("accept", write_run(checks=checks, **fields), "--expectations", KNOWN)


def files():
    return KNOWN.read_bytes(), LOCK.read_bytes()


def test_failures_with_one_cause_share_an_entry_and_accepting_twice_changes_nothing(accept):
    accept(BOTH)
    before = files()
    (entry,) = expectations.read(KNOWN)
    assert (entry.clauses, entry.diagnoses, entry.known.kind) == (("empty-lse",), ("lse-plus-inf",), "convention")
    assert "0 entries added, 0 removed" in accept(BOTH).text
    assert files() == before


@pytest.mark.parametrize("outcome", ["crash", "timeout", "raised", "unstable", "fail/unexplained"])
def test_whatever_was_accepted_is_green(accept, cli, outcome):
    odd = replace(MINE, name='mine[v2] "é"')
    accept({(case.id, "output"): outcome for case in corpus.select("smoke")}, backend=odd)
    assert cli("report", "run.jsonl", "--expectations", KNOWN, "--strict").status == 0


def test_a_fixed_entry_goes_and_comments_edits_and_line_endings_stay(accept):
    other = '# About the other one.\n[[deviation]]\nbackend = "other"\nclause = "lse"\nreason = "theirs"\n'
    mine = (
        '[[deviation]]  # first\nbackend = "mine"\n# second\nclause = ["empty-lse",  # third\n]\nreason = "see #1"\n\n'
    )
    KNOWN.write_text(mine + other, newline="\r\n")
    assert "0 entries added" in accept().text
    assert expectations.needs_lock(KNOWN.read_text())
    assert "1 removed as fixed" in accept(FIXED).text
    assert [entry.known.reason for entry in expectations.read(KNOWN)] == ["theirs"]
    assert KNOWN.read_text().endswith(f"# first\n# second\n# third\n\n{other}")
    assert KNOWN.read_bytes().count(b"\n") == KNOWN.read_bytes().count(b"\r\n")


def test_a_comment_is_never_taken_from_inside_a_value(accept):
    KNOWN.write_text(
        "format = 1\nlocked = false  # mine\n\n[[deviation]]\n"
        'backend = ["mine", "a # b"]  # why\nclause = "empty-lse"\nreason = """\n# not a comment\n"""\n'
    )
    accept()
    accept(FIXED)
    assert KNOWN.read_text() == "format = 1\nlocked = true  # mine\n\n# why\n"


def test_entries_written_inline_are_refused_and_not_mangled(accept):
    KNOWN.write_text(inline := 'deviation = [{backend = "other", clause = "lse", reason = "theirs"}]\n')
    assert "cannot update this file" in accept().text
    assert KNOWN.read_text() == inline and not LOCK.exists()


def test_a_narrow_run_keeps_what_it_did_not_cover(accept, cli):
    accept(BOTH)
    accept({check: now for check, now in FIXED.items() if check[0] == EMPTY}, filters={"case": [EMPTY]})
    accept({(PLAIN, "output"): "pass"}, filters={"clause": ["output"]})
    now = BOTH | {(EMPTY, "empty-lse"): "pass"}
    assert cli("report", write_run(checks=now), "--expectations", KNOWN, "--strict").status == 0
    assert cli("report", write_run(checks=now | {(PLAIN, "lse"): None}), "--expectations", KNOWN).status == 1


def test_an_entry_stays_while_another_architecture_needs_it(accept):
    accept()
    accept(backend=replace(MINE, arch="sm90"))
    assert "0 removed" in accept(FIXED).text
    assert "1 removed" in accept(FIXED, backend=replace(MINE, arch="sm90")).text


def test_an_entry_for_older_versions_stays(accept):
    KNOWN.write_text('[[deviation]]\nbackend = "mine"\nclause = "empty-lse"\nversions = "<2"\nreason = "old"\n')
    accept()
    accept(FIXED, backend=replace(MINE, version="2.0"))
    assert len(expectations.read(KNOWN)) == 1


def test_lost_coverage_and_a_renamed_kernel_can_be_accepted_and_are_pointed_out(accept, cli):
    accept()
    assert "1 check that had a verdict" in accept(TODAY | {(PLAIN, "lse"): None}).text
    assert cli("report", "run.jsonl", "--expectations", KNOWN).status == 0
    assert "mine is dropped from the lock" in accept(backend=replace(MINE, name="renamed")).text
    assert [locked.name for locked in lock.read(LOCK)] == ["renamed"]


def test_the_revision_moves_once_every_surviving_case_is_accepted_again(accept, monkeypatch):
    first, second, retired = (case.id for case in list(corpus.select("smoke"))[:3])
    accept({(case, "output"): "pass" for case in (first, second, retired)})
    survivors = {lock.case_key(case): case for case in (first, second)}
    monkeypatch.setattr(lock, "corpus_by_key", lambda: survivors)
    monkeypatch.setattr(revisions, "REVISION", revisions.REVISION + 1)
    assert "stays at revision" in accept({(first, "output"): "pass"}).text
    accept({(case, "output"): "pass" for case in (first, second)})
    (locked,) = lock.read(LOCK)
    assert (locked.revision, locked.cases.keys()) == (revisions.REVISION, survivors.keys())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"closed": False}, "is partial"),
        ({"shard": (1, 2)}, "shard 2/2 is missing"),
        ({"command": "fuzz"}, "random cases"),
        ({"revision": 999}, "revision 999"),
        ({"checks": TODAY | {(PLAIN, "completes"): "error"}}, "has errors"),
        ({"checks": dict.fromkeys(TODAY, "unsupported")}, "checked nothing"),
    ],
)
def test_a_run_that_cannot_be_accepted_changes_nothing(accept, fields, words):
    accept()
    before = files()
    status, text = accept(**fields)
    assert status == 2 and words in text
    assert files() == before


def test_a_full_disk_leaves_both_files_as_they_were(accept, monkeypatch):
    accept()
    before, syncs = files(), []

    def second_fails(descriptor):
        syncs.append(descriptor)
        if len(syncs) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", second_fails)
    status, text = accept(FIXED)
    assert status == 2 and "No space left" in text
    assert files() == before
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("found_by", ["standard", "gate"])
def test_gate_clears_a_read_past_an_index_tensor_only_from_a_lock_of_its_own(cli, accept, found_by):
    backend = replace(MINE, aims=(FamilyAims("ordinary", 1, 1),))
    accept(TODAY | {(PLAIN, "bounds"): "fail/reads-past-kv-lens"}, backend=backend, profile=found_by)
    run = results.read(write_run(checks=TODAY | {(PLAIN, "bounds"): "pass"}, backend=backend, profile="gate"))
    verdicts = [replace(v, reason=Reason.WHOLE_WORDS) if v.clause == "bounds" else v for v in run.verdicts]
    results.write(Path("gate.jsonl"), replace(run, verdicts=verdicts))
    stands = found_by == "standard"
    assert cli("report", "gate.jsonl", "--expectations", KNOWN, "--strict", "--out=page").status == (not stands)
    cli("accept", "gate.jsonl", "--expectations", KNOWN)
    assert ("reads-past-kv-lens" in LOCK.read_text()) == stands
