"""Green needs evidence for all that a kernel declares, and the last lines say how much was asked."""

from dataclasses import replace

import pytest
from gate.kit import EMPTY, MINE, PLAIN, write_run

from attn_conformance.reports.aims import aims_lines
from attn_conformance.reports.records import FamilyAims

PASSING = {(case, clause): "pass" for case in (PLAIN, EMPTY) for clause in ("output", "completes")}
AIMS = (FamilyAims("ordinary", 40, 40), FamilyAims("windows", 60, 0, "takes no window"))


@pytest.mark.parametrize(
    ("term", "case", "clause", "remedy"),
    [
        ("sinks", f"{PLAIN},sinks=1", "output", "drop the keyword sinks"),
        ("alibi", f"{PLAIN},alibi=1", "output", "drop the keyword alibi_slopes"),
        ("dtype=fp16", PLAIN.replace("fp32", "fp16"), "output", "leave it out of dtypes="),
        ("d=96", PLAIN.replace("d=16", "d=96"), "output", "leave it out of head_dims="),
        ("batch", f"{PLAIN},b=2", "output", "refuse every batch"),
        ("backward", PLAIN, "grad", "leave out backward=True"),
    ],
)
def test_what_was_declared_and_never_judged_leaves_no_verdict(cli, term, case, clause, remedy):
    def gate(outcome, more=(), **fields):
        checks = PASSING | {(case, "completes"): "pass", (case, clause): outcome} | dict(more)
        return cli(
            "report", write_run(checks=checks, backend=replace(MINE, declares=("causal", term)), **fields), "--gate"
        )

    assert gate("pass").status == 0
    for outcome in (None, "unsupported", "refused"):
        status, text = gate(outcome)
        assert status == 2 and f"mine declares {term}, and was never judged" in text and remedy in text
    assert gate("unjudged").status == 2
    assert gate(None, filters={"family": ["gqa"]}).status == 0
    assert gate(None, {(EMPTY, "output"): "fail/nan"}).status == 1


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({}, 0, "Aims asked: 40 of 100\nLost: windows (takes no window)\n"),
        ({"declares": ()}, 1, "was accepted with causal, and now rules that out"),
        ({"aims": (replace(AIMS[0], asked=31), AIMS[1])}, 1, "was asked 40 aims of standard when accepted"),
        ({"aims": (AIMS[0], replace(AIMS[1], asked=60))}, 0, "Aims asked: 100 of 100\n"),
    ],
)
def test_a_narrower_domain_is_lost_coverage_though_every_check_passes(cli, fields, status, words):
    backend = replace(MINE, declares=("causal",), aims=AIMS)
    cli("accept", write_run(checks=PASSING, backend=backend), "--expectations=known.toml")
    said = cli("report", write_run(checks=PASSING, backend=replace(backend, **fields)), "--expectations=known.toml")
    assert said.status == status and words in said.text


def test_many_backends_get_a_few_lines():
    def aims(number):
        return FamilyAims("ordinary", 40, 10 + number), FamilyAims(f"family-{number}", 60, 0, f"takes no {number}")

    backends = [replace(MINE, name=f"k{number}", aims=aims(number)) for number in range(25)]
    lines = aims_lines(backends)
    assert lines[0] == "Aims asked: from 10 of 100 on k0 to 34 on k24" and len(lines) == 6
    assert lines[1] == "Lost on k0: family-0 (takes no 0)"
    assert sum(line.startswith("Aims asked of") for line in aims_lines(backends, verbose=True)) == 25
