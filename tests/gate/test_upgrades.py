"""What a newer suite excuses under an older lock, and what stays red."""

from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, EMPTY, MINE, PLAIN, TODAY, write_run

from attn_conformance.cases import corpus, revisions
from attn_conformance.gate.ruling import Gate, Status
from attn_conformance.reports import results
from attn_conformance.reports.records import Element
from attn_conformance.settings import Settings

IN_CORPUS, CUSTOM = next(iter(corpus.select("smoke"))).id, f"{PLAIN},seed=77"
ODD, ODD_BACKWARD, REPEAT = f"{PLAIN},seed=1", f"{PLAIN},seed=2", f"{PLAIN},reuse=repeat"
BEFORE = TODAY | {
    (ODD, "completes"): "refused",
    (ODD_BACKWARD, "grad"): "refused",
    (ODD_BACKWARD, "completes"): "pass",
    (REPEAT, "isolation"): "pass",
    (PLAIN, "isolation"): "pass",
}
LATER = revisions.REVISION + 1


@pytest.fixture
def rule(cli, monkeypatch):
    def call(changed, changes, backend=MINE, revision=LATER, element=None):
        if not Path("known.lock").exists():
            assert cli("accept", write_run(checks=BEFORE, backend=backend), "--expectations=known.toml").status == 0
        monkeypatch.setitem(revisions.REVISIONS, LATER, changed)
        run = results.read(write_run(checks=BEFORE | changes, backend=backend, revision=revision))
        run.verdicts = [replace(verdict, element=element) for verdict in run.verdicts]
        return Gate(Settings(expectations="known.toml", strict=True)).rule(run)

    return call


@pytest.mark.parametrize(
    ("check", "now", "excused_by"),
    [
        ((IN_CORPUS, "output"), "fail/nan", "corpus"),
        ((IN_CORPUS, "completes"), "error", "corpus"),
        ((CUSTOM, "output"), "fail/nan", ""),
        ((PLAIN, "output"), "fail/unexplained@1.5", "budget element-budget"),
        ((PLAIN, "output"), "unstable@1.5", "budget element-budget"),
        ((PLAIN, "mask"), "fail/unexplained@1.5", "budget element-budget"),
        ((PLAIN, "output"), "fail/unexplained@30", "element-budget"),
        ((PLAIN, "lse"), None, "budget"),
        ((EMPTY, "empty-lse"), "pass", "budget"),
        ((EMPTY, "empty-lse"), "fail/lse-finite", "diagnoses"),
        ((EMPTY, "empty-lse"), "fail/nan", ""),
        ((ODD, "completes"), "raised", "refusals"),
        ((ODD, "completes"), "error", "refusals"),
        ((ODD_BACKWARD, "completes"), "raised", "refusals"),
        ((ODD, "completes"), "crash", ""),
        ((PLAIN, "completes"), "raised", ""),
        ((REPEAT, "isolation"), "fail/stale-state", "repeats"),
        ((PLAIN, "isolation"), "fail/stale-state", ""),
        ((PLAIN, "bounds"), "fail/writes-past-lse", "spot-checks"),
        ((PLAIN, "stream"), "crash", "spot-checks"),
        ((PLAIN, "output"), "fail/nan", ""),
        ((PLAIN, "grad"), "fail/nan", ""),
        ((PLAIN, "completes"), "crash", ""),
        ((PLAIN, "lse"), "unsupported", ""),
    ],
)
def test_a_later_revision_excuses_only_what_it_changed(rule, check, now, excused_by):
    words = {word for changed in revisions.REVISIONS.values() for word in changed}
    rulings = {word: rule((word,), {check: now}) for word in words}
    assert {word for word, ruling in rulings.items() if not ruling.exit_status} == set(excused_by.split())
    assert all(rulings[word].verdicts[Status.PENDING] for word in excused_by.split())


@pytest.mark.parametrize(
    ("check", "now", "status"),
    [((PLAIN, "grad"), "fail/nan", 0), ((PLAIN, "lse"), "unsupported", 0), ((PLAIN, "lse"), "refused", 1)],
)
def test_a_change_to_the_adapters_excuses_what_they_now_take_or_decline(rule, check, now, status):
    assert rule(("adapters",), {check: now}, BUILT_IN).exit_status == status
    assert rule(("corpus",), {check: now}, BUILT_IN).exit_status == 1


@pytest.mark.parametrize(("where", "status"), [("dk[seq=0]", 0), ("out[seq=0]", 1)])
def test_a_race_in_the_forward_pass_was_always_caught(rule, where, status):
    raced = {(REPEAT, "isolation"): "fail/stale-state"}
    assert rule(("repeats",), raced, element=Element(where, "1", "2")).exit_status == status


def test_results_of_the_lock_s_own_revision_are_excused_nothing(rule):
    worse = {(IN_CORPUS, "output"): "fail/nan"}
    assert [rule(("corpus",), worse, revision=revision).exit_status for revision in (LATER, LATER - 1)] == [0, 1]


@pytest.mark.parametrize(("added_at", "status"), [(LATER, 0), (revisions.REVISION, 1)])
def test_a_built_in_backend_newer_than_the_lock_is_pending(cli, monkeypatch, added_at, status):
    assert cli("accept", write_run(backend=BUILT_IN), "--expectations=known.toml").status == 0
    monkeypatch.setitem(revisions.ADDED_BACKENDS, "newcomer", added_at)
    run = results.read(write_run(backend=replace(BUILT_IN, name="newcomer")))
    assert Gate(Settings(expectations="known.toml")).rule(run).exit_status == status
