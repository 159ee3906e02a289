"""The shipped deviations are held to what their libraries were seen to do."""

from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, ROOT, write_run

from attn_conformance.cases import corpus
from attn_conformance.gate import expectations, lock, shipped
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.reports import results
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Element, Outcome, Verdict
from attn_conformance.settings import Settings

FAILED, PASSED, DECLINED, UNSEEN = [case.id for case in corpus.select("smoke") if case.dtype == "bf16"][:4]
SEEN = {(FAILED, "grad"): "fail/nan", (PASSED, "grad"): "pass", (DECLINED, "grad"): "refused"}
ANOTHER_RELEASE = {"backend": replace(BUILT_IN, version="1")}


@pytest.fixture
def one_entry(tmp_path, monkeypatch):
    entry = '[[deviation]]\nbackend = "*"\nclause = "grad"\noutcome = ["fail", "unstable"]\nreason = "broad"\n'
    (tmp_path / "all.toml").write_text(entry)
    monkeypatch.setattr(expectations, "SHIPPED", tmp_path)
    shipped.record([run_of(SEEN, revision=1)])


def run_of(checks, backend=BUILT_IN, **fields):
    return results.read(write_run(checks=checks, backend=backend, **fields))


def status(case, now, **fields):
    return Gate(Settings()).rule(run_of({(case, "grad"): now}, **fields)).exit_status


@pytest.mark.usefixtures("one_entry")
@pytest.mark.parametrize(
    ("case", "now", "fields", "expected"),
    [
        (FAILED, "fail/nan", {}, 0),
        (FAILED, "fail/zeros", {"revision": 1}, 1),
        (PASSED, "fail/nan", {}, 1),
        (PASSED, "fail/unexplained@1.5", {}, 1),
        (PASSED, "unstable", {}, 0),
        (PASSED, "fail/nan", ANOTHER_RELEASE, 0),
        (PASSED, "fail/nan", {"backend": replace(BUILT_IN, arch="sm80")}, 0),
        (DECLINED, "fail/nan", {}, 0),
        (UNSEEN, "fail/nan", {}, 0),
        (UNSEEN, "crash", {}, 1),
    ],
)
def test_a_broad_entry_excuses_only_what_was_seen_where_anything_was(case, now, fields, expected):
    assert status(case, now, **fields) == expected


@pytest.mark.usefixtures("one_entry")
@pytest.mark.parametrize("recorded", ["@3", "@3~0.014"])
@pytest.mark.parametrize(("case", "fields"), [(FAILED, {}), (UNSEEN, {}), (DECLINED, {}), (PASSED, ANOTHER_RELEASE)])
def test_an_entry_excuses_no_error_far_past_those_on_record(recorded, case, fields):
    shipped.record([run_of(SEEN | {(FAILED, "grad"): f"fail/unexplained{recorded}"})])
    assert status(case, "fail/unexplained@5~0.025", **fields) == 0
    assert status(case, "fail/unexplained@400~2", **fields) == 1


@pytest.mark.parametrize("version", ["2.13.0+cpu", "2.12.0"])
def test_pytorchs_slight_gradient_error_does_not_excuse_a_gross_one(version):
    backend = replace(BUILT_IN, name="torch-sdpa-cpu-flash", version=version)
    slight = Verdict(backend.name, "q=40,kv=90,h=71/1,d=64,dtype=bf16", Clause.GRAD, Outcome.FAIL, "unexplained")
    gate = Gate(Settings())
    assert gate.status(replace(slight, ratio=2.5, error=0.02), backend) == Standing.KNOWN
    assert gate.status(replace(slight, ratio=200, error=2), backend) == Standing.NEW


@pytest.mark.parametrize(("d", "standing"), [(192, Standing.KNOWN), (128, Standing.NEW)])
def test_a_fault_whose_values_vary_is_known_where_the_recorded_run_was_lucky(d, standing):
    run = results.read(ROOT / "docs/matrix/flashinfer-0.7.8.jsonl.xz")
    backend, verdicts = next(each for each in run.by_backend() if each[0].name == "flashinfer-paged-fa2")
    passes = (verdict for verdict in verdicts if verdict.clause == "isolation" and verdict.outcome == "pass")
    lucky = next(verdict for verdict in passes if f",d={d}," in verdict.case and "fp8=" in verdict.case)
    unlucky = replace(lucky, outcome=Outcome.FAIL, diagnosis="unowned-storage")
    assert Gate(Settings()).status(unlucky, backend) == standing


