"""What `check_kernel` returns, and that a candidate fails alone."""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from attn_conformance import (
    Backend,
    Capabilities,
    Case,
    Unsupported,
    assert_kernel,
    check_kernel,
    kernel,
    reference_attention,
)
from attn_conformance.cases.user_input import InputError
from attn_conformance.reports import results

PLAIN = "q=5,kv=9,h=2,d=32,dtype=fp32"
NO_KEYS = "q=3,kv=0,h=2,d=32,dtype=fp32"


def right(q, k, v):
    out, lse = reference_attention(q, k, v)
    return out.to(q.dtype), lse.float()


def plus_inf(q, k, v):
    out, lse = right(q, k, v)
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def test_torchs_own_attention_is_ok_and_nothing_is_written_or_printed(tmp_path, monkeypatch, capfd):
    def sdpa(q, k, v, *, scale):
        print("noise")
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)

    (tmp_path / "pyproject.toml").write_text('[tool.attn-conformance]\nprofile = "none such"\n')
    monkeypatch.chdir(tmp_path)
    result = assert_kernel(sdpa, "smoke", layout="bhsd", dtypes="fp32", head_dims=32, gqa=False, max_length=70)
    assert result and result.causes == [] and result.reason == ""
    assert len({verdict.case for verdict in result.verdicts if verdict.outcome == "pass"}) > 20
    assert str(result).splitlines()[-1].startswith("GREEN")
    assert [path.name for path in tmp_path.iterdir()] == ["pyproject.toml"]
    assert capfd.readouterr() == ("", "")


def test_a_cause_is_data_and_its_script_shows_the_fault(tmp_path):
    result = pickle.loads(pickle.dumps(check_kernel(plus_inf, cases=[PLAIN, Case.parse(NO_KEYS)])))
    (cause,) = result.causes
    assert (result.ok, result.exit_status) == (False, 1)
    assert (cause.backend, cause.clause, cause.diagnosis) == ("plus_inf", "empty-lse", "lse-plus-inf")
    assert cause.cases == [cause.case] == [NO_KEYS]
    assert "+inf" in cause.reason and result.reason == cause.reason
    assert f'replay: check_kernel(..., cases="{NO_KEYS}")' in str(result)
    (tmp_path / "repro.py").write_text(cause.script)
    done = subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "AssertionError" in done.stderr and "inf" in done.stdout + done.stderr


def test_fail_fast_stops_red_with_the_size_of_the_error():
    def too_large(q, k, v):
        return 1.25 * right(q, k, v)[0]

    with pytest.raises(AssertionError, match="RED: 1 new cause on 1 case"):
        assert_kernel(too_large, "smoke", fail_fast=True)
    (cause,) = check_kernel(too_large, cases=PLAIN).causes
    assert cause.error == pytest.approx(0.25, abs=0.02) and cause.worst_case == PLAIN


def test_kept_cases_go_only_to_a_candidate_that_takes_the_same():
    def judged(limit):
        def attend(q, k, v):
            if k.shape[1] > limit:
                raise Unsupported
            return right(q, k, v)

        result = assert_kernel(attend, "smoke", families="ordinary", clauses="output")
        return {verdict.case: verdict.ratio for verdict in result.verdicts if verdict.outcome == "pass"}

    short = judged(16)
    assert max(max(Case.parse(case).kv) for case in short) <= 16
    assert max(max(Case.parse(case).kv) for case in judged(10**6)) > 16
    assert judged(16) == short


def test_no_verdict_is_not_ok():
    result = check_kernel(right, cases="q=5,kv=9,h=2,d=32,dtype=fp32,softcap=5")
    assert (result.ok, result.exit_status, result.causes) == (False, 2, [])
    assert "nothing was checked" in result.reason
    with pytest.raises(AssertionError, match="NO VERDICT"):
        assert_kernel(lambda q, k, v: q[..., :1], cases=PLAIN)


@pytest.mark.hints
def test_a_wrong_option_gets_its_hint():
    def top_left(q, k, v, *, causal):
        return reference_attention(q, k, v, causal=causal, align="tl")[0].float()

    result = check_kernel(top_left, cases=f"{PLAIN},causal=br", dtypes="fp32", fail_fast=True)
    assert any('align="tl"' in note for note in result.notes)


