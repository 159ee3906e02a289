"""The runs under docs/matrix. Each is held to its own header, so that the corpus can grow without a new run."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from attn_conformance.backends import discovery
from attn_conformance.cases import corpus
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.reports import results
from attn_conformance.reports.issue import issue_text
from attn_conformance.reports.records import BROKEN
from attn_conformance.settings import Settings

from . import rederiving
from .choosing import answers_of

DOCS = Path(__file__).parents[2] / "docs"
RUNS = sorted(DOCS.glob("matrix/*.jsonl.xz"))


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.name)
def test_a_published_run_is_whole_and_known_and_the_chooser_is_true_to_it(path):
    run = results.read(path)
    assert not run.partial and run.header.filters.keys() <= {"model"}
    assert run.header.model or run.header.profile in ("standard", "gate")
    assert run.header.revision <= corpus.REVISION
    for _, verdicts in run.by_backend():
        assert len({verdict.case for verdict in verdicts}) >= run.header.cases == run.closing.cases
    gate = Gate(Settings())
    assert not gate.rule(run).verdicts[Standing.NEW]
    failures = [verdict for verdict in run.verdicts if verdict.outcome in BROKEN]
    labelled = gate.relabel(replace(run, verdicts=failures)).verdicts
    assert labelled == failures, "an entry has changed; run scripts/relabel_stored.py and make matrix"
    assert not any(verdict.script and verdict.trial.startswith("There is no") for verdict in failures)

    answers = answers_of([run], gate.entries_for)
    for own in answers.rows:
        rederiving.check_row(own, answers, gate.entries_for(own.row.info))
        for cause in own.row.causes:
            title = issue_text(cause, own.row.info, run.header).partition("\n")[0]
            assert title.endswith(cause.smallest.known.title) and "\\" not in title and "&#" not in title


def listed_as_unpublished():
    section = (DOCS / "limits.md").read_text().split("### Rows with no published run")[1].split("\n#")[0]
    first_cells = re.findall(r"(?m)^\| (`[^|]*)\|", section)
    return set(re.findall(r"`([^`]+)`", " ".join(first_cells)))


def test_every_backend_has_a_published_run_or_is_listed_as_having_none():
    published = {b.name for path in RUNS for b in next(results.stream(path)).backends if not b.absent}
    built_in = {backend.name for source in discovery.BUILT_IN for backend in discovery.built_in(source)}
    listed = listed_as_unpublished()
    # Only an installed engine can name the rows of its registry.
    built_in |= {name for name in published | listed if name.startswith(tuple(discovery.REGISTRIES.values()))}
    assert published <= built_in
    assert built_in - published == listed


def test_the_docs_stay_under_6_mb():
    assert sum(path.stat().st_size for path in DOCS.rglob("*") if path.is_file()) < 6e6
