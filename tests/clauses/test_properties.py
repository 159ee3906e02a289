"""The properties are measured on every kernel, and fail only one that claims them."""

import subprocess
import sys

import pytest

from attn_conformance.cases import Case, corpus
from attn_conformance.cli import main
from attn_conformance.reports.clauses import SPOT_CHECKS

ONE, BATCH = "q=5,kv=9,h=2,d=16,dtype=fp32,causal=br", "q=5,kv=9,h=2,d=16,dtype=fp32,b=3,mask=random"
KEYWORDS = "scale, causal, mask"
RIGHT = "out, lse = right(q, k, v, scale=scale, causal=causal, mask=mask)\nreturn out"


def nudged(when):
    """Right within the budget, and one bit off where `when` holds."""
    return f"{RIGHT} * torch.where(torch.as_tensor({when}), 1 + 2**-23, 1.0)"


BACKWARD = """
out, lse = right(q, k, v, scale=scale, causal=causal)
if out.requires_grad: out.register_hook(lambda x: x * (1 + 2**-23 * torch.randint(2, x.shape)))
return out
"""
FAULTS = {
    "forward": (nudged("torch.rand(q.shape) < 0.5"), ONE, "deterministic", "forward-varies"),
    "backward": (BACKWARD, ONE, "deterministic", "backward-varies"),
    "batch size": (nudged("len(q) > 1"), ONE, "batch-invariant", "batch-dependent"),
    "place": (nudged("torch.arange(len(q)).view(-1, 1, 1, 1) == 0"), BATCH, "batch-invariant", "batch-dependent"),
}


def test_a_sound_kernel_keeps_its_claims(write_kernel, judge_cases):
    kernel = write_kernel(RIGHT, KEYWORDS, "backward=True, deterministic=True, batch_invariant=True")
    finished = judge_cases(kernel, [ONE, BATCH])
    assert finished.status == 0
    assert [*finished.outcomes("deterministic").values(), *finished.outcomes("batch-invariant").values()] == [
        "pass"
    ] * 4
    assert finished.outcomes("decode-invariant") == {ONE: "pass"}
    assert {*finished.outcomes("stream").values(), *finished.outcomes("graph").values()} == {"unsupported"}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_a_claim_makes_changing_bits_a_failure(write_kernel, judge_cases, tmp_path, fault):
    body, case, clause, diagnosis = FAULTS[fault]
    finished = judge_cases(write_kernel(body, KEYWORDS, "backward=True"), [case])
    assert (
        finished.status == 0
        and finished.outcomes(clause) == {case: "varies"}
        and f"varies: {clause}" in finished.printed
    )
    claim = f"backward=True, {clause.replace('-', '_')}=True"
    finished = judge_cases(write_kernel(body, KEYWORDS, claim), [case])
    assert finished.status == 1 and finished.failures() == {(clause, diagnosis)}
    if fault in ("backward", "place"):
        (tmp_path / "repro.py").write_text(next(v.script for v in finished.run.verdicts if v.script))
        assert (
            "differs between"
            in subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True).stderr
        )


GROSS = {
    "repeat-wrong": ("deterministic", "state['calls'] = state.get('calls', 0) + 1", "state['calls'] == 3", "math.nan"),
    "batch-wrong": ("batch-invariant", "", "torch.arange(len(q)).view(-1, 1, 1, 1) == 17", "0.0"),
    "decode-wrong": ("decode-invariant", "", "q.shape[1] == 1", "1.1"),
}


@pytest.mark.parametrize("diagnosis", GROSS)
def test_only_rounding_may_vary(write_kernel, judge_cases, diagnosis):
    clause, first, when, factor = GROSS[diagnosis]
    kernel = write_kernel(f"{first}\n{RIGHT} * torch.where(torch.as_tensor({when}), {factor}, 1.0)", KEYWORDS)
    finished = judge_cases(kernel, [ONE], f"--clause={clause}")
    assert finished.status == 1 and finished.failures() == {(clause, diagnosis)}


WRONG_LSE_AND_THEN_OUTPUT = """
out, lse = right(q, k, v, scale=scale, causal=causal, mask=mask)
first = state.setdefault("first", q[0].clone())
if len(q) == 1: return out, lse + 1
return (out if torch.equal(q[0], first) else out + 1), lse
"""


def test_a_wrong_output_in_a_later_batch_speaks_before_a_wrong_lse(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(WRONG_LSE_AND_THEN_OUTPUT, KEYWORDS), [BATCH], "--clause=batch-invariant")
    [failure] = [verdict for verdict in finished.run.verdicts if verdict.outcome == "fail"]
    assert failure.diagnosis == "batch-wrong"
    assert failure.element.where.startswith("out[")


def test_decode_is_compared_with_prefill_and_fails_nothing(write_kernel, judge_cases):
    kernel = write_kernel(nudged("q.shape[1] == 1"), KEYWORDS, "deterministic=True, batch_invariant=True")
    finished = judge_cases(kernel, [ONE])
    assert finished.status == 0 and finished.outcomes("decode-invariant") == {ONE: "varies"}


@pytest.mark.parametrize(
    ("death", "status", "outcome"), [("os.abort()", 1, "crash"), ("raise ValueError('too many')", 0, "unsupported")]
)
def test_of_deaths_on_an_unclaimed_property_only_a_crash_counts(write_kernel, judge_cases, death, status, outcome):
    finished = judge_cases(write_kernel(f"if len(q) > 1: {death}\n{RIGHT}", KEYWORDS), [ONE])
    assert finished.status == status and finished.outcomes("isolation") == {ONE: "pass"}
    assert finished.outcomes("batch-invariant") == {ONE: outcome}


def test_a_lock_holds_a_claim_and_no_other_property(write_kernel, judge_cases, tmp_path):
    expectations, varying = f"--expectations={tmp_path / 'known.toml'}", FAULTS["forward"][0]
    for options, status in (("", 0), ("deterministic=True", 1)):
        judge_cases(write_kernel(RIGHT, KEYWORDS, options), [ONE])
        assert main(["accept", str(tmp_path / "out"), expectations]) == 0
        (tmp_path / "out/results.jsonl").replace(tmp_path / "before.jsonl")
        assert judge_cases(write_kernel(varying, KEYWORDS), [ONE], expectations).status == status
        assert main(["diff", str(tmp_path / "before.jsonl"), str(tmp_path / "out")]) == status


def test_standard_has_races_to_lose():
    large = [case for case in corpus.select() if case.scores > 2**17]
    assert {case.reuse for case in large} >= {"repeat", "dirty", "graph"}


def test_a_profile_makes_spot_checks_on_smoke_and_a_sample(write_kernel, judge_cases):
    finished = judge_cases(write_kernel(RIGHT, KEYWORDS, "dtypes=['fp32']"), [], "--family=tile-edges")
    ran = {Case.parse(case) for case, outcome in finished.outcomes("completes").items() if outcome == "pass"}
    checked = {Case.parse(v.case) for v in finished.run.verdicts if v.clause in SPOT_CHECKS and v.outcome == "pass"}
    assert ran & corpus.select("smoke").keys() < checked < ran


def test_only_a_claim_is_worth_compiling_another_variant(write_kernel, judge_cases):
    for claim, outcome in (("", "unsupported"), ("batch_invariant=True", "pass")):
        kernel = write_kernel(RIGHT, KEYWORDS, f"variant=lambda case: case.batch, {claim}")
        assert judge_cases(kernel, [ONE]).outcomes("batch-invariant") == {ONE: outcome}
