"""The exit statuses of `report` and `diff`."""

from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import EMPTY, EMPTY_TOO, MINE, PLAIN, TODAY, write_run


def shard(index, **fields):
    checks = {check: now for check, now in TODAY.items() if (check[0] == PLAIN) == (index == 2)}
    return write_run(f"{index}.jsonl", checks, shard=(index, 2), **fields)


@pytest.mark.parametrize("gate", [(), ("--expectations=known.toml",)])
def test_report_needs_every_shard_whole_and_of_one_commit(cli, gate):
    assert cli("accept", shard(1), shard(2), "--expectations=known.toml").status == 0
    assert cli("report", shard(1), shard(2), *gate).status == 0
    status, text = cli("report", shard(1), *gate)
    assert status == 2 and "shard 2/2 is missing" in text
    assert cli("report", shard(1), shard(2, closed=False), *gate).status == 2
    assert cli("report", shard(1), shard(2, backend=replace(MINE, commit="abc")), *gate).status == 2


def test_report_rules_only_when_asked(cli):
    assert [cli("report", write_run(), *gate).status for gate in ((), ["--gate"])] == [0, 1]
    status, text = cli("report", write_run(closed=False), "--out=page")
    assert status == 0 and "is partial" in text and Path("page/index.html").exists()
    assert cli("report", "run.jsonl", "--gate").status == 2


@pytest.mark.parametrize(
    ("changes", "fields", "status", "words"),
    [
        ({}, {}, 0, "0 regressions, 0 fixes."),
        ({(EMPTY, "empty-lse"): "pass"}, {}, 0, "1 fix"),
        ({(EMPTY, "empty-lse"): None}, {}, 0, "1 fix"),
        ({(EMPTY, "empty-lse"): "fail/nan"}, {}, 1, "1 fault that looks different"),
        ({(PLAIN, "output"): "fail/nan"}, {}, 1, "1 regression"),
        ({(EMPTY_TOO, "grad"): "fail/nan"}, {}, 1, "1 regression"),  # the right gradients had no verdict
        ({(f"{PLAIN},seed=1", "grad"): "fail/nan"}, {}, 0, "1 fault on cases not run before"),
        ({}, {"backend": replace(MINE, precision="scores16")}, 1, "wider budget, for precision=scores16"),
        ({(PLAIN, "lse"): "unsupported"}, {}, 1, "1 loss of coverage"),
        ({(PLAIN, "lse"): None}, {}, 1, "1 loss of coverage"),
        ({(PLAIN, "lse"): None}, {"closed": False}, 2, "new.jsonl is partial"),
        ({}, {"backend": replace(MINE, name="other")}, 2, "no backend in common"),
    ],
)
def test_diff(cli, changes, fields, status, words):
    said = cli("diff", write_run("old.jsonl"), write_run("new.jsonl", TODAY | changes, **fields))
    assert said.status == status and words in said.text


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ({"filters": {"clause": ["output"]}}, {}, 0),
        ({"filters": {"clause": ["output", "grad"]}}, {"filters": {"clause": ["output", "grad"]}}, 1),
        ({"closed": False}, {}, 2),
    ],
)
def test_diff_on_a_failing_case_of_which_the_old_run_has_no_verdict(cli, old, new, status):
    before = {(PLAIN, "output"): "pass"}
    after = before | {(EMPTY, "grad"): "fail/nan"}
    assert cli("diff", write_run("old.jsonl", before, **old), write_run("new.jsonl", after, **new)).status == status
