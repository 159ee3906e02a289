"""`bounds` on the CPU, with kernels that reach outside their inputs through raw pointers."""

import subprocess
import sys

import pytest

from attn_conformance.cli import main
from attn_conformance.reports import results

CASES = [f"q={n},kv=8,h=2,d=16,dtype=fp32" for n in (3, 4, 5, 6)]
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"


def reaching(tensor, side, access, reach=4):
    start = f"{tensor}.untyped_storage().data_ptr()"
    address = f"{start} + {tensor}.untyped_storage().nbytes()" if side == "past" else f"{start} - {reach}"
    return f"ctypes.string_at({address}, {reach})" if access == "reads" else f"ctypes.memset({address}, 1, {reach})"


def bounds(finished):
    return [verdict for verdict in finished.run.verdicts if verdict.clause == "bounds"]


def test_a_sound_kernel_passes(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, options="backward=True"), [*CASES, "q=3,kv=0,h=2,d=16,dtype=fp32"])
    assert finished.status == 0 and set(finished.outcomes("bounds").values()) == {"pass"}


@pytest.mark.parametrize(
    ("tensor", "side", "access"),
    [("k", "past", "reads"), ("q", "before", "reads"), ("v", "past", "writes"), ("k", "before", "writes")],
)
def test_an_overrun_is_named_and_costs_no_other_verdict(write_kernel, judge_cases, tensor, side, access):
    finished = judge_cases(write_kernel(f"{reaching(tensor, side, access)}\n{RIGHT}"), CASES[:1])
    assert finished.status == 1 and finished.failures() == {("bounds", f"{access}-{side}-{tensor}")}
    assert all(finished.outcomes(clause) == {CASES[0]: "pass"} for clause in ("output", "isolation", "completes"))
    assert ("up to 4 bytes" in bounds(finished)[0].message) == (access == "writes")


