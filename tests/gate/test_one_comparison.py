"""The gate, the shipped deviations, `diff` and the page give one answer to "did this check get worse?"."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, PLAIN, write_run

from attn_conformance.cases import corpus
from attn_conformance.cases.revisions import REVISION
from attn_conformance.gate import expectations, shipped
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.reports.changes import SORTS
from attn_conformance.reports.export import write_report
from attn_conformance.settings import Settings

CASE = "q=24,kv=24,h=2,d=128,dtype=bf16"
NEWER = replace(BUILT_IN, version="1")
SAME, OLDER = REVISION, REVISION - 1
# What the gate calls a check that `diff` and the page list under each heading, and whether that is red.
STATUS = {
    None: (None, False),
    "Fix": ("fixed", False),
    "Found by a newer suite": ("pending", False),
    "Regression": ("new", True),
    "Failed before, far worse now": ("new", True),
    "Failed before, in another way": ("new", True),
    "Declined before, fails now": ("new", True),
    "No longer judged": ("lost", True),
}
TABLE = [
    # The clause, what it gave before and now, the baseline's revision, and the heading.
    ("grad", "pass", "pass", SAME, None),
    ("grad", "pass", "fail/unexplained~0.03", SAME, "Regression"),
    ("grad", "pass", "fail/unexplained~0.03", OLDER, "Regression"),
    ("grad", "pass", "fail/unexplained@1.5", 1, "Regression"),
    ("grad", "pass", "unstable", SAME, "Regression"),
    ("grad", "pass", "error", SAME, "Regression"),
    ("grad", None, "fail/nan", SAME, "Regression"),
    ("grad", None, "fail/nan", OLDER, "Found by a newer suite"),
    ("grad", "unjudged", "fail/nan", SAME, "Regression"),
    ("grad", "unsupported", "fail/nan", SAME, "Declined before, fails now"),
    ("grad", "refused", "fail/nan", OLDER, "Declined before, fails now"),
    ("grad", "unsupported", "pass", SAME, None),
    ("grad", "unsupported", "refused", SAME, None),
    ("grad", "fail/nan", "fail/nan", SAME, None),
    ("grad", "fail/nan", "pass", SAME, "Fix"),
    ("grad", "fail/nan", "pass", OLDER, "Fix"),
    ("grad", "fail/nan", "unjudged", SAME, "Fix"),
    ("grad", "unstable", "pass", SAME, None),
    ("grad", "unstable", "fail/nan", SAME, "Failed before, in another way"),
    ("grad", "fail/unexplained", "fail/zeros", SAME, "Failed before, in another way"),
    ("grad", "fail/unexplained", "fail/zeros", OLDER, "Found by a newer suite"),
    ("grad", "fail/unexplained", "fail/nan", OLDER, "Failed before, in another way"),
    ("grad", "fail/unexplained~0.03", "fail/unexplained~0.06", SAME, None),
    ("grad", "fail/unexplained~0.03", "fail/unexplained~0.001", SAME, None),
    ("grad", "fail/unexplained~0.03", "fail/unexplained~0.15", SAME, "Failed before, far worse now"),
    ("grad", "fail/unexplained~0.03", "fail/unexplained~1.4", OLDER, "Failed before, far worse now"),
    ("grad", "fail/unexplained~0.03", "fail/zeros~1", OLDER, "Failed before, far worse now"),
    ("grad", "fail/unexplained~0.6", "fail/unexplained~50", SAME, "Failed before, far worse now"),
    ("grad", "fail/unexplained~1.4", "fail/unexplained~900", SAME, None),
    ("grad", "fail/unexplained@3", "fail/unexplained@9~0.05", OLDER, None),
    ("grad", "fail/unexplained@3", "fail/unexplained@300~2", OLDER, "Failed before, far worse now"),
    ("grad", "pass", "unsupported", SAME, "No longer judged"),
    ("grad", "pass", "refused", OLDER, "No longer judged"),
    ("grad", "fail/nan", "unsupported", SAME, "No longer judged"),
    ("grad", "pass", "unjudged", SAME, "No longer judged"),
    ("grad", "pass", None, SAME, "No longer judged"),
    ("grad", "pass", "unjudged", OLDER, None),
    ("bounds", "pass", None, SAME, None),
    ("bounds", "pass", "fail/overrun", SAME, "Regression"),
    ("bounds", None, "fail/overrun", OLDER, "Found by a newer suite"),
    ("deterministic", "fail/forward-varies", "pass", SAME, None),
    ("deterministic", "pass", "fail/forward-varies", SAME, "Regression"),
]


def test_a_gross_failure_of_a_property_that_is_not_claimed_can_be_accepted(cli):
    checks = {(PLAIN, "output"): "pass", (PLAIN, "deterministic"): "fail/forward-varies~2"}
    assert cli("report", write_run(checks=checks), "--gate").status == 1
    assert cli("accept", "run.jsonl", "--expectations=known.toml").status == 0
    for now in ("fail/forward-varies~1", "fail/forward-varies~1e6", "varies", "pass"):
        run = results.read(write_run(checks=checks | {(PLAIN, "deterministic"): now}))
        assert Gate(Settings(expectations="known.toml")).rule(run).exit_status == 0


def run_of(name, clause, given, backend, revision):
    checks = {(PLAIN, clause): "pass", (CASE, "completes"): "pass", (CASE, clause): given}
    backend = replace(backend, claims=("deterministic",))
    return results.read(write_run(name, checks, backend=backend, revision=revision))


def lock_at(run, cli):
    """As the suite of the run's own revision would have written it."""
    results.write(Path("now.jsonl"), replace(run, header=replace(run.header, revision=REVISION)))
    assert cli("accept", "now.jsonl", "--expectations=known.toml").status == 0
    text = Path("known.lock").read_text()
    Path("known.lock").write_text(text.replace(f"revision = {REVISION}", f"revision = {run.header.revision}"))


