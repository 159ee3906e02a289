"""`--fail-fast`: the first failure comes early, and the run that it ends is red."""

import pytest

from attn_conformance.cli import main
from attn_conformance.reports import results
from attn_conformance.runner import compile_order

CASES = [f"q=3,kv={kv},h=2,d=16,dtype=fp32" for kv in range(5, 12)]
WRONG_AT_7 = "return right(q, k, v, scale=scale, causal=causal)[0] * (1 + (k.shape[1] == 7))"


@pytest.mark.parametrize("flag", ["--fail-fast", "-x"])
def test_a_run_that_stops_is_red_and_cannot_be_accepted(judge_cases, write_kernel, tmp_path, capsys, flag):
    finished = judge_cases(write_kernel(WRONG_AT_7), CASES, flag)
    assert finished.status == 1 and "RED" in finished.printed and "partial" not in finished.printed
    assert [*finished.outcomes("output")] == CASES[:3] and finished.run.closing.stopped_at == CASES[2]
    out = str(tmp_path / "out")
    assert main(["report", out, "--gate", f"--out={tmp_path / 'page'}"]) == 1
    assert main(["accept", out, f"--expectations={tmp_path / 'known.toml'}"]) == 2
    assert "stopped at its first red case" in capsys.readouterr().err


def test_an_accepted_failure_does_not_stop_it_and_a_stopped_run_is_never_green(judge_cases, write_kernel, tmp_path):
    kernel, known, out = write_kernel(WRONG_AT_7), f"--expectations={tmp_path / 'known.toml'}", tmp_path / "out"
    results.write(tmp_path / "stopped.jsonl", judge_cases(kernel, CASES, "-x").run)
    assert [*judge_cases(kernel, CASES, "--resume").outcomes("output")] == CASES
    assert main(["accept", str(out), known]) == 0
    finished = judge_cases(kernel, CASES, "-x", known)
    assert finished.status == 0 and [*finished.outcomes("output")] == CASES
    assert main(["report", str(tmp_path / "stopped.jsonl"), known, f"--out={tmp_path / 'page'}"]) == 2


def test_a_broken_kernel_is_red_before_its_other_variants_have_compiled(judge_cases, write_kernel, monkeypatch):
    monkeypatch.setenv(compile_order.JOBS_VARIABLE, "1")
    body = """
    if q.shape[3] not in state:
        time.sleep({16: 1.1, 48: 40}.get(q.shape[3], 0))
    state[q.shape[3]] = True
    return 2 * right(q, k, v, scale=scale, causal=causal)[0]
    """
    cases = ["q=3,kv=5,h=2,d=48,dtype=fp32", *CASES]  # the variant that serves the most goes first
    finished = judge_cases(write_kernel(body, options="variant=lambda case: case.d"), cases, "-x", "--clause=output")
    assert finished.status == 1 and [*finished.outcomes("output")] == CASES[:1]
    # It has no cache on disk, so the second try in a fresh worker compiles that one variant again.
    assert "Compiled: 2 kernels, in " in finished.printed
