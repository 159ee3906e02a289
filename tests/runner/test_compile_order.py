from collections import Counter
from threading import Event

import psutil
import pytest

from attn_conformance.backends import discovery
from attn_conformance.runner import compile_order, scheduler
from attn_conformance.runner.lanes import Lane
from attn_conformance.runner.plan import Plan
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.process import Launcher
from attn_conformance.runner.supervisor import Worker
from attn_conformance.settings import Settings

SLOW_TO_COMPILE = """
import os, pathlib, time
from attn_conformance import Backend, reference_attention

class Jit(Backend):
    name, device = "jit", "cpu"

    def variant(self, case):
        return case.d

    def attend(self, tensors, options):
        cached = pathlib.Path(__file__).with_name(f"{tensors[0].shape[3]}.built")
        if not cached.exists():
            time.sleep(2)
            cached.write_text(str(os.getpid()))
        assert cached.read_text() == str(os.getpid()), "a case went to a worker that had not compiled its variant"
        return reference_attention(*tensors)[0].float()
"""


def test_variants_compile_side_by_side_and_that_is_no_hang(judge_cases, tmp_path, monkeypatch):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "3")
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE)
    cases = [f"q={q},kv=8,h=2,d={d},dtype=fp32" for d in (16, 32, 64) for q in (3, 4)]
    finished = judge_cases(str(tmp_path / "jit.py"), cases, "--timeout=1.5")
    assert finished.status == 0 and finished.outcomes("output") == dict.fromkeys(cases, "pass")
    builders = [path.read_text() for path in tmp_path.glob("*.built")]
    assert len(builders) == 3 and len(set(builders)) > 1


@pytest.mark.parametrize(
    ("gib", "given", "limits"), [(48, None, ["None", "4", "4"]), (16, None, ["None", "2", "2"]), (16, "9", ["9"] * 3)]
)
def test_builds_side_by_side_share_the_memory(judge_cases, tmp_path, monkeypatch, gib, given, limits):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "3")
    monkeypatch.setattr(compile_order, "CORES", 16)
    memory = psutil.virtual_memory()._replace(available=gib * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.delenv("MAX_JOBS", raising=False)
    if given:
        monkeypatch.setenv("MAX_JOBS", given)
    notes_its_limit = "cached.with_suffix('.limit').write_text(str(os.environ.get('MAX_JOBS')))"
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE.replace("time.sleep(2)", notes_its_limit))
    judge_cases(str(tmp_path / "jit.py"), [f"q=3,kv=8,h=2,d={d},dtype=fp32" for d in (16, 32, 64)], "--clause=output")
    assert [(tmp_path / f"{d}.limit").read_text() for d in (16, 32, 64)] == limits


@pytest.mark.parametrize("options", [(), ("--fail-fast",)])
def test_no_worker_waits_for_the_first_variant_to_compile(judge_cases, tmp_path, monkeypatch, options):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "2")
    monkeypatch.setattr(scheduler, "_CASES_AT_A_TIME", 1)
    monkeypatch.setattr(scheduler, "_SLOW_SECONDS", 0.1 if options else 600)
    first_needs_the_second = "while cached.stem == '16' and not cached.with_stem('32').exists(): time.sleep(0.05)"
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE.replace("time.sleep(2)", first_needs_the_second))
    cases = [f"q={q},kv=8,h=2,d={d},dtype=fp32" for q, d in ((3, 16), (4, 16), (5, 16), (3, 32))]
    assert judge_cases(str(tmp_path / "jit.py"), cases, *options).outcomes("output") == dict.fromkeys(cases, "pass")


@pytest.mark.parametrize(
    ("given", "failures_first", "ahead"), [({}, False, 2), ({}, True, 0), ({"family": ["windows"]}, False, 0)]
)
def test_helpers_load_while_a_whole_profile_is_fitted(tmp_path, monkeypatch, given, failures_first, ahead):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "3")
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE)
    with Pool([str(tmp_path / "jit.py")], timeout=10) as pool:
        compile_order.start_ahead(pool, Plan.of(Settings(profile="smoke", **given)), failures_first=failures_first)
        (main,) = pool.workers.values()
        assert len(main.launcher._ready) == ahead


def test_a_worker_that_is_free_takes_the_next_variant(judge_cases, tmp_path, monkeypatch):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "2")
    waiting = "while cached.stem == '16' and len([*cached.parent.glob('*.built')]) < 4: time.sleep(0.05)"
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE.replace("time.sleep(2)", waiting))
    cases = [f"q={q},kv=8,h=2,d={d},dtype=fp32" for q, d in ((4, 16), *((3, d) for d in (16, 24, 32, 40, 48)))]
    assert judge_cases(str(tmp_path / "jit.py"), cases).outcomes("output") == dict.fromkeys(cases, "pass")
    builders = Counter(path.read_text() for path in tmp_path.glob("*.built"))
    assert sorted(builders.values()) == [1, 4]


def test_a_task_that_no_worker_reached_ends_with_the_pool():
    team = [Worker(Launcher(""), timeout=1) for _ in range(2)]
    busy = Event()
    for worker in team:
        worker.queue.submit(busy.wait)
    task = Lane(team).submit(lambda worker: None)
    for worker in team:
        worker.close()
    busy.set()
    assert task.cancelled()


def test_a_variant_that_raises_is_a_wiring_error_and_not_a_red_gate(judge_cases, tmp_path):
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE.replace("case.d", "case.head_dim"))
    finished = judge_cases(str(tmp_path / "jit.py"), ["q=3,kv=8,h=2,d=16,dtype=fp32"])
    assert finished.status == 2 and "jit cannot be tested: AttributeError" in finished.printed


def test_a_helper_that_cannot_start_takes_no_case(judge_cases, tmp_path, monkeypatch):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "3")
    once = "pathlib.Path(__file__).with_name('loaded').touch(exist_ok=False)"
    (tmp_path / "jit.py").write_text(SLOW_TO_COMPILE.replace("sleep(2)", "sleep(0.5)") + once)
    cases = [f"q=3,kv=8,h=2,d={d},dtype=fp32" for d in (16, 32, 64)]
    assert judge_cases(str(tmp_path / "jit.py"), cases).outcomes("output") == dict.fromkeys(cases, "pass")


def test_jax_shares_its_shapes_among_workers_and_keeps_what_they_compile(judge_cases, tmp_path, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "2")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "kept"))
    monkeypatch.setattr(compile_order, "_SHAPES_PER_JOB", 1)
    used, attempt = {}, Worker.attempt
    monkeypatch.setattr(Worker, "attempt", lambda self, r: (used.update({r.case.id: self}), attempt(self, r))[1])
    cases = [f"q={q},kv=8,h=2,d=16,dtype=fp32{more}" for q, more in ((3, ""), (4, ""), (3, ",seed=1"))]
    finished = judge_cases("jax-xla", cases, "--clause=output")  # the properties call it on further shapes
    assert finished.outcomes("output") == dict.fromkeys(cases, "pass")
    assert used[cases[0]] is used[cases[2]] is not used[cases[1]]
    assert len([*(tmp_path / "kept").glob("*forward*")]) == 2


def test_every_backend_over_cudnn_shares_its_shapes():
    rows = [row for source in discovery.BUILT_IN for row in discovery.built_in(source) if "cudnn" in row.name]
    assert len(rows) == 8 and all(row.about.library.compiles_each_shape for row in rows)
