"""A run does not answer "yes" for what it could not judge, or for a model whose own calls go wrong."""

from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, EMPTY, PLAIN, TODAY, write_run

from attn_conformance.gate import expectations
from attn_conformance.reports import results
from attn_conformance.reports.records import ModelInfo

BLUNT = f"{PLAIN},logits=1000"


def test_blunt_checks_are_counted_and_shown(cli):
    run = write_run(checks={(PLAIN, "output"): "pass", (BLUNT, "output"): "unjudged", (BLUNT, "completes"): "pass"})
    status, text = cli("report", run, "--gate", "--junit=junit.xml")
    assert status == 0 and "too blunt to judge: output (1)" in text
    assert text.endswith("GREEN: 2 cases judged, but for 1 check too blunt to judge\n")
    assert "not judged on output" in Path("junit.xml").read_text()
    assert ",output,pass,0,0,0,0,0,1,0,0,1" in Path("attn-results/matrix.csv").read_text()


@pytest.mark.parametrize("clause", ["output", "lse", "grad", "merge"])
def test_a_clause_with_only_blunt_checks_leaves_the_run_without_a_verdict(cli, clause):
    run = write_run(checks={(BLUNT, clause): "unjudged", (PLAIN, clause): "unsupported", (BLUNT, "completes"): "pass"})
    status, text = cli("report", run, "--gate")
    assert status == 2 and f"mine was not judged on `{clause}` in any case" in text and "NO VERDICT" in text


def test_a_failure_is_red_whatever_else_was_blunt(cli):
    assert cli("report", write_run(checks=TODAY | {(BLUNT, "merge"): "unjudged"}), "--gate").status == 1


def model_run(family, clause, outcome):
    model = ModelInfo("Tiny", tp=1, batch=1, context=9, dtypes=("fp32",), layers=())
    checks = {(PLAIN, "completes"): "pass", (EMPTY, clause): outcome}
    run = results.read(write_run(checks=checks, backend=BUILT_IN, model=model, filters={"model": ["Tiny"]}))
    run.verdicts = [replace(v, family=family if v.case == EMPTY else "full/prefill") for v in run.verdicts]
    results.write(Path("run.jsonl"), run)
    return "run.jsonl"


@pytest.mark.parametrize(
    ("family", "clause", "outcome", "kind", "expected"),
    [
        ("sliding/prefill", "mask", "fail/unexplained", "bug", 1),
        ("full/decode", "isolation", "fail/unowned-storage", "undocumented", 1),
        ("full/decode", "empty-output", "fail/nan", "bug", 1),
        ("full/training", "grad", "fail/nan", "convention", 1),
        ("full/decode", "completes", "crash", "bug", 1),
        ("full/decode", "completes", "raised", "convention", 1),
        ("full/merge", "empty-lse", "fail/lse-plus-inf", "convention", 0),
        ("full/training", "lse-grad", "fail/lse-grad-dropped", "convention", 0),
        ("full/decode", "bounds", "fail/overrun", "bug", 0),
        ("full/edges", "output", "fail/nan", "bug", 0),
    ],
)
def test_a_shipped_deviation_does_not_make_a_kernel_right_for_a_model(
    cli, monkeypatch, tmp_path, family, clause, outcome, kind, expected
):
    entry = f'[[deviation]]\nbackend = "*"\nclause = "{clause}"\nkind = "{kind}"\nreason = "as ever"\n'
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped/all.toml").write_text(entry)
    monkeypatch.setattr(expectations, "SHIPPED", tmp_path / "shipped")
    status, text = cli("report", model_run(family, clause, outcome), "--gate")
    assert status == expected and "as ever" in text
    assert ("RED: 1 fault in the model's calls" in text) == bool(expected)
    assert cli("accept", "run.jsonl", "--expectations=own.toml").status == 0
    assert cli("report", "run.jsonl", "--expectations=own.toml").status == 0


def test_nor_does_an_older_lock_that_never_saw_the_model(cli):
    cli("accept", write_run(checks={(PLAIN, "completes"): "pass"}, backend=BUILT_IN), "--expectations=own.toml")
    Path("own.lock").write_text(Path("own.lock").read_text().replace("revision = ", "revision = 2 #"))
    runs = (model_run(family, "output", "fail/nan") for family in ("full/decode", "full/edges"))
    assert [cli("report", run, "--expectations=own.toml").status for run in runs] == [1, 0]
