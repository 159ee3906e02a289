import pytest

from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.conventions import behaviours, merge_fixup
from attn_conformance.reports.records import Element, Reason
from attn_conformance.reports.rows import rows_of

from .samples import MASKED, NO_KEYS, PLAIN, WINDOW, backend, run, verdict


def seen(clause, *verdicts, base="e"):
    (row,) = rows_of([run(*verdicts, backends=(backend(lse_base=base),))])
    return [f"{b.value} {b.when}".strip() for b in behaviours(row, Clause(clause))]


def test_a_kernel_can_have_several_behaviours():
    verdicts = verdict(MASKED, "empty-lse"), verdict(NO_KEYS, "empty-lse", "fail", "lse-plus-inf")
    assert sorted(seen("empty-lse", *verdicts)) == ["+inf at Sk = 0", "-inf"]


@pytest.mark.parametrize(
    ("base", "values", "text"),
    [
        ("e", ("0", "0"), "0"),
        ("e", ("0", "1.5"), "finite"),
        ("2", ("-34652.5", "-34652.5"), "-49993"),
        ("2", ("-34652.5", "-34655"), "near -50000"),
    ],
)
def test_a_constant_finite_lse_is_quoted_in_its_native_base(base, values, text):
    verdicts = (
        verdict(case, "empty-lse", "fail", "lse-finite", element=Element("lse[0]", "-inf", value))
        for case, value in zip((MASKED, NO_KEYS), values, strict=True)
    )
    assert seen("empty-lse", *verdicts, base=base) == [text]


def test_a_pass_with_sinks_does_not_show_minus_infinity():
    assert seen("empty-lse", verdict(f"{MASKED},sinks=1", "empty-lse")) == []


def test_a_crash_without_keys_is_a_behaviour_but_another_crash_is_not():
    assert seen("empty-output", verdict(NO_KEYS, "completes", "crash")) == ["crashes at Sk = 0"]
    assert seen("empty-output", verdict(PLAIN, "completes", "crash")) == []


@pytest.mark.parametrize(
    ("base", "merges", "steps"),
    [
        ("e", [], ["not tested"]),
        ("e", [("unsupported", None)], ["not tested"]),
        ("e", [("pass", None), ("unsupported", None)], ["none needed"]),
        ("2", [("pass", None)], ["multiply by ln 2"]),
        ("2", [], ["multiply by ln 2", "not tested"]),
        ("2", [("fail", "below -3e4 to -inf")], ["multiply by ln 2", "below -3e4 to -inf"]),
        ("e", [("fail", "none is enough"), ("fail", "+inf to -inf")], ["+inf to -inf", "no fix-up helps"]),
        ("e", [("pass", None), ("crash", None), ("fail", None)], ["none needed", "crashes", "fails"]),
        ("e", [("raised", None)], ["raises"]),
    ],
)
def test_merge_fixup(base, merges, steps):
    verdicts = (
        verdict(case, "merge", outcome, fixup=fixup)
        for case, (outcome, fixup) in zip((PLAIN, MASKED, WINDOW), merges, strict=False)
    )
    (row,) = rows_of([run(*verdicts, backends=(backend(lse_base=base),))])
    assert [step.text for step in merge_fixup(row)] == steps


def test_a_part_without_keys_is_named_when_the_call_on_it_ends():
    (row,) = rows_of([run(verdict("q=1,kv=8,h=2,d=16,dtype=fp32,parts=0+8", "merge", "raised"))])
    assert [step.text for step in merge_fixup(row)] == ["raises at Sk = 0"]


def test_a_merge_op_needs_no_fixup_and_says_what_it_takes():
    verdicts = (verdict(PLAIN, "merge", "fail"), verdict(PLAIN, "output", "unsupported", reason=Reason.ONLY_MERGES))
    (row,) = rows_of([run(*verdicts, backends=(backend(lse_base="2"),))])
    assert [step.text for step in merge_fixup(row)] == ["takes LSE in base 2"]


def test_a_few_other_values_do_not_hide_a_sentinel():
    verdicts = (
        verdict(f"{NO_KEYS},seed={n + 1}", "empty-lse", "fail", "lse-finite", element=Element("lse[0]", "-inf", value))
        for n, value in enumerate(["4.7", *["-50000"] * 19])
    )
    assert seen("empty-lse", *verdicts) == ["mostly near -50000 at Sk = 0"]


def test_a_wrong_gradient_is_not_quoted_as_a_constant():
    verdicts = (verdict(c, "empty-grad", "fail", element=Element("dq[0]", "0", "-0.27")) for c in (MASKED, WINDOW))
    assert seen("empty-grad", *verdicts) == ["wrong"]


def test_merges_that_pass_do_not_vouch_for_a_wrong_empty_lse():
    (row,) = rows_of([run(verdict(PLAIN, "merge"), verdict(MASKED, "empty-lse", "fail", "lse-plus-inf"))])
    assert [step.text for step in merge_fixup(row)] == ["untested on empty rows"]