def test_out_holds_a_run_that_can_be_accepted(tmp_path):
    from attn_conformance.cli import main

    result = check_kernel(plus_inf, cases=NO_KEYS, out=tmp_path / "out")
    assert results.read(tmp_path / "out").verdicts == result.verdicts
    assert (tmp_path / "out/index.html").is_file() and (tmp_path / "out/candidate_plus_inf.py").is_file()
    known = tmp_path / "known.toml"
    assert main(["accept", str(tmp_path / "out"), "--expectations", str(known)]) == 0
    accepted = check_kernel(plus_inf, cases=NO_KEYS, expectations=known)
    assert accepted.ok and [cause.diagnosis for cause in accepted.known] == ["lse-plus-inf"]
    assert_kernel(right, cases=NO_KEYS, expectations=known)  # the lock does not miss the other kernel


def test_a_declared_function_and_a_backend_keep_their_options():
    @kernel(name="halved", lse_base="2", dtypes=(name for name in ["fp32"]))
    def declared(q, k, v):
        out, lse = right(q, k, v)
        return out, lse / 0.6931471805599453

    class Short(Backend):
        name = "short"
        capabilities = Capabilities(frozenset({"prefill", "noncausal"}))

        def attend(self, tensors, options):
            return right(*tensors)

    assert {verdict.backend for verdict in assert_kernel(declared, cases=PLAIN).verdicts} == {"halved"}
    assert not check_kernel(declared, cases=PLAIN, lse_base="e").ok
    assert check_kernel(Short(), cases=PLAIN).ok
    assert "takes no grouped" in check_kernel(Short, cases=PLAIN.replace("h=2", "h=4/2"), dtypes="fp32").reason


def segfaults(q, k, v):
    ctypes.string_at(0)


def hangs(q, k, v):
    time.sleep(1000)


def exits(q, k, v):
    os._exit(0)


def spoils_torch(q, k, v):
    torch.set_default_dtype(torch.bfloat16)
    torch.matmul = torch.Tensor.__matmul__ = torch.einsum = torch.exp = lambda *arguments: 1 / 0
    os.environ["SPOILT"] = "1"
    return torch.zeros_like(q)


@pytest.mark.parametrize(
    ("bad", "outcome"),
    [(segfaults, "crash"), (hangs, "timeout"), (exits, "crash"), (spoils_torch, "raised|fail|error")],
)
def test_a_candidate_fails_alone(bad, outcome):
    def next_one(q, k, v):
        assert "SPOILT" not in os.environ and torch.get_default_dtype() == torch.float32
        return right(q, k, v)

    result = check_kernel(bad, cases=PLAIN, fail_fast=True, timeout=1 if bad is hangs else 60)
    assert not result.ok and result.causes[0].outcome in outcome.split("|")
    assert_kernel(next_one, cases=PLAIN)


def test_the_callers_own_state_has_no_say():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert_kernel(right, cases=PLAIN, backward=True)


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda attend: check_kernel(attend, cases=NO_KEYS).ok, [right, plus_inf] * 2)
    assert list(found) == [True, False] * 2


@pytest.mark.parametrize(
    ("given", "arguments", "said"),
    [
        (3, {}, "must be a function, a Backend or a file's path, not int"),
        ("none.py", {}, "no such kernel file"),
        (right, {"head_dim": 64}, "did you mean 'head_dims'"),
        (right, {"keywords": "casual"}, "did you mean 'causal'"),
        (right, {"cases": []}, "cases is empty"),
        (right, {"timeout": 0}, "positive number of seconds"),
        (right, {"profile": "smok"}, "did you mean 'smoke'"),
        (right, {"max_length": 8, "length_multiple": 16}, "takes no case"),
        (lambda q, k: q, {}, "first three parameters"),
    ],
)
def test_bad_input_is_raised(given, arguments, said):
    with pytest.raises(InputError, match=said):
        check_kernel(given, **arguments)


def test_the_manuals_examples_run():
    page = Path(__file__).parents[2] / "docs/from-python.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(blocks) == 2
    exec("\n".join(blocks), {})