@pytest.mark.usefixtures("one_entry")
@pytest.mark.parametrize(("unwritten", "expected"), [("grad", 0), ("lse", 1)])
@pytest.mark.parametrize("now", ["fail/uninitialised", "fail/zeros"])
def test_an_entry_for_unwritten_memory_excuses_whatever_that_memory_holds(unwritten, now, expected):
    shipped.record([run_of(SEEN | {(UNSEEN, unwritten): "fail/uninitialised"})])
    assert [status(case, now) for case in (FAILED, PASSED)] == [expected] * 2
    assert status(PASSED, "crash") == 1


@pytest.mark.usefixtures("one_entry")
def test_a_new_record_replaces_what_it_ran_again_and_keeps_the_rest():
    other = replace(BUILT_IN, name="other")
    shipped.record([run_of(SEEN, other)])
    shipped.record([run_of({(FAILED, "grad"): "pass"})])
    assert [status(case, "fail/nan") for case in (FAILED, PASSED)] == [1, 1]
    assert [status(case, "fail/nan", backend=other) for case in (FAILED, PASSED)] == [0, 1]
    shipped.record([run_of(SEEN), run_of(SEEN | {(PASSED, "grad"): "fail/zeros"})])
    assert [status(PASSED, now) for now in ("fail/zeros", "fail/nan")] == [0, 1]
    assert [each.name for each in lock.read(Path("all.lock"))] == ["mine", "mine", "other"]


def test_a_published_pass_cannot_turn_into_a_failure_that_an_entry_selects():
    run, gate = results.read(ROOT / "docs/matrix/jax-cudnn.jsonl.xz"), Gate(Settings())
    ((backend, verdicts),) = run.by_backend()
    broken = (replace(v, outcome=Outcome.FAIL, diagnosis="nan", ratio=None) for v in verdicts if v.outcome == "pass")
    elsewhere = replace(backend, arch="sm80")
    selected = [verdict for verdict in broken if gate.status(verdict, elsewhere) == Standing.KNOWN]
    assert selected and {gate.status(verdict, backend) for verdict in selected} == {Standing.NEW}


def test_every_published_row_that_has_a_deviation_is_recorded():
    backends = [b for path in ROOT.glob("docs/matrix/*.jsonl.xz") for b in next(results.stream(path)).backends]
    backends = [backend for backend in backends if not backend.absent]
    for path in expectations.SHIPPED.glob("*.toml"):
        entries = [entry for entry in expectations.shipped() if entry.path == path]
        published = {(b.name, b.version, b.arch) for b in backends if any(e.applies_to(b) for e in entries)}
        recorded = {(each.name, each.version, each.arch) for each in lock.read(lock.path_for(path))}
        assert published <= recorded, "run scripts/record_shipped.py on it"


@pytest.mark.parametrize("name", ["flash-attn-2-varlen-paged", "cudnn-paged"])
@pytest.mark.parametrize(
    ("clause", "diagnosis"), [("batch-invariant", "batch-wrong"), ("decode-invariant", "decode-wrong")]
)
def test_a_known_fault_of_the_lse_does_not_excuse_a_wrong_output(name, clause, diagnosis):
    def is_excused(element):
        case = "q=1+9,kv=32+32,h=4/2,d=64,dtype=fp16"
        failure = Verdict(name, case, Clause(clause), Outcome.FAIL, diagnosis=diagnosis, element=element)
        return any(entry.matches_name(name) and entry.covers(failure) for entry in expectations.shipped())

    assert is_excused(Element("lse[seq=0, query=0, head=1]", "1", "2"))
    assert not is_excused(Element("out[seq=0, query=0, head=1, dim=0]", "1", "2"))
    assert not is_excused(None)
