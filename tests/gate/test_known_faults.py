"""A known fault is written once, and everything that tells of it comes from there."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from gate.kit import BUILT_IN, ROOT, write_run

from attn_conformance.cases import corpus
from attn_conformance.cases.user_input import InputError
from attn_conformance.gate import expectations, shipped
from attn_conformance.gate.ruling import Gate
from attn_conformance.reports import results
from attn_conformance.reports.text import markdown_text
from attn_conformance.settings import Settings

ENTRY = '[[deviation]]\nbackend = "*"\nclause = "grad"\n'
DESCRIBED = f'{ENTRY}fault = "f"\ntitle = "Title"\nreason = "Why."\nsent = true\nlink = "https://example.org"\n'


def parse(text):
    return expectations.parse(Path("known.toml"), text)


def test_every_shipped_fault_has_its_words_and_a_title_of_its_own():
    faults = {}
    for entry in expectations.shipped():
        known = entry.known
        assert all((known.fault, known.title, known.trigger, known.senders, known.seen)), entry.place
        assert known.sent is not None and markdown_text(known.title) == known.title, entry.place
        assert faults.setdefault(known.title, known.fault) == known.fault, entry.place


def test_upstream_md_is_what_the_entries_say():
    written = runpy.run_path(str(ROOT / "scripts/findings_pages.py"))["upstream"]()
    assert written == (ROOT / "docs/upstream.md").read_text(), "run scripts/findings_pages.py"
    assert {path.stem for path in ROOT.glob("scripts/upstream/*.py")} <= {e.known.fault for e in expectations.shipped()}


def test_an_entry_that_names_a_fault_takes_its_words_and_keeps_its_own_kind_and_link():
    second, first = parse(f'{ENTRY}fault = "f"\nkind = "undocumented"\n{DESCRIBED}')
    assert second.known == replace(first.known, kind="undocumented", link=None)
    assert parse(f'{ENTRY}fault = "tall-window"')[0].known.title.startswith("A window is cut short")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (DESCRIBED * 2, "already described at known.toml:1"),
        (f'{ENTRY}fault = "g"', "no entry of the fault 'g' has a reason"),
        (f'{ENTRY}fault = "g"\ntitle = "Title"', "needs a reason"),
        (f'{ENTRY}reason = "Why."\nsent = "yes"', "known.toml:5: sent takes true or false"),
        (f'{ENTRY}reason = "Why."\nfixed = "next week"', "known.toml:5: a release is written as"),
    ],
)
def test_a_bad_entry_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        parse(text)


@pytest.mark.parametrize(
    ("name", "fault", "version", "underneath", "applies"),
    [
        ("torch-sdpa-efficient", "tall-causal", "2.14.1+cu130", "", True),
        ("torch-sdpa-efficient", "tall-causal", "2.15.0+cu130", "", False),
        ("xformers-cutlass", "tall-causal", "0.0.35", "torch 2.14.1", True),
        ("xformers-cutlass", "tall-causal", "0.0.35", "torch 2.15.0", False),
        ("torch-flex", "flex-grouped-short", "2.15.0", "Triton 3.6.0", True),
        ("torch-flex", "flex-grouped-short", "2.16.0", "Triton 3.6.0", False),
        ("cudnn-dense", "cudnn-low-logits-dq", "1.35.1", "cuDNN 9.25.1", True),
        ("cudnn-dense", "cudnn-low-logits-dq", "1.35.1", "", True),
        ("jax-cudnn", "cudnn-low-logits-dq", "0.11.2", "cuDNN 9.26.0", False),
        ("cudnn-paged", "cudnn-no-keys-unwritten", "1.35.1", "cuDNN 9.25.0", False),
    ],
)
def test_a_fault_that_is_fixed_excuses_nothing_from_that_release_on(name, fault, version, underneath, applies):
    backend = replace(BUILT_IN, name=name, version=version, underneath_release=underneath)
    assert (fault in {entry.known.fault for entry in Gate(Settings()).entries_for(backend)}) == applies


def test_a_shipped_record_is_of_one_release_of_what_lies_underneath(tmp_path, monkeypatch):
    def run_of(outcome, release):
        backend = replace(BUILT_IN, underneath_release=f"cuDNN {release}")
        return results.read(
            write_run(checks={(next(iter(corpus.select("smoke"))).id, "grad"): outcome}, backend=backend)
        )

    (tmp_path / "all.toml").write_text(DESCRIBED)
    monkeypatch.setattr(expectations, "SHIPPED", tmp_path)
    shipped.record([run_of("pass", "9.19.0")])
    assert [Gate(Settings()).rule(run_of("fail/nan", each)).exit_status for each in ("9.19.0", "9.20.0")] == [1, 0]


def test_the_readmes_findings_have_their_entries_titles():
    titles = {entry.known.fault: entry.known.title for entry in expectations.shipped()}
    rows = [line for line in (ROOT / "README.md").read_text().splitlines() if "](" in line and "`q=" in line]
    headlines = runpy.run_path(str(ROOT / "scripts/findings_pages.py"))["HEADLINES"]
    for row, (fault, name, _, cases) in zip(rows, headlines, strict=True):
        assert f"`{name}`" in row and f"| {titles[fault]} |" in row and cases in row


def test_the_entries_agree_that_no_model_makes_a_call_without_keys():
    without_keys = re.compile("no sequence has a key|call with no keys|called with no keys")
    answers = [entry.known.sent for entry in expectations.shipped() if without_keys.search(entry.known.trigger)]
    assert len(answers) > 5 and not any(answers)


def test_an_issue_in_upstream_md_names_its_entry_point_and_the_caveats_of_its_build():
    sections = (ROOT / "docs/upstream.md").read_text().split("\n## ")[1:]
    assert all("**Where.**" in section for section in sections)
    assert all("**About this build.**" in section for section in sections if section.startswith("vllm:"))
