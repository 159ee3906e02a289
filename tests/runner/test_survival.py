"""Kernels that die, hang or poison their process: the run ends, with the right outcome on the right case."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from attn_conformance import Case
from attn_conformance.backends.function import Kernel
from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import results
from attn_conformance.runner import giving_up, messages, supervisor
from attn_conformance.runner.exceptions import classify
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.recorder import Recorder

CASES = [f"q={n},kv=8,h=2,d=16,dtype=fp32" for n in (3, 4, 5, 6)]
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"
# Like a GPU's memory, the lock is shared between processes and comes back only when its holder ends.
LEAK = """
import fcntl
if q.shape[1] not in state:
    state[q.shape[1]] = (HERE / 'memory').open('w')
    try: fcntl.flock(state[q.shape[1]], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError: raise MemoryError"""
# It is still at work when the second try ends, and if started again it would be first to the memory.
SLOW_WATCHER = """
import traceback
if not any(frame.name == '_bounds' for frame in traceback.extract_stack()):
    time.sleep(0 if state else 0.2)
elif not (HERE / 'watched').exists():
    (HERE / 'watched').touch()
    time.sleep(1)"""
NEEDS_ITS_ENVIRONMENT = """
import os
from attn_conformance import Backend, reference_attention
from attn_conformance.backends.base import About, Library

class Needy(Backend):
    name, device = "needy", "cpu"
    about = About(Library("json", "json", environment=(("NEEDY_SETTING", "1"),)))

    def attend(self, tensors, options):
        assert os.environ["NEEDY_SETTING"]
        if tensors[0].shape[1] == 4:
            os.abort()
        return reference_attention(*tensors)[0].float()
"""


@pytest.mark.parametrize(
    ("misdeed", "outcome", "said"),
    [
        ("ctypes.string_at(0)", "crash", "SIGSEGV"),
        ("print('last words', flush=True); os._exit(3)", "crash", "status 3, after printing: last words"),
        ("sys.exit(0)", "crash", "called exit(0)"),
        ("ctypes.PyDLL(None).sleep(100)", "timeout", "--timeout"),
        ("raise RuntimeError('CUDA error: device-side assert triggered')", "crash", "device-side assert"),
        ("raise RuntimeError('invalid argument; enable device-side assertions')", "raised", "invalid argument"),
        ("raise MemoryError", "raised", "MemoryError"),
    ],
)
@pytest.mark.hints
def test_only_the_guilty_case_is_blamed(write_kernel, judge_cases, misdeed, outcome, said):
    finished = judge_cases(write_kernel(f"if q.shape[1] == 4: {misdeed}\n{RIGHT}"), CASES, "--timeout=1.5")
    assert list(finished.outcomes("completes").values()) == ["pass", outcome, "pass", "pass"]
    assert finished.outcomes("output") == dict.fromkeys([CASES[0], *CASES[2:]], "pass")
    assert finished.status == 1 and said in finished.printed


@pytest.mark.parametrize("later", ["os.abort()", "raise RuntimeError('context is broken')"])
def test_a_case_that_poisons_the_process_takes_the_blame(write_kernel, judge_cases, later):
    body = f"if state and q.shape[1] != 4: {later}\nif q.shape[1] == 4: state['poisoned'] = True\n{RIGHT}"
    finished = judge_cases(write_kernel(body), CASES)
    assert list(finished.outcomes("completes").values()) == ["pass", "crash", "pass", "pass"]


def test_a_failure_that_does_not_repeat_is_unstable(write_kernel, judge_cases):
    body = f"if not (HERE / 'once').exists():\n    (HERE / 'once').touch()\n    v = v + 1\n{RIGHT}"
    finished = judge_cases(write_kernel(body), CASES[:2])
    assert list(finished.outcomes("output").values()) == ["unstable", "pass"] and finished.status == 1


@pytest.mark.parametrize(
    ("misdeed", "outcome"), [("os.abort()", "crash"), ("time.sleep(100)", "timeout"), ("raise MemoryError", "raised")]
)
def test_a_kernel_that_always_dies_is_given_up_on(write_kernel, judge_cases, monkeypatch, misdeed, outcome):
    monkeypatch.setattr(giving_up, "MAX_IN_A_ROW", dict.fromkeys(giving_up.MAX_IN_A_ROW, 2))
    finished = judge_cases(write_kernel(misdeed), CASES, "--timeout=0.5")
    assert finished.outcomes("completes") == dict.fromkeys(CASES[:2], outcome)
    assert finished.status == 1 and finished.run.partial and "given up after 2" in finished.printed


def test_a_leaking_worker_is_replaced(write_kernel, judge_cases, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "_LEAK_BYTES", 2**24)
    body = f"state[len(state)] = b'x' * 2**25\n(HERE / f'{{os.getpid()}}.pid').touch()\n{RIGHT}"
    assert judge_cases(write_kernel(body), CASES, "--clause=output").status == 0  # `bounds` has a process of its own
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_running_out_of_memory_after_other_cases_blames_none(write_kernel, judge_cases):
    cases = [*CASES, "q=7,kv=8,h=2,d=72,dtype=fp32"]  # on which an exception would count as a refusal
    finished = judge_cases(write_kernel(f"{LEAK}\n{RIGHT}"), cases)
    assert finished.status == 0 and finished.outcomes("completes") == dict.fromkeys(cases, "pass")


def test_a_second_try_that_finds_no_memory_is_not_unstable(write_kernel, judge_cases):
    body = f"{SLOW_WATCHER}{LEAK}\nout, lse = right(q, k, v, scale=scale)\nreturn out, lse + 1"
    finished = judge_cases(write_kernel(body), CASES[:1])
    assert {clause for clause, _ in finished.failures()} == {"lse"} and finished.outcomes("lse") == {CASES[0]: "fail"}


def test_drawing_a_mask_does_not_come_between_a_poisoning_case_and_the_next(write_kernel, judge_cases):
    body = f"""
if state and q.shape[1] != 5: os.abort()
if q.shape[1] == 5: state['poisoned'] = time.sleep(0.3)
if q.shape[1] == 3: causal = True
{RIGHT}"""
    finished = judge_cases(write_kernel(body), CASES)
    assert list(finished.outcomes("completes").values()) == ["pass", "pass", "crash", "pass"]
    assert any(verdict.picture and verdict.picture.kind == "mask" for verdict in finished.run.verdicts)


def test_a_build_that_is_cut_short_may_remove_its_lock(write_kernel, judge_cases, tmp_path):
    shutil.copy(shutil.which("sleep"), tmp_path / "ninja")
    body = """
import subprocess
try:
    with subprocess.Popen([HERE / 'ninja', '60']):
        (HERE / 'lock').touch()
finally:
    (HERE / 'lock').unlink()"""
    with Pool([write_kernel(body)], 60) as pool:
        (worker,) = pool.workers.values()
        worker.queue.submit(worker.attempt, messages.Attempt("mine", Case.parse(CASES[0])))
        wait_for((tmp_path / "lock").exists)
    assert not (tmp_path / "lock").exists()


def test_a_new_process_starts_where_the_run_did(write_kernel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = write_kernel(f"assert pathlib.Path.cwd() == HERE and 'LATER' not in os.environ\n{RIGHT}")
    with Pool([kernel], 60) as pool:
        monkeypatch.chdir("/")
        monkeypatch.setenv("LATER", "1")
        with pool.fresh(pool.usable[0]) as fresh:
            assert fresh.attempt(messages.Attempt("mine", Case.parse(CASES[0]))).answer.stops == {}


def test_what_a_poisoned_process_did_ahead_is_done_again(write_kernel, judge_cases):
    body = f"""
if state and q.shape[1] == 4: raise RuntimeError('context is broken')
if state and q.shape[1] > 4: v = v + 1
if q.shape[1] == 3: state['poisoned'] = True
{RIGHT}"""
    finished = judge_cases(write_kernel(body), CASES)
    assert list(finished.outcomes("completes").values()) == ["crash", "pass", "pass", "pass"]
    assert finished.outcomes("output") == dict.fromkeys(CASES, "pass")


def test_a_new_process_has_the_environment_that_its_library_asks_for(judge_cases, tmp_path):
    (tmp_path / "needy.py").write_text(NEEDS_ITS_ENVIRONMENT)
    finished = judge_cases(str(tmp_path / "needy.py"), CASES)
    assert list(finished.outcomes("completes").values()) == ["pass", "crash", "pass", "pass"]


def test_printing_and_reading_stdin_disturb_nothing(write_kernel, judge_cases):
    body = f"print('noise' * 100000); os.write(1, b'noise'); assert os.read(0, 1) == b''\n{RIGHT}"
    finished = judge_cases(write_kernel(body), CASES)
    assert finished.status == 0 and "noise" not in finished.printed


def test_a_clause_filter_cannot_hide_a_crash(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(f"if q.shape[1] == 4: os.abort()\n{RIGHT}"), CASES, "--clause=output")
    assert finished.status == 1 and finished.outcomes("completes") == {CASES[1]: "crash"}


def test_an_exception_is_a_refusal_only_on_an_optional_case(write_kernel, judge_cases):
    cases = [CASES[0], "q=3,kv=8,h=2,d=72,dtype=fp32", CASES[1]]
    body = "if q.shape[1] == 4: raise Unsupported('not four')\nraise ValueError('no')"
    assert list(judge_cases(write_kernel(body), cases).outcomes("completes").values()) == [
        "raised",
        "refused",
        "unsupported",
    ]


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "interrupt"])
def test_a_killed_run_is_readable_leaves_no_orphan_and_resumes(write_kernel, judge_cases, tmp_path, how):
    hang = "if q.shape[1] == 5 and not (HERE / 'hung').exists(): (HERE / 'hung').touch(); ctypes.PyDLL(None).sleep(99)"
    kernel = write_kernel(f"{hang}\nwith (HERE / 'calls').open('a') as log: log.write(str(q.shape[1]))\n{RIGHT}")
    command = [sys.executable, "-m", "attn_conformance", "run", "--backend", kernel, "--out", tmp_path / "out"]
    command += [f"--case={case}" for case in CASES]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # tests in a script's background ignore it
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=heed) as run:
        wait_for((tmp_path / "hung").exists)
        # The worker runs ahead, so it may hang before the cases that it has finished are judged.
        wait_for(lambda: CASES[1] in {verdict.case for verdict in results.read(tmp_path / "out").verdicts})
        second = judge_cases(kernel, CASES)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
    assert second.status == 2 and "another run is writing" in second.printed
    wait_for(lambda: not any(map(alive, children)))
    partial = results.read(tmp_path / "out")
    assert partial.partial and {verdict.case for verdict in partial.verdicts} == set(CASES[:2])

    (tmp_path / "calls").unlink()
    assert "cannot resume" in judge_cases(kernel, CASES[:3], "--resume").printed
    resumed = judge_cases(kernel, CASES, "--resume")
    assert resumed.status == 0 and resumed.outcomes("output") == dict.fromkeys(CASES, "pass")
    assert "3" not in (tmp_path / "calls").read_text()


def test_what_a_killed_worker_leaves_is_freed_without_a_warning(write_kernel, tmp_path):
    kernel = write_kernel(f"import multiprocessing\nstate[0] = multiprocessing.get_context('spawn').Lock()\n{RIGHT}")
    command = [sys.executable, "-m", "attn_conformance", "run", "--backend", kernel, "--case", CASES[0]]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert finished.returncode == 0 and re.fullmatch(r"(cases [01]/1, [\d:]+\n)+", finished.stderr)


def test_a_full_disk_is_a_clear_error(write_kernel, judge_cases, tmp_path):
    run = judge_cases(write_kernel(RIGHT), CASES[:1]).run
    with Recorder(tmp_path / "full", run.header) as recorder, Path("/dev/full").open("wb") as full:
        os.dup2(full.fileno(), recorder._file.fileno())
        with pytest.raises(InputError, match="No space left on device; make room, then use --resume"):
            recorder.add(run.verdicts)


def test_verdicts_do_not_depend_on_order_or_sharding(write_kernel, judge_cases):
    kernel = write_kernel("return right(q, k, v, scale=scale)")
    cases = [*CASES, *(f"{case},causal=br" for case in CASES)]

    def verdicts(*more, cases=cases):
        return {
            (v.case, v.clause, v.outcome, v.diagnosis, v.ratio) for v in judge_cases(kernel, cases, *more).run.verdicts
        }

    assert verdicts() == verdicts(cases=cases[::-1]) == verdicts("--shard=1/2") | verdicts("--shard=2/2")


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("assert q.shape[3] % 16 == 0", "refused"),
        ("raise TypeError('takes no such head dim')", "refused"),
        ("torch._check(False)", "refused"),
        ("raise RuntimeError('No valid triton configs. OutOfMemoryError: out of resource: shared memory')", "refused"),
        ("no_such_name", "raised"),
        ("q.no_such_attribute", "raised"),
        ("None + 1", "raised"),
        ("{64: 'tile'}[q.shape[3]]", "raised"),
        ("1 // 0", "raised"),
        ("import no_such_module", "raised"),
        ("raise KeyboardInterrupt", "raised"),
        ("raise torch.OutOfMemoryError('CUDA out of memory')", "raised"),
        ("torch.empty(2**60, dtype=torch.uint8)", "raised"),
        ("raise RuntimeError('CUDA error: invalid argument')", "raised"),
        ("raise RuntimeError('Triton Error [CUDA]: invalid argument')", "raised"),
    ],
)
def test_an_accident_on_an_optional_case_is_no_refusal(statement, outcome):
    def attend(q):
        exec(statement, {"q": q, "torch": torch})

    with pytest.raises(BaseException) as caught:
        attend(torch.zeros(1, 3, 2, 72))
    backend, case = Kernel(function=lambda q, k, v: q), Case.parse("q=3,kv=8,h=2,d=72,dtype=fp32")
    assert classify(caught.value, backend, case).outcome == outcome


NEIGHBOURS = """
import os
from pathlib import Path
from attn_conformance import kernel, reference_attention

@kernel(name="dies", device="cpu")
def dies(q, k, v):
    os.abort()

@kernel(name="lives", device="cpu")
def lives(q, k, v):
    Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    return reference_attention(q, k, v)[0].float()
"""


def test_a_kernel_that_keeps_crashing_stops_costing_its_neighbour_a_process(judge_cases, tmp_path):
    (tmp_path / "both.py").write_text(NEIGHBOURS)
    finished = judge_cases(str(tmp_path / "both.py"), CASES, "--clause=output")
    outcomes = [(verdict.backend, verdict.outcome) for verdict in finished.run.verdicts]
    assert outcomes.count(("dies", "crash")) == outcomes.count(("lives", "pass")) == len(CASES)
    assert len(list(tmp_path.glob("*.pid"))) <= 2
