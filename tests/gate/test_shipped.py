"""The shipped deviations are held to what their libraries were seen to do."""

import lzma
from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, PLAIN, ROOT, write_run

from attn_conformance.cases import corpus
from attn_conformance.gate import expectations, shipped
from attn_conformance.gate.ruling import Gate, Status
from attn_conformance.reports import results
from attn_conformance.reports.records import Outcome
from attn_conformance.settings import Settings

FAILED, PASSED, DECLINED, UNSEEN = (case.id for case in list(corpus.select("smoke"))[:4])
SEEN = {(FAILED, "grad"): "fail/nan", (PASSED, "grad"): "pass", (DECLINED, "grad"): "refused", (PLAIN, "grad"): "pass"}


@pytest.fixture
def one_entry(tmp_path, monkeypatch):
    entry = '[[deviation]]\nbackend = "*"\nclause = "grad"\noutcome = ["fail", "unstable"]\nreason = "broad"\n'
    (tmp_path / "all.toml").write_text(entry)
    (tmp_path / "seen.xz").write_bytes(lzma.compress(b""))
    monkeypatch.setattr(expectations, "SHIPPED", tmp_path)
    monkeypatch.setattr(one_entry, "PATH", tmp_path / "seen.xz")
    shipped.record([run_of(SEEN, revision=1)])


def run_of(checks, backend=BUILT_IN, **fields):
    return results.read(write_run(checks=checks, backend=backend, **fields))


def status(case, now, **fields):
    return Gate(Settings()).rule(run_of({(case, "grad"): now}, **fields)).exit_status


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("case", "now", "fields", "expected"),
    [
        (FAILED, "fail/nan", {}, 0),
        (FAILED, "fail/zeros", {"revision": 1}, 1),
        (PASSED, "fail/nan", {}, 1),
        (PASSED, "fail/unexplained@30", {}, 1),
        (PASSED, "fail/unexplained@1.5", {"revision": 1}, 1),
        (PASSED, "fail/unexplained@1.5", {}, 0),
        (PASSED, "unstable", {}, 0),
        (PASSED, "fail/nan", {"backend": replace(BUILT_IN, version="1")}, 0),
        (PASSED, "fail/nan", {"backend": replace(BUILT_IN, arch="sm80")}, 0),
        (DECLINED, "fail/nan", {}, 0),
        (UNSEEN, "fail/nan", {}, 0),
        (PLAIN, "fail/nan", {}, 0),
        (UNSEEN, "crash", {}, 1),
    ],
)
def test_a_broad_entry_excuses_only_what_was_seen_where_anything_was(case, now, fields, expected):
    assert status(case, now, **fields) == expected


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(("unwritten", "expected"), [("grad", 0), ("lse", 1)])
@pytest.mark.parametrize("now", ["fail/uninitialised", "fail/zeros"])
def test_an_entry_for_unwritten_memory_excuses_whatever_that_memory_holds(unwritten, now, expected):
    shipped.record([run_of(SEEN | {(UNSEEN, unwritten): "fail/uninitialised"})])
    assert [status(case, now) for case in (FAILED, PASSED)] == [expected] * 2
    assert status(PASSED, "crash") == 1


@pytest.mark.usefixtures("shipped")
def test_a_new_record_replaces_what_it_ran_again_and_keeps_the_rest():
    other = replace(BUILT_IN, name="other")
    shipped.record([run_of(SEEN, other)])
    shipped.record([run_of({(FAILED, "grad"): "pass"})])
    assert [status(case, "fail/nan") for case in (FAILED, PASSED)] == [1, 1]
    assert [status(case, "fail/nan", backend=other) for case in (FAILED, PASSED)] == [0, 1]
    shipped.record([run_of(SEEN), run_of(SEEN | {(PASSED, "grad"): "fail/zeros"})])
    assert [status(PASSED, now) for now in ("fail/zeros", "fail/nan")] == [0, 1]
    assert lzma.decompress(Path("seen.xz").read_bytes()).count(b"\n") == 2


def test_a_published_pass_cannot_turn_into_a_failure_that_an_entry_selects():
    run, gate = results.read(ROOT / "docs/matrix/jax-cudnn.jsonl.xz"), Gate(Settings())
    ((backend, verdicts),) = run.by_backend()
    broken = (replace(v, outcome=Outcome.FAIL, diagnosis="nan", ratio=None) for v in verdicts if v.outcome == "pass")
    elsewhere = replace(backend, arch="sm80")
    selected = [verdict for verdict in broken if gate.status(verdict, elsewhere) == Status.KNOWN]
    assert selected and {gate.status(verdict, backend) for verdict in selected} == {Status.NEW}


def test_every_published_row_is_recorded():
    for path in (ROOT / "docs/matrix").glob("*.jsonl.xz"):
        for backend in next(results.stream(path)).backends:
            assert backend.absent or shipped.sightings(backend, FAILED), "run scripts/record_seen.py on it"
