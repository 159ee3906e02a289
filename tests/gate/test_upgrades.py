"""What an older lock leaves pending, beyond the single checks of test_one_comparison.py."""

from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, MINE, PLAIN, TODAY, write_run

from attn_conformance.cases import corpus
from attn_conformance.cases.revisions import REVISION
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.settings import Settings

IN_CORPUS = next(iter(corpus.select("smoke"))).id


def exit_statuses(run):
    """Without and with --strict."""
    gates = (Gate(Settings(expectations="known.toml", strict=strict)) for strict in (False, True))
    return [gate.rule(results.read(run)).exit_status for gate in gates]


@pytest.mark.parametrize(
    ("case", "revision", "expected"),
    [(IN_CORPUS, REVISION + 1, [0, 1]), (IN_CORPUS, REVISION, [1, 1]), (f"{PLAIN},seed=77", REVISION + 1, [1, 1])],
)
def test_only_a_case_that_a_newer_suite_chose_is_pending(cli, case, revision, expected):
    cli("accept", write_run(), "--expectations=known.toml")
    assert exit_statuses(write_run(checks=TODAY | {(case, "output"): "fail/nan"}, revision=revision)) == expected


@pytest.mark.parametrize(
    ("backend", "revision", "expected"),
    [(BUILT_IN, REVISION + 1, [0, 1]), (BUILT_IN, REVISION, [1, 1]), (MINE, REVISION + 1, [1, 1])],
)
def test_only_a_built_in_backend_can_have_come_with_a_newer_suite(cli, backend, revision, expected):
    cli("accept", write_run(backend=BUILT_IN), "--expectations=known.toml")
    assert exit_statuses(write_run(backend=replace(backend, name="newcomer"), revision=revision)) == expected


def test_a_case_that_the_corpus_has_retired_is_no_loss(cli):
    cli("accept", write_run(), "--expectations=known.toml")
    text = Path("known.lock").read_text().replace("cases = 3", "cases = 4")
    Path("known.lock").write_text(text.replace('" = """\n', '" = """\nretired2 ', 1))
    assert exit_statuses(write_run(revision=REVISION + 1)) == [0, 0]
    cli("accept", write_run(), "--expectations=known.toml")
    assert "retired2" not in Path("known.lock").read_text()


def test_accept_says_when_it_lets_an_error_grow(cli):
    for error, said in (("0.03", False), ("0.04", False), ("0.9", True)):
        run = write_run(checks=TODAY | {(PLAIN, "output"): f"fail/unexplained~{error}"})
        assert ("a far larger error in 1 check" in cli("accept", run, "--expectations=known.toml").text) == said
        assert f'"output share {error}"' in Path("known.lock").read_text()
