"""The Markdown of an issue, from records alone."""

import re
from dataclasses import replace

from markdown_it import MarkdownIt

from attn_conformance.reports.causes import causes_of
from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.issue import NOT_STANDALONE, issue_text
from attn_conformance.reports.records import Picture

from . import samples


def issue(*verdicts, others=()):
    header = replace(samples.mixed().header, machine={"torch": "2.11.0", "driver": "580.1"})
    (cause,) = causes_of(verdicts)
    return issue_text(cause, header.backends[0], header, others)


def test_an_issue_has_all_that_a_maintainer_needs():
    failing = [v for v in samples.mixed().verdicts if v.diagnosis == "window-ignored"]
    passing = [samples.WINDOW.removesuffix(",window=1:0"), samples.WINDOW.replace("kv=6", "kv=1"), samples.PLAIN]
    text = issue(*failing, others=[samples.verdict(case, "mask") for case in passing])
    assert text.startswith("# alpha.flash: The window is ignored.")
    assert re.findall("(?m)^## (.*)", text) == ["Expected", "Actual", "Trigger", "Versions", "Script"]
    assert "1 sequence of 4 queries and 6 keys, 1 head, head dim 16, fp16, `window=1:0`" in text
    assert (
        "any one of these changes: `kv=1`; no `window`." in text
        and "Seen only with a window and fewer queries than keys: on 2 of 2" in text
    )
    assert all(part in text for part in ("alpha: 1.9", "torch: 2.11.0", "H200 (sm90)", samples.LINK, "++++#-"))
    assert text.endswith(f"```python\n{samples.SCRIPT}```\n") and "not standalone" not in text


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