@pytest.mark.parametrize(("clause", "before", "now", "revision", "heading"), TABLE)
def test_the_gate_diff_and_the_page_agree(cli, clause, before, now, revision, heading):
    old = run_of("old.jsonl", clause, before, BUILT_IN, revision)
    new = run_of("new.jsonl", clause, now, NEWER, REVISION)
    status, is_red = STATUS[heading]

    lock_at(old, cli)
    ruling = Gate(Settings(expectations="known.toml")).rule(new)
    assert {name for name, found in ruling.verdicts.items() if found} - {"fine", "known"} == {status} - {None}
    assert ruling.exit_status == is_red
    assert Gate(Settings(expectations="known.toml", strict=True)).rule(new).exit_status == (heading is not None)

    said = cli("diff", "old.jsonl", "new.jsonl")
    assert [sort.heading for sort in SORTS if f"{sort.heading}: mine" in said.text] == [*filter(None, [heading])]
    assert said.status == is_red

    write_report([old, new], Path("page"), tables=False)
    shown = re.findall(r'<div class="shift">\s*<b[^>]*>([^<]*)</b>', Path("page/index.html").read_text())
    assert shown == [*filter(None, [heading])]


@pytest.mark.parametrize(
    ("clause", "before", "now", "revision", "heading"),
    [row for row in TABLE if row[0] == "grad" and str(row[2]).startswith("fail") and "Declined" not in str(row[4])],
)
def test_so_do_the_shipped_deviations(monkeypatch, tmp_path, clause, before, now, revision, heading):
    (tmp_path / "all.toml").write_text('[[deviation]]\nbackend = "*"\nclause = "grad"\nreason = "broad"\n')
    monkeypatch.setattr(expectations, "SHIPPED", tmp_path)
    assert CASE in {case.id for case in corpus.select("standard")}
    shipped.record([run_of("old.jsonl", clause, before, BUILT_IN, revision)])
    assert Gate(Settings()).rule(run_of("new.jsonl", clause, now, BUILT_IN, REVISION)).exit_status == STATUS[heading][1]
