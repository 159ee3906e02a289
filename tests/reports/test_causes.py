import pytest

from attn_conformance.reports.causes import causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.records import Kind, Known

from .samples import LONG_WINDOW, MASKED, PLAIN, WINDOW, verdict

KNOWN = Known(Kind.BUG, "The window is dropped.")


def test_a_fault_is_one_cause_whatever_it_breaks():
    verdicts = [
        verdict(LONG_WINDOW, "output", "fail", "window-ignored"),
        verdict(WINDOW, "output", "fail", "window-ignored", follows=Clause.MASK),
        verdict(WINDOW, "lse", "fail", "unexplained", follows=Clause.MASK),
        verdict(WINDOW, "mask", "fail", "window-ignored"),
    ]
    (cause,) = causes_of(verdicts)
    assert (cause.smallest, cause.cases) == (verdicts[3], {WINDOW, LONG_WINDOW})
    assert cause.clauses == {"output": 2, "lse": 1, "mask": 1}
    assert causes_of(reversed(verdicts)) == [cause]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ((PLAIN, "output", "fail", "nan"), verdict(PLAIN, "lse", "fail", "nan"), 1),
        ((PLAIN, "output", "fail", "nan"), verdict(MASKED, "output", "fail", "nan"), 1),
        ((PLAIN, "output", "fail", "unexplained"), verdict(MASKED, "grad", "fail", "unexplained"), 2),
        ((PLAIN, "output", "fail", "nan"), verdict(PLAIN, "output", "fail", "nan", backend="beta-op"), 2),
        ((PLAIN, "output", "fail", "nan"), verdict(MASKED, "output", "fail", "nan", known=KNOWN), 2),
        ((PLAIN, "completes", "crash"), verdict(MASKED, "completes", "timeout"), 2),
    ],
)
def test_what_is_one_cause_and_what_is_two(first, second, count):
    assert len(causes_of([verdict(*first), second])) == count


def test_a_new_failure_does_not_hide_in_the_known_one_that_it_follows():
    root = verdict(WINDOW, "mask", "fail", "window-ignored", known=KNOWN)
    assert len(causes_of([root, verdict(WINDOW, "grad", "fail", "window-ignored", follows=Clause.MASK)])) == 2


def test_exceptions_are_told_apart_by_their_words_and_not_their_numbers():
    messages = {PLAIN: "bad size 8 at 0x7fa0", MASKED: "bad size 15 at 0x55be", WINDOW: "no window"}
    causes = causes_of(verdict(case, "completes", "raised", message=text) for case, text in messages.items())
    assert [cause.cases for cause in causes] == [{PLAIN, MASKED}, {WINDOW}]
