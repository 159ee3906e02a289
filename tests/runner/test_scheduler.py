"""Running ahead, and judging in other processes, must change nothing that is recorded."""

import pytest

from attn_conformance import Case
from attn_conformance.gate.ruling import Gate
from attn_conformance.runner import pool, scheduler
from attn_conformance.runner.session import Session
from attn_conformance.settings import Settings

SHAPES = ["q=9,kv=9", "q=6,kv=8,causal=br", "q=4,kv=8", "q=3,kv=8,causal=br", "q=7,kv=9,causal=br", "q=5,kv=8,sinks"]
CASES = {Case.parse(f"{shape},h=2,d=16,dtype=fp32"): "custom" for shape in SHAPES}
FAULTY = "if q.shape[1] == 4: os.abort()\nreturn right(q, k, v, scale=scale)"


def verdicts(kernel, announced, judged=CASES, before=lambda backends: None):
    with pool.Pool([kernel], 60) as backends:
        before(backends)
        session = Session(backends, Gate(Settings()))
        session.announce(announced)
        return [verdict for case in judged for verdict in session.judge(case, "custom")] + session.scripts()


@pytest.mark.parametrize("judges", [0, 2])
def test_verdicts_and_evidence_are_those_of_one_case_at_a_time(write_kernel, monkeypatch, judges):
    kernel = write_kernel(FAULTY)
    in_turn = verdicts(kernel, {})
    assert {bool(v.script) for v in in_turn if v.outcome == "fail"} == {True, False}
    monkeypatch.setattr(pool, "JUDGES", judges)
    assert verdicts(kernel, CASES) == in_turn


def test_a_judging_process_spares_the_runner_the_reference(write_kernel, monkeypatch):
    monkeypatch.setattr(pool, "JUDGES", 1)
    monkeypatch.delattr(scheduler, "judge_all")
    found = verdicts(write_kernel("return right(q, k, v, scale=scale, causal=causal)"), CASES)
    assert {v.outcome for v in found if v.clause == "output"} == {"pass", "unsupported"}


def test_a_judging_process_that_fails_is_done_without(write_kernel, monkeypatch):
    def spoil(backends):
        backends.judges[0].launcher.source = "no_such_module"

    kernel = write_kernel(FAULTY)
    monkeypatch.setattr(pool, "JUDGES", 1)
    assert verdicts(kernel, CASES, before=spoil) == verdicts(kernel, {})


def test_announced_cases_may_be_skipped_or_come_out_of_order(write_kernel, monkeypatch):
    monkeypatch.setattr(scheduler, "_CASES_PER_WORKER", 2)
    kernel, judged = write_kernel(FAULTY), [[*CASES][n] for n in (4, 0, 5)]
    assert verdicts(kernel, CASES, judged) == verdicts(kernel, {}, judged)


def test_workers_take_turns_on_a_case_that_crowds_the_device(write_kernel, judge_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "crowds", lambda case: True)
    body = "(HERE / 'busy').mkdir()\ntime.sleep(0.1)\n(HERE / 'busy').rmdir()\nreturn right(q, k, v)"
    kernel, other = write_kernel(body, "scale"), tmp_path / "other.py"
    other.write_text((tmp_path / "mine.py").read_text().replace('"mine"', '"other"'))
    finished = judge_cases(kernel, ["q=4,kv=8,h=2,d=16,dtype=fp32"], f"--backend={other}")
    assert finished.status == 0 and len(finished.run.by_backend()) == 2
