"""The Markdown of an issue, from records alone."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies
from markdown_it import MarkdownIt

from attn_conformance.cases import Case, corpus, ids
from attn_conformance.reports import case_words
from attn_conformance.reports.causes import causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.issue import NOT_STANDALONE, issue_text
from attn_conformance.reports.records import Kind, Known, Picture
from attn_conformance.reports.releases import with_library
from attn_conformance.reports.text import markdown_text, one_line

from . import samples


def issue(*verdicts, others=()):
    header = replace(samples.mixed().header, machine={"torch": "2.11.0", "driver": "580.1"})
    (cause,) = causes_of(verdicts)
    return issue_text(cause, header.backends[0], header, others)


def test_an_issue_has_all_that_a_maintainer_needs():
    failing = [v for v in samples.mixed().verdicts if v.diagnosis == "window-ignored"]
    passing = [samples.WINDOW.removesuffix(",window=1:0"), samples.WINDOW.replace("kv=6", "kv=1"), samples.PLAIN]
    text = issue(*failing, others=[samples.verdict(case, "mask") for case in passing])
    assert text.startswith("# alpha.flash: The window is ignored, with fewer queries than keys\n")
    assert re.findall("(?m)^## (.*)", text) == ["Expected", "Actual", "Trigger", "Versions", "Script"]
    assert "1 sequence of 4 queries and 6 keys, 1 head, head dim 16, fp16, a window of 1 key to the left and 0" in text
    assert (
        "any one of these changes: 1 key; no window." in text
        and "Seen only with a window and fewer queries than keys: on 2 of 2" in text
    )
    assert all(part in text for part in ("alpha: 1.9", "torch: 2.11.0", "H200 (sm90)", samples.LINK, "++++#-"))
    assert text.endswith(f"```python\n{samples.SCRIPT}```\n") and "not standalone" not in text


def test_an_error_is_no_share_of_a_right_value_of_0():
    for clause, is_said in (("output", True), ("empty-output", False)):
        assert ("off by 50%" in issue(samples.verdict(samples.MASKED, clause, "fail", error=0.5))) == is_said


def test_a_mask_is_drawn_only_if_it_shows_the_fault():
    for keys, drawn in (("#.", False), ("#+", True)):
        verdict = samples.verdict(samples.PLAIN, "mask", "fail", picture=Picture("mask", "keys", (1, 2), (keys,)))
        assert ("attended as asked" in issue(verdict)) == drawn


def test_every_clause_says_what_was_expected():
    texts = [issue(samples.verdict(samples.PLAIN, clause, "fail", "unexplained")) for clause in Clause]
    assert len({text.split("\n\n")[2] for text in texts}) == len(Clause)
    assert all("hold no script" in text for text in texts)


def test_what_a_script_lacks_is_said_in_the_text():
    for script, said in ((f"{NOT_STANDALONE}it imports ext.\n", "ext."), ("import attn_conformance\n", "attn-conf")):
        text = issue(samples.verdict(samples.PLAIN, "completes", "crash", script=script))
        assert f"not standalone:** it imports {said}" in text


def test_text_from_a_results_file_stays_text():
    run = samples.hostile()[0]
    script = f"'''\n```\n````\n{samples.HOSTILE}'''\n"
    verdict = run.verdicts[0]
    verdict = replace(verdict, script=script, message="```", picture=replace(verdict.picture, kind="mask"))
    tokens = MarkdownIt().parse(issue_text(*causes_of([verdict]), run.header.backends[0], run.header))
    assert [token.content for token in tokens if token.info == "python"] == [script]
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "code_inline"}
    assert sum(token.type == "heading_open" for token in tokens) == 6


def test_a_known_fault_is_told_in_its_entrys_words_with_the_builds_caveats():
    known = Known(
        Kind.BUG,
        "dQ is wrong.",
        title="A strided q_view > 1 is wrong",
        trigger="A view.",
        sent=True,
        fixed="cuDNN 9.26",
    )
    case = f"{samples.PLAIN},views=packed+plain+plain+plain"
    failure = samples.verdict(case, "grad", "fail", known=known, trial="There is no script, since it passed.")
    info = samples.backend(
        warnings=("built with few head dims",), underneath="cuDNN", underneath_release="cuDNN 9.19.0"
    )
    text = issue_text(*causes_of([failure]), info, samples.mixed().header)
    assert text.startswith("# alpha-flash: A strided q_view > 1 is wrong\n")
    said = (
        "A view.",
        "such a call? Yes.",
        "Q as a part of a QKV buffer",
        "are the gradients of",
        "underneath: cuDNN 9.19.0",
    )
    for part in (*said, "About this build: built with few head dims.", "Fixed in cuDNN 9.26.", "since it passed."):
        assert part in text


def test_a_title_without_a_diagnosis_names_the_result_and_the_option():
    text = issue(samples.verdict(f"{samples.PLAIN},softcap=30.0", "grad", "fail", "unexplained"))
    assert re.match(r"# alpha.flash: the gradients are wrong, with a softcap of 30(\.0)?\n", text)


def test_a_script_says_whether_it_was_tried_and_what_it_printed():
    def about_the_script(trial):
        failure = samples.verdict(samples.PLAIN, "output", "fail", script=samples.SCRIPT, trial=trial)
        return issue(failure).partition("## Script")[2]

    assert "has not been tried in a fresh process" in about_the_script("")
    tried = about_the_script("In a fresh process the script fails: AssertionError: out[0, 1]: 2")
    assert "script fails:\n\n```text\nAssertionError: out[0, 1]: 2\n```" in tried and "not been tried" not in tried


def test_a_fault_without_a_script_gives_the_commands_that_show_it():
    known = Known(Kind.BUG, "Wrong.", confirm="wrong_call")
    text = issue(samples.verdict(samples.PLAIN, "bounds", "fail", known=known))
    assert f"repro --backend alpha-flash --case {samples.PLAIN} --clause bounds\n" in text
    assert "python scripts/confirm/run.py alpha-flash=wrong_call\n" in text


def test_the_trigger_of_an_empty_row_is_that_of_its_card():
    text = issue(*(samples.verdict(case, "empty-output", "fail", "nan") for case in (samples.NO_KEYS, samples.MASKED)))
    assert "Seen only with a query that sees no key: on 2 of 2" in text


@pytest.mark.parametrize(
    ("failing", "passing", "changes"),
    [
        ("bias=everything", ["bias=low"], []),
        ("softcap=2", ["softcap=30", ""], ["no softcap"]),
        ("views=inner+plain+plain+plain", ["views=plain+strided+plain+plain"], []),
        ("views=inner+plain+plain+plain", ["views=strided+plain+plain+plain"], ["Q with a gap after each token"]),
    ],
)
def test_a_change_that_passes_is_one_change_that_the_words_show(failing, passing, changes):
    failing, *passing = (Case.parse(f"{samples.PLAIN},{option}".strip(",")).id for option in (failing, *passing))
    assert case_words.passing_changes(failing, set(passing)) == changes


def test_a_release_is_named_without_the_major_version_of_its_row():
    assert with_library("2.8.3", "flash-attn 3") == "flash-attn 2.8.3"


def test_every_key_and_view_of_a_case_has_words():
    assert set(ids.KEYS) == case_words.WORDED_KEYS
    for case in corpus.select("deep"):
        assert "=" not in case_words.in_words(case)


@given(strategies.text(alphabet="a1 _*[]()<>&#;:!\\`~|/-+=.x", max_size=14))
@settings(max_examples=400, derandomize=True, database=None, deadline=None)
def test_escaping_little_still_leaves_text_as_text(text):
    tokens = MarkdownIt().enable("strikethrough").parse(f"{markdown_text(text)} {markdown_text(text)}")
    children = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in tokens} <= {"paragraph_open", "inline", "paragraph_close"}
    assert "".join(child.content for child in children if child.type == "text") == one_line(f"{text} {text}")