CALL = "out, lse = right(q, k, v, scale=scale, causal=causal)"
RESULTS = {
    "out": f"{CALL}\n{reaching('out', 'past', 'writes')}\nreturn out",
    "lse": f"{CALL}\n{reaching('lse', 'past', 'writes')}\nreturn out, lse",
    "scratch": f"room = torch.empty(5)\n{reaching('room', 'past', 'writes')}\n{RIGHT}",
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_write_past_what_the_kernel_allocates_is_named(write_kernel, judge_cases, name):
    # The write may also damage the heap of the case's own worker.
    found = judge_cases(write_kernel(RESULTS[name]), CASES[:1], "--clause=bounds").failures()
    assert {each for each in found if each[1] != "crash"} == {("bounds", f"writes-past-{name}")}


def test_a_write_inside_a_custom_operator_is_named(write_kernel, judge_cases):
    body = f"""
        def body(x):
            out = torch.empty(x.shape).copy_(x)
            {reaching("out", "past", "writes")}
            return out
        if not state:
            state["library"] = torch.library.Library("mine", "DEF")
            state["library"].define("finish(Tensor x) -> Tensor")
            state["library"].impl("finish", body, "CPU")
        return torch.ops.mine.finish(right(q, k, v, scale=scale, causal=causal)[0])
    """
    assert ("bounds", "writes-past-out") in judge_cases(write_kernel(body), CASES[:1], "--clause=bounds").failures()


def test_a_result_that_was_not_watched_is_no_pass(write_kernel, judge_cases):
    body = "return torch.from_numpy(right(q, k, v, scale=scale, causal=causal)[0].numpy().copy())"
    (verdict,) = bounds(judge_cases(write_kernel(body), CASES[:1]))
    assert (verdict.outcome, verdict.reason) == ("unsupported", "unguarded") and "around out" in verdict.message


def test_a_write_smaller_than_the_alignment_is_seen(write_kernel, judge_cases):
    kernel = write_kernel(f"{reaching('q', 'past', 'writes', reach=1)}\n{RIGHT}")
    assert judge_cases(kernel, ["q=3,kv=8,h=1,d=1,dtype=bf16"]).failures() == {("bounds", "writes-past-q")}


def test_one_entry_past_a_block_table_is_seen_and_its_script_faults(write_kernel, judge_cases, tmp_path):
    body = f"{reaching('block_table', 'past', 'reads')}\nreturn torch.zeros_like(q)"
    kernel = write_kernel(body, keywords="block_table, kv_lens", options="layout='paged'")
    (verdict,) = bounds(judge_cases(kernel, ["q=1,kv=40,h=2,d=16,dtype=fp32"], "--clause=bounds"))
    assert verdict.diagnosis == "reads-past-block-table" and "which has 12 bytes" in verdict.message
    (tmp_path / "repro.py").write_text(verdict.script)
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == -11


def test_an_overrun_in_the_backward_pass_is_named(write_kernel, judge_cases):
    body = f"""
        def peek(dout):
            {reaching("dout", "past", "reads")}
        out, lse = right(q, k, v, scale=scale, causal=causal)
        if out.requires_grad: out.register_hook(peek)
        return out
    """
    (verdict,) = bounds(judge_cases(write_kernel(body, options="backward=True"), CASES[:1]))
    assert verdict.diagnosis == "reads-past-dout" and verdict.message.startswith("the backward pass reads")


def test_an_overread_of_one_option_leaves_the_cases_without_it_judged(write_kernel, judge_cases):
    call = "return right(q, k, v, scale=scale, causal=causal, bias=bias)"
    body = f"if bias is not None: {reaching('bias', 'past', 'reads')}\n{call}"
    cases = [f"{CASES[0]},bias=dense", f"{CASES[1]},bias=dense", CASES[2]]
    outcomes = judge_cases(write_kernel(body, keywords="scale, causal, bias"), cases).outcomes("bounds")
    assert [outcomes[case] for case in cases] == ["fail", "unsupported", "pass"]


def test_each_fault_costs_workers_once_and_hides_no_other(write_kernel, judge_cases, tmp_path):
    note = "(HERE / f'pid-{os.getpid()}').touch()"
    body = f"{note}\n{reaching('k', 'past', 'reads')}\nif q.shape[1] == 30: {reaching('v', 'past', 'reads')}\n{RIGHT}"
    finished = judge_cases(write_kernel(body), [f"q={n},kv=8,h=2,d=16,dtype=fp32" for n in range(1, 41)])
    assert finished.failures() == {("bounds", "reads-past-k"), ("bounds", "reads-past-v")}
    assert "pass" not in finished.outcomes("bounds").values() and len([*tmp_path.glob("pid-*")]) <= 9


def test_an_overrun_that_also_ends_the_ordinary_call_is_named(write_kernel, judge_cases):
    # An ordinary call has zeros past K, and this kernel follows what it finds there as a pointer.
    body = f"if not any({reaching('k', 'past', 'reads')}): ctypes.string_at(0)\n{RIGHT}"
    finished = judge_cases(write_kernel(body), CASES[:1])
    assert finished.failures() == {("completes", "crash"), ("bounds", "reads-past-k")}


def test_a_crash_that_is_no_overrun_gets_no_verdict_on_bounds(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(f"if q.shape[1] == 3: ctypes.string_at(0)\n{RIGHT}"), CASES[:2])
    assert finished.failures() == {("completes", "crash")} and finished.outcomes("bounds") == {CASES[1]: "pass"}


@pytest.mark.parametrize("calls", [2, 5])
def test_a_kernel_that_dies_of_its_own_state_is_not_accused(write_kernel, judge_cases, calls):
    body = f"state['calls'] = state.get('calls', 0) + 1\nif state['calls'] == {calls}: ctypes.string_at(0)\n{RIGHT}"
    assert "fail" not in judge_cases(write_kernel(body), CASES, "--clause=bounds").outcomes("bounds").values()


def test_a_kernel_that_needs_torchs_alignment_is_not_accused(write_kernel, judge_cases):
    finished = judge_cases(
        write_kernel(f"if q.data_ptr() % 64: ctypes.string_at(0)\n{RIGHT}"), ["q=3,kv=8,h=1,d=4,dtype=fp32"]
    )
    assert finished.status == 0 and set(finished.outcomes("bounds").values()) == {"pass"}


def test_an_accepted_overrun_is_known_on_whichever_case_meets_it_first(write_kernel, judge_cases, tmp_path):
    overrun, expectations = reaching("k", "past", "reads"), f"--expectations={tmp_path / 'known.toml'}"
    kernel = write_kernel(f"{overrun}\n{RIGHT}")
    judge_cases(kernel, CASES)
    assert main(["accept", str(tmp_path / "out"), expectations]) == 0
    assert judge_cases(kernel, CASES[::-1], expectations, "--strict").status == 0
    assert [v.case for v in results.read(tmp_path / "out").verdicts if v.known] == CASES[-1:]
    write_kernel(f"{overrun}\n{reaching('v', 'past', 'reads')}\n{RIGHT}")
    assert judge_cases(kernel, CASES, expectations).status == 1
