"""A grave fault never hides behind a slight one."""

import pytest

from attn_conformance.gate.summary import blocks
from attn_conformance.reports.error_sizes import percent
from attn_conformance.reports.findings import findings_of
from attn_conformance.reports.joining import faults_of
from attn_conformance.reports.rows import rows_of
from attn_conformance.reports.text import abridged, one_line

from .samples import LONG_WINDOW, PLAIN, WINDOW, backend, run, verdict


def wrong(case, error, clause="output", diagnosis="unexplained", **fields):
    return verdict(case, clause, "fail", diagnosis, error=error, **fields)


def printed(*verdicts, verbose=False):
    return blocks(verdicts, [backend()], {}, verbose).split("\n\n")


def test_a_slight_error_and_a_gross_one_are_two_blocks_and_the_gross_one_leads():
    slight = [wrong(f"{WINDOW},seed={seed}", 0.005) for seed in range(1, 9)]
    first, second = printed(*slight, wrong(PLAIN, 0.5))
    assert "off by 50% of the right value, on this case" in first and PLAIN in first
    assert "off by 0.5% of the right value" in second and "on 8 cases" in second
    assert [each.smallest.error for each in findings_of(rows_of([run(*slight, wrong(PLAIN, 0.5))]))] == [0.5, 0.005]


def test_so_are_two_results_of_one_call():
    assert len(faults_of([wrong(PLAIN, 0.004), wrong(PLAIN, 2.0, "grad")])) == 2


def test_a_consequence_stays_with_its_cause_whatever_its_size():
    assert len(faults_of([wrong(PLAIN, 0.5), wrong(PLAIN, 0.004, "lse", follows="output")])) == 1


@pytest.mark.parametrize("diagnosis", ["unexplained", "window-off-by-one"])
def test_a_cause_gives_its_worst_case_beside_its_smallest(diagnosis):
    verdicts = wrong(WINDOW, 0.08, "output", diagnosis), wrong(LONG_WINDOW, 0.4, "output", diagnosis, message="far off")
    (block,) = printed(*verdicts)
    assert (
        f"fail on {WINDOW}" in block and f"worst: `output` is off by 40% of the right value, on {LONG_WINDOW}" in block
    )
    assert "far off" in printed(*verdicts, verbose=True)[0]


@pytest.mark.parametrize(
    "slight",
    [
        verdict(WINDOW, "isolation", "fail", "input-modified"),
        wrong(WINDOW, 0.004, "output", "narrow-scores"),
        wrong(WINDOW, 0.3, "lse", "lse-base-2"),
    ],
    ids=lambda each: f"{each.diagnosis}-{each.error}",
)
def test_a_masking_fault_is_not_perhaps_a_fault_of_another_size_or_result(slight):
    faults = faults_of([slight, wrong(WINDOW, 0.37, "mask")])
    assert [fault.perhaps for fault in faults] == [(), ()]
    assert (slight.error or 0) > 0.1 or faults[0].smallest.clause == "mask"


@pytest.mark.parametrize(("share", "words"), [(0.00035, "0.035%"), (0.5, "50%"), (12.3, "1,200%"), (1e-7, "0.00001%")])
def test_a_share_is_spelt_without_an_exponent(share, words):
    assert percent(share) == words


@pytest.mark.parametrize("cause", ["kernel.cu(41): error: identifier is undefined", "head_dim must be a power of 2"])
@pytest.mark.parametrize("before", [30, 300, 900])
def test_a_long_exception_keeps_its_cause(cause, before):
    message = f"RuntimeError: {'-I/usr/include ' * before}\x1b[1;31m{cause}\x1b[0m {'in file x.h ' * 400}(at k.py:3)"
    (block,) = printed(verdict(PLAIN, "completes", "raised", message=message))
    assert cause in block and "(at k.py:3)" in block and "RuntimeError" in block
    assert len(block) < 1200 and "[0m" not in block and "[1;31m" not in block


def test_a_short_message_is_left_whole_and_escape_codes_leave_nothing():
    assert abridged("x" * 100, 100) == "x" * 100
    assert one_line("\x1b]0;title\x07a \x1b[38;5;196mb\x1b[K\x1b(B c") == "a b c"
