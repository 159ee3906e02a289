"""The runs under docs/matrix. Each is held to its own header, so that the corpus can grow without a new run."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from attn_conformance.backends import discovery
from attn_conformance.backends.memory import ran_out
from attn_conformance.cases import corpus
from attn_conformance.gate.ruling import Gate, Standing
from attn_conformance.reports import results
from attn_conformance.reports.choosing.needs import Rank
from attn_conformance.reports.issue import issue_text
from attn_conformance.reports.records import BROKEN
from attn_conformance.settings import Settings

from . import rederiving
from .browsing import open_view, words
from .choosing import answers_of

DOCS = Path(__file__).parents[2] / "docs"
RUNS = sorted(DOCS.glob("matrix/*.jsonl.xz"))


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.name)
def test_a_published_run_is_whole_and_known_and_the_chooser_is_true_to_it(path):
    run = results.read(path)
    assert not run.partial and run.header.filters.keys() <= {"model"}
    assert run.header.model or run.header.profile in ("standard", "gate")
    assert run.header.revision <= corpus.REVISION
    assert run.header.cases == run.closing.cases
    if run.header.profile != "gate":  # where one fitted case can stand in for several, which then have no verdict
        for _, verdicts in run.by_backend():
            assert len({verdict.case for verdict in verdicts}) >= run.header.cases
    gate = Gate(Settings())
    assert not gate.rule(run).verdicts[Standing.NEW]
    failures = [verdict for verdict in run.verdicts if verdict.outcome in BROKEN]
    labelled = gate.relabel(replace(run, verdicts=failures)).verdicts
    assert labelled == failures, "an entry has changed; run make matrix"
    endings = {verdict.trial for verdict in failures if verdict.script}
    assert all(each.startswith("In a fresh process the script fails: ") and not ran_out(each) for each in endings)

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


def test_the_published_page_answers_for_six_models_and_warns_of_the_window(browser):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(f"{(DOCS / 'matrix/index.html').as_uri()}#view=choose&needs=model=Phi-3-mini-4k")
        page.wait_for_selector("body[data-ready]")
        offered = set(page.get_by_label("Model", exact=True).locator("option[value^=model]").all_inner_texts())
        assert offered == {header.model.name for path in RUNS if (header := next(results.stream(path))).model}
        assert offered >= {"Llama-3.1-8B", "Qwen2.5-7B", "Phi-3-mini-4k", "gemma-3-1b", "gpt-oss-20b", "DeepSeek-V3"}

        def choice(rank, name):
            return words(page.locator(f'[data-rank="{rank:d}"] [data-row^="{name}@"]'))

        assert "A sliding window lets queries see later keys" in choice(Rank.FAULTY, "vllm-fa3-paged-graph")
        page.get_by_label("Model", exact=True).select_option("Qwen2.5-7B")
        assert "Unsupported group_size: 7" in choice(Rank.DECLINED, "flashinfer-decode@0.7.8")

        open_view(page, "Findings")
        titles = page.locator(".finding .diagnosis").all_inner_texts()
        assert len(titles) == len(set(titles)) and "No option or shape" not in words(page.locator("#findings"))
