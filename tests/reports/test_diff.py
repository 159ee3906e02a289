import subprocess
import sys
from dataclasses import replace

import pytest

from attn_conformance.reports.diff import compare, diff_text

from .samples import LONG_WINDOW, PLAIN, WINDOW, mixed, run, verdict


def one(state):
    return run(verdict(PLAIN, "output", *state.split())) if state else run()


@pytest.mark.parametrize(
    ("before", "after", "section"),
    [
        ("pass", "fail nan", "regressions"),
        ("pass", "error", "regressions"),
        ("unsupported", "crash", "regressions"),
        ("fail nan", "fail unexplained", "regressions"),
        ("fail nan", "timeout nan", "regressions"),
        ("fail nan", "error", "regressions"),
        ("fail nan", "pass", "fixes"),
        ("error", "pass", "fixes"),
        ("pass", "refused", "lost"),
        ("fail nan", "unsupported", "lost"),
        ("pass", "", "lost"),
        ("crash", "", "lost"),
        ("", "fail nan", "unseen"),
        ("fail nan", "fail nan", None),
        ("pass", "pass", None),
        ("unsupported", "pass", None),
        ("unsupported", "refused", None),
        ("unsupported", "", None),
        ("", "pass", None),
    ],
)
def test_each_change_lands_in_one_section(before, after, section):
    diff = compare(one(before), one(after))
    found = [name for name in ("regressions", "fixes", "lost", "unseen") for _ in getattr(diff, name)]
    assert found == ([section] if section else [])


def test_text_groups_changes_and_names_the_smallest_case():
    old = run(verdict(LONG_WINDOW, "mask"), verdict(WINDOW, "mask"))
    new = run(*(verdict(case, "mask", "fail", "nan", message="bad\x1b key") for case in (LONG_WINDOW, WINDOW, PLAIN)))
    assert diff_text(compare(old, new)).splitlines()[:8] == [
        "Regressions (2)",
        "  alpha-flash",
        "    mask: pass -> fail (nan), 2 cases",
        f"      smallest: {WINDOW}",
        "      bad key",
        "",
        "Failing, and not run before (1)",
        "  alpha-flash",
    ]


def test_equal_runs_give_one_line():
    assert diff_text(compare(mixed(), mixed())) == "0 regressions, 0 fixes, 0 checks lost."


def test_text_says_when_the_runs_are_not_comparable():
    text = diff_text(compare(run(), replace(run(revision=2), closing=None)))
    assert "The new run is partial" in text
    assert "revision went from 1 to 2" in text


@pytest.mark.parametrize(("module", "heavy"), [("diff", {"pandas", "jinja2", "torch"}), ("export", {"torch"})])
def test_imports_stay_light(module, heavy):
    code = f"import sys, attn_conformance.reports.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not heavy & set(loaded)
