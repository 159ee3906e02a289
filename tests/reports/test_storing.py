"""scripts/store_results.py, in a folder of its own."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from attn_conformance.gate import shipped
from attn_conformance.reports import results
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import BackendInfo, Closing, Header, Outcome, Verdict

SCRIPT = Path(__file__).parents[2] / "scripts/store_results.py"
STORED = Path("docs/matrix/rows.jsonl.xz")
CASE = "q=1,kv=1,h=2,d=64,dtype=fp16"
NOON = "2027-01-01T12:00:00Z"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shipped, "record", lambda runs: [])
    STORED.parent.mkdir(parents=True)

    def store(name, ratio, message="", **differences):
        header = Header("1", 4, NOON, (BackendInfo(name, "library"),), profile="gate", cases=1)
        verdicts = [Verdict(name, CASE, Clause.OUTPUT, Outcome.PASS, ratio=ratio, message=message)]
        results.write(Path("run.jsonl"), results.Run(replace(header, **differences), verdicts, Closing(NOON, 1), None))
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "rows", "run.jsonl"])
        runpy.run_path(str(SCRIPT))

    return store


def stored_ratios():
    return {verdict.backend: verdict.ratio for verdict in results.read(STORED).verdicts}


def test_rows_share_a_file_and_each_replaces_only_itself(store):
    store("a", 0.1)
    store("b", 0.2)
    store("a", 0.3)
    assert stored_ratios() == {"a": 0.3, "b": 0.2}


@pytest.mark.parametrize("differences", [{"profile": "standard"}, {"started": "2027-01-02T12:00:00Z"}])
def test_a_row_of_another_occasion_is_refused_and_nothing_is_lost(store, differences):
    store("a", 0.1)
    with pytest.raises(SystemExit):
        store("b", 0.2, **differences)
    assert stored_ratios() == {"a": 0.1}


def test_no_local_folder_is_published(store):
    store("a", 0.1, "nvcc -I/home/me/include -c /home/me/a.cu; see https://example.org/a/b")
    assert results.read(STORED).verdicts[0].message == "nvcc -Iinclude -c a.cu; see https://example.org/a/b"
