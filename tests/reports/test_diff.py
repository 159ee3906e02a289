import subprocess
import sys
from dataclasses import replace

import pytest

from attn_conformance.reports.changes import changes_text
from attn_conformance.reports.diff import compare

from .samples import LONG_WINDOW, PLAIN, WINDOW, mixed, run, verdict


def diff_text(old, new):
    return changes_text(compare(old, new), old, new)


def one(state):
    return run(verdict(PLAIN, "output", *state.split())) if state else run()


@pytest.mark.parametrize(
    ("before", "after", "move", "is_worse"),
    [
        ("fail nan", "timeout nan", "altered", True),
        ("fail nan", "error", "altered", True),
        ("error", "pass", "fixed", False),
        ("pass", "", "lost", True),
        ("crash", "", "lost", True),
        ("", "fail nan", "unseen", False),
        ("unsupported", "", None, False),
        ("", "pass", None, False),
    ],
)
def test_what_only_two_runs_can_show(before, after, move, is_worse):
    """A lock holds no error, and a gate may run fewer cases. tests/gate/test_one_comparison.py has the rest."""
    diff = compare(one(before), one(after))
    assert [change.move for change in diff.changes] == ([move] if move else [])
    assert diff.is_worse == is_worse


def test_text_has_a_block_for_each_cause_and_counts_those():
    checks = [(case, clause) for case in (LONG_WINDOW, WINDOW) for clause in ("output", "mask")]
    said = {"message": "bad\x1b key", "explanation": "no window"}
    old = run(*(verdict(*check) for check in checks), verdict(PLAIN, "lse", "fail", "nan"), verdict(PLAIN, "grad"))
    new = run(*(verdict(*check, "fail", "window-ignored", **said) for check in checks), verdict(PLAIN, "lse"))
    assert diff_text(old, new).split("\n\n") == [
        f"Regression: alpha-flash: no window [window-ignored]\n  `output`, `mask` on 2 cases, from {WINDOW}\n  bad key",
        f"Fix: alpha-flash: lse: fail [nan]\n  `lse` on 1 case, from {PLAIN}",
        f"No longer judged: alpha-flash: No verdict now\n  `grad` on 1 case, from {PLAIN}",
        "1 regression, 1 fix, 1 loss of coverage.",
    ]


def test_a_cause_that_still_fails_on_some_case_is_no_fix():
    fault = ("output", "fail", "window-ignored")
    old = run(*(verdict(case, *fault, explanation="no window") for case in (LONG_WINDOW, WINDOW)))
    new = run(verdict(LONG_WINDOW, *fault, explanation="no window"), verdict(WINDOW, "output"))
    assert diff_text(old, new).splitlines() == [
        "Mended on some checks: alpha-flash: no window [window-ignored]",
        f"  `output` on 1 case, from {WINDOW}",
        "  Still failing: 1 case.",
        "",
        "0 regressions, 0 fixes, 1 fault mended on some checks.",
    ]
    assert not compare(old, new).is_worse


@pytest.mark.parametrize(
    ("outcome", "heading", "note"),
    [
        ("pass", "Fix", None),
        ("unjudged", "Fix", "Not proved right: 1 case."),
        (None, "Fix", "Not proved right: 1 case."),
        ("fail", "Mended on some checks", "Still failing: 1 case."),
        ("unsupported", "Mended on some checks", "No longer judged: 1 case."),
    ],
)
def test_a_fix_claims_no_more_than_was_judged(outcome, heading, note):
    fault = ("fail", "window-ignored")
    old = run(verdict(WINDOW, "output", *fault), verdict(WINDOW, "mask", *fault))
    now = fault if outcome == "fail" else [outcome]
    mask = [verdict(WINDOW, "mask", *now)] if outcome else []
    new = run(verdict(WINDOW, "output"), *mask)
    first, _, *notes = diff_text(old, new).split("\n\n")[-2].splitlines()
    assert first.startswith(f"{heading}: ")
    assert notes == ([f"  {note}"] if note else [])


def test_equal_runs_give_one_line():
    assert diff_text(mixed(), mixed()) == "0 regressions, 0 fixes."


def test_text_says_when_the_runs_are_not_comparable():
    text = diff_text(run(), replace(run(revision=2), closing=None))
    assert "The new run is partial" in text
    assert "revision went from 1 to 2" in text


@pytest.mark.parametrize(("module", "heavy"), [("changes", {"pandas", "jinja2", "torch"}), ("export", {"torch"})])
def test_imports_stay_light(module, heavy):
    code = f"import sys, attn_conformance.reports.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not heavy & set(loaded)
