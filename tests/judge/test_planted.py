"""The corpus and the judge, against kernels whose faults are known."""

from functools import cache

import pytest
from planted import sizes
from planted.faults import FAMILIES, FAULTS
from planted.harness import failures, run, why_not
from planted.hunt import hunt
from planted.styles import STYLES

from attn_conformance.cases import Case, corpus, families, features
from attn_conformance.reports.clauses import SPOT_CHECKS, Clause
from attn_conformance.reports.diagnoses import DIAGNOSES
from attn_conformance.reports.records import Outcome

# A search takes seconds to reach these. One that has left the corpus, or no longer shows its fault, only loses time.
FOUND_LATE = {
    "accumulator-16-bit": "q=2,kv=4099,h=2,d=128,dtype=bf16",
    "dq-accumulator-16-bit": "q=17,kv=4099,h=2,d=128,dtype=bf16",
    "fp16-p-through-bf16": "q=17,kv=4099,h=2,d=64,dtype=fp16",
    "divisor-epsilon": "q=1,kv=9,h=2,d=32,dtype=fp32,parts=0+9",
}


def likeliest_first(family, fault):
    cases = _in_order(family)
    late = fault.name in FOUND_LATE and Case.parse(FOUND_LATE[fault.name])
    return {late: cases[late]} | cases if late in cases else cases


@cache
def _in_order(family):
    """The cases that should catch a family's faults: its own, then the rest of `standard`, each cheapest first."""
    own = set(corpus.family("split-kv" if family == "precision" else family))
    cases = own if family in families.DEEP else corpus.select("standard")
    profile = "deep" if family in families.DEEP else "standard"
    return dict.fromkeys(sorted(cases, key=lambda case: (case not in own, case.scores, case.id)), profile)


@pytest.mark.parametrize(
    ("family", "fault"), [pytest.param(family, f, id=f.name) for family, faults in FAMILIES.items() for f in faults]
)
def test_the_corpus_catches_and_names_each_fault(family, fault):
    (record,) = hunt([fault], likeliest_first(family, fault), enough=1)
    assert record.example, f"no case breaks {fault.clause} with the diagnosis {fault.diagnosis}: {record.given}"
    assert not record.wrong
    assert not failures(run(fault.mended, record.example))


def test_a_fault_of_size_is_out_of_reach_of_the_small_families():
    large = {*sizes.FAMILIES, *families.FOR_GPUS, "crossings", "one-query-tiles"}
    small = [case for case, family in corpus.select("standard").items() if family not in large]
    faults = [fault for faults in sizes.FAMILIES.values() for fault in faults]
    assert len(small) > 2800
    assert [fault.name for fault in faults if any(map(fault.may_show, small))] == []


def test_every_diagnosis_has_a_planted_fault():
    planted = {fault.diagnosis or "unexplained" for fault in FAULTS.values()}
    assert planted == set(DIAGNOSES) - set(features.BY_KEY["extension"].diagnoses)  # tests/variants plants those


@pytest.mark.parametrize("name", STYLES)
def test_a_correct_style_passes_a_sample_of_the_corpus(name):
    kernel, passed = STYLES[name], set()
    cases = [case for case in corpus.select("smoke") if not why_not(kernel, case) and case.scores < 10_000]
    for case in cases[:: len(kernel.capabilities.dtypes) + 1]:
        verdicts = run(kernel, case)
        assert not failures(verdicts)
        passed |= {clause for clause, verdict in verdicts.items() if verdict.outcome == Outcome.PASS}
    # Only the runner asks for the spot checks, and these kernels neither drop nor append.
    assert passed == set(Clause) - {*SPOT_CHECKS, Clause.DROPOUT, Clause.CACHE}


@pytest.mark.parametrize(
    ("name", "case"), [("tf32", "q=193,kv=320,h=2,d=32,dtype=fp32"), ("scaled-q", "q=130,kv=2099,h=2,d=8,dtype=fp16")]
)
def test_rounding_shared_by_a_rows_keys_is_no_systematic_error(name, case):
    assert run(STYLES[name], Case.parse(case))[Clause.LSE].outcome == Outcome.PASS


def test_a_backward_pass_that_skips_every_live_row_is_not_blamed_on_the_lse():
    verdict = run(FAULTS["backward-stops-at-2048-queries"].kernel, "q=2100,kv=9,h=1,d=64,dtype=fp16,causal=br")
    assert (verdict[Clause.LSE_GRAD].outcome, verdict[Clause.LSE_GRAD].diagnosis) == (Outcome.FAIL, "unexplained")


def test_truncation_on_every_key_of_a_long_row_is_no_systematic_error():
    assert run(STYLES["tf32"], "q=16,kv=16384,h=1,d=16,dtype=fp32")[Clause.LSE_GRAD].outcome == Outcome.PASS


def test_narrow_scores_may_be_off_by_more_than_one():
    case = Case.parse("q=200,kv=5,h=4,d=32,dtype=fp16,scale=1,logits=10000")
    assert not failures(run(STYLES["scores16"], case))
