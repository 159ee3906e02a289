"""A script is offered only after it has shown its fault in a fresh process."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from attn_conformance.backends.memory import ran_out
from attn_conformance.cli import main
from attn_conformance.reports.records import Outcome
from attn_conformance.runner import giving_up
from attn_conformance.runner.plan import Plan
from attn_conformance.settings import Settings

SMALL = "q=3,kv=7,h=2,d=16,dtype=fp32"
OTHER = "q=4,kv=9,h=2,d=16,dtype=fp32"
# As torch's plans for cuDNN do, it keeps what it worked out for the first call of a shape.
KEEPS_ITS_FIRST_SCALE = "return right(q, k, v, scale=state.setdefault(q.shape, scale))"


def failures(finished):
    return [verdict for verdict in finished.run.verdicts if verdict.outcome not in ("pass", "unsupported")]


def test_only_the_smallest_case_gets_a_script_and_says_how_it_ended(write_kernel, judge_cases):
    finished = judge_cases(write_kernel("return 2 * right(q, k, v)[0]", "scale"), [OTHER, SMALL], "--clause=output")
    larger, smallest = failures(finished)
    assert (larger.script, larger.trial) == (None, "")
    assert smallest.case in smallest.script
    assert smallest.trial.startswith("In a fresh process the script fails: AssertionError: out[")


@pytest.mark.parametrize("factor", ["2", "1", "nan"], ids=["fails again", "passes now", "fails in another way"])
def test_resuming_scripts_an_earlier_failure_and_never_changes_it(write_kernel, judge_cases, tmp_path, factor):
    body = "return (float((HERE / 'factor').read_text()) if q.shape[1] < 5 else 1) * right(q, k, v)[0]"
    kernel = write_kernel(body, "scale")
    (tmp_path / "factor").write_text("2")
    cases = [OTHER, SMALL, "q=5,kv=9,h=2,d=16,dtype=fp32"]
    _, before = failures(judge_cases(kernel, cases, "--clause=output"))
    path = tmp_path / "out" / "results.jsonl"
    header_and_cases = path.read_text().splitlines(keepends=True)[:4]
    path.write_text("".join(header_and_cases))
    (tmp_path / "factor").write_text(factor)
    larger, smallest = failures(judge_cases(kernel, cases, "--clause=output", "--resume"))
    assert larger.case == OTHER and not larger.script
    assert smallest == (before if factor == "2" else replace(before, script=None, trial=""))


def test_the_cases_that_run_again_for_scripts_make_no_streak_of_crashes(
    write_kernel, judge_cases, tmp_path, monkeypatch
):
    monkeypatch.setitem(giving_up.MAX_IN_A_ROW, Outcome.CRASH, 2)
    body = """
    if q.shape[1] == 3: os.abort()
    out = right(q, k, v)[0]
    if q.shape[1] != 5: return out
    if out.requires_grad: out.register_hook(lambda dout: os.abort())
    return 2 * out"""
    kernel = write_kernel(body, "scale", "backward=True")
    cases = [SMALL, OTHER, "q=5,kv=9,h=2,d=16,dtype=fp32", "q=6,kv=9,h=2,d=16,dtype=fp32"]
    judge_cases(kernel, cases, "--clause=output")
    path = tmp_path / "out" / "results.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines[:-1] if '"trial"' not in line))
    resumed = judge_cases(kernel, cases, "--clause=output", "--resume")
    assert resumed.run.is_whole and {each.outcome for each in failures(resumed) if each.script} == {"crash", "fail"}


def test_all_scripts_adds_them_to_a_finished_run(write_kernel, judge_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "scripts_known_faults", property(lambda plan: plan.all_scripts))
    known = tmp_path / "known.toml"
    known.write_text('[[deviation]]\nbackend = "mine"\nclause = "output"\nreason = "It doubles."\n')
    run = write_kernel("return 2 * right(q, k, v)[0]", "scale"), [SMALL], "--clause=output", f"--expectations={known}"
    (before,) = failures(judge_cases(*run))
    resumed = judge_cases(*run, "--resume", "--all-scripts")
    (after,) = failures(resumed)
    assert before.known and not before.script and after.script and "nothing was run" not in resumed.printed
    assert resumed.run.is_whole and replace(after, script=None, trial="") == before


@pytest.mark.parametrize("asked", [False, True])
def test_gate_scripts_a_known_deviation_only_when_asked(asked):
    assert Plan.of(Settings(profile="gate", all_scripts=asked)).scripts_known_faults == asked


def test_a_script_makes_the_earlier_call_that_its_fault_needs(write_kernel, judge_cases, tmp_path):
    kernel = write_kernel(KEEPS_ITS_FIRST_SCALE, "scale")
    (failure,) = failures(judge_cases(kernel, [SMALL, OTHER, f"{SMALL},scale=2.0"], "--clause=output"))
    assert f"earlier call in the same process: {SMALL}\n" in failure.script and OTHER not in failure.script
    done = subprocess.run([sys.executable, "-c", failure.script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "AssertionError: out[" in done.stderr


def test_the_earlier_call_is_one_that_differs_in_the_same_tensor(write_kernel, judge_cases):
    plan = "state.setdefault((q.stride(), k.stride()), v.stride())"
    kernel = write_kernel(f"return right(q, k, v)[0] + ({plan} != v.stride())", "scale")
    views = ["padded+plain+plain", "plain+padded+plain", "plain+plain+padded", "strided+plain+plain"]
    cases = [f"{SMALL},views={each}+plain" for each in (*views, "plain+plain+strided")]
    (failure,) = failures(judge_cases(kernel, cases, "--clause=output"))
    assert f"earlier call in the same process: {cases[2]}\n" in failure.script


@pytest.mark.parametrize("is_known", [True, False], ids=["known", "blamed on the earlier case"])
def test_a_script_goes_on_after_the_refused_backward_pass_that_its_crash_needs(
    write_kernel, judge_cases, tmp_path, is_known
):
    body = """
    def backward(gradient):
        if state.setdefault("plan", gradient) is not gradient: os.abort()
        raise Unsupported("no plan for this shape")
    q = q.clone()
    if q.requires_grad: q.register_hook(backward)
    return right(q, k, v)"""
    known = tmp_path / "known.toml"
    entry = '[[deviation]]\nbackend = "mine"\nclause = "completes"\noutcome = "crash"\nreason = "It aborts."\n'
    known.write_text(entry if is_known else "")
    kernel = write_kernel(body, "scale", "backward=True")
    finished = judge_cases(kernel, [SMALL, OTHER], "--clause=grad", f"--expectations={known}")
    (crash,) = (verdict for verdict in finished.run.verdicts if verdict.outcome == "crash")
    assert crash.case == (OTHER if is_known else SMALL)
    assert f"earlier call in the same process: {SMALL}\n" in crash.script
    done = subprocess.run([sys.executable, "-c", crash.script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT


def test_the_script_of_an_unwritten_result_leaves_nan_for_every_dtype(write_kernel, judge_cases):
    body = "out = torch.empty_like(q)\nout[:, :-1] = right(q, k, v)[0][:, :-1]\nreturn out"
    finished = judge_cases(write_kernel(body, "scale"), ["q=40,kv=7,h=2,d=16,dtype=fp16"], "--clause=output")
    (failure,) = failures(finished)
    assert failure.diagnosis == "uninitialised" and failure.trial.endswith("got nan")


def test_the_script_of_a_dirty_workspace_makes_the_larger_call(write_kernel, judge_cases):
    body = """
    state["most"] = max(state.get("most", 0), k.shape[1])
    return right(q, k, v)[0] + (state["most"] > k.shape[1])"""
    finished = judge_cases(write_kernel(body, "scale"), [f"{SMALL},reuse=dirty"], "--clause=isolation")
    (failure,) = failures(finished)
    assert failure.diagnosis == "stale-state" and failure.script.count("needs this earlier call") == 2


@pytest.mark.parametrize(
    ("in_a_script", "said"),
    [("return out", "passed in a fresh process"), ("raise KeyError(7)", "another reason: KeyError")],
)
def test_a_script_that_does_not_show_the_fault_is_not_offered(write_kernel, judge_cases, capsys, in_a_script, said):
    body = f"out = right(q, k, v)[0]\nif sys.argv[0].endswith('repro.py'): {in_a_script}\nreturn 2 * out"
    kernel = write_kernel(body, "scale")
    (failure,) = failures(judge_cases(kernel, [SMALL], "--clause=output"))
    assert failure.script is None and said in failure.trial
    assert main(["repro", "--backend", kernel, "--case", SMALL, "--clause", "output"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and said in printed.err


@pytest.mark.parametrize("use", ["assert (HERE / 'factor').exists()", "open('factor').close()"])
def test_a_kernel_that_needs_a_file_is_loaded_from_where_it_lies(write_kernel, judge_cases, tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "factor").write_text("2")
    kernel = write_kernel(f"{use}\nreturn 2 * right(q, k, v)[0]", "scale")
    (failure,) = failures(judge_cases(kernel, [SMALL], "--clause=output"))
    assert "KERNEL_FILE" not in failure.script and "AssertionError: out[" in failure.trial


def test_a_crash_is_shown_by_dying(write_kernel, judge_cases):
    (failure,) = failures(judge_cases(write_kernel("os.abort()", "scale"), [SMALL]))
    assert failure.script and "SIGABRT" in failure.trial


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("os._exit(0)", "status 0"),
        ("os.kill(os.getpid(), 9) if sys.argv[0].endswith('repro.py') else os.abort()", "SIGKILL"),
    ],
    ids=["exits with 0", "is killed as when memory runs out"],
)
def test_a_script_that_ends_in_another_way_shows_no_crash(write_kernel, judge_cases, body, said):
    (failure,) = failures(judge_cases(write_kernel(body, "scale"), [SMALL]))
    assert failure.script is None and said in failure.trial


@pytest.mark.parametrize(
    "message",
    [
        "AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "CUBLAS failure 3: the resource allocation failed ; GPU=0 ; expr=cublasCreate(&cublas_handle_);",
        "CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR ; GPU=0 ; expr=cudnnCreate(&cudnn_handle_);",
    ],
)
def test_a_device_with_no_room_for_a_handle_has_run_out_of_memory(message):
    assert ran_out(message) and not ran_out("CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR")


def test_the_script_of_a_kernel_on_ranks_shows_its_exception(write_kernel, judge_cases):
    kernel = write_kernel("raise IndexError('mine')", "scale", "ranks=2, split='contiguous'")
    (failure,) = failures(judge_cases(kernel, ["q=4,kv=4,h=2,d=16,dtype=fp32"]))
    assert failure.script and "raised IndexError" in failure.trial
