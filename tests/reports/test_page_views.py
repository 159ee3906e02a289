"""The findings, the chooser, a backend's view and the changes, and moving between them, in Chromium."""

import pytest

from attn_conformance.reports.records import Kind, Known, ModelInfo, Picture

from .browsing import ALPHA, cell, close_panel, open_cell, open_view, visible_rows, words
from .samples import BOTH, LINK, LONG_WINDOW, PLAIN, SCRIPT, WINDOW, backend, kernels, run, verdict

CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}


def test_page_opens_on_each_fault_once_and_gives_its_issue(visit):
    page = visit(view="", **CLIPBOARD)
    assert not page.locator("#matrix").is_visible()
    assert "6 distinct faults on 2 backends" in words(page.locator("#findings"))
    card = page.locator(".finding.bug")
    for text in ("2 cases", "The window is dropped.", "alpha-flash 1.9", "Seen only with a window: on 2 of 2", WINDOW):
        assert text in words(card)
    assert card.get_by_role("link", name="Upstream").get_attribute("href") == LINK
    assert card.get_by_role("img").count() == 2
    assert "Breaks empty-lse, merge" in words(page.locator(".finding.convention"))
    card.get_by_role("link", name="details").click()
    page.get_by_role("button", name="Copy issue").click()
    page.get_by_role("button", name="Copied").wait_for()
    issue = page.evaluate("navigator.clipboard.readText()")
    assert issue.startswith("# alpha.flash: The window is ignored\n") and SCRIPT in issue
    page.get_by_role("link", name="Dispute this").click()
    page.get_by_role("heading", name="Dispute a finding").wait_for()
    assert not page.locator("#panel").is_visible()


@pytest.mark.parametrize(("keys", "shown"), [("#.", "Where the errors lie"), ("#+", "attended, not asked")])
def test_a_finding_is_drawn_by_a_picture_that_shows_it(visit, keys, shown):
    failing = {"outcome": "fail", "known": Known(Kind.BUG, "Wrong weights.")}
    mask = verdict(PLAIN, "mask", picture=Picture("mask", "keys", (1, 2), (keys,)), **failing)
    output = verdict(PLAIN, "output", picture=Picture("errors", "out", (1, 2), ("x.",)), **failing)
    assert shown in words(visit([run(mask, output)], view="").locator(".finding figure"))


def test_a_cell_draws_no_mask_that_is_right(visit):
    mask = verdict(PLAIN, "mask", "fail", picture=Picture("mask", "keys", (1, 2), ("#.",)), message="wrong weights")
    page = visit([run(mask)])
    open_cell(page, ALPHA, "mask")
    assert "wrong weights" in words(page.locator("#panel")) and not page.locator("#panel figure").count()


def test_what_is_perhaps_the_same_fault_shares_its_card_and_says_so(visit):
    unsure = "q=2,kv=2,h=1,d=16,dtype=fp16,window=:20"
    named = verdict(WINDOW, "mask", "fail", "window-ignored", explanation="the window is ignored")
    page = visit([run(named, verdict(unsure, "output", "fail", "unexplained", message="off"))], view="")
    card = words(page.locator(".finding"))
    assert f"Smallest case {WINDOW} Perhaps the same fault output on 1 case, from {unsure}" in card
    open_view(page, "Matrix")
    assert "Perhaps part of The window is ignored" in words(open_cell(page, ALPHA, "output"))


def test_search_knows_features_and_backends(visit):
    page = visit([kernels()])
    for query, names in [("paged", "abcd"), ("gqa", "ab"), ("c-dense", "c"), ("apart window", "b")]:
        page.fill("[name=q]", query)
        assert "".join(key[0] for key in visible_rows(page)) == names, query
    page.fill("[name=q]", "page window")
    assert words(cell(page, "a-paged@1.9@H200", "output")) == "✕ 1 of 2"


def test_a_backend_has_a_view_of_its_own(visit):
    page = visit()
    page.locator(f'#matrix [data-row="{ALPHA}"] .name').click()
    page.get_by_role("heading", name="3 distinct faults").wait_for()
    supports = words(page.locator("#supports"))
    assert "Passed cases with prefill, fp32 head dims 16 Failed every case with the LSE, causal" in supports
    assert "Lacks or declines backward Not tested with" in supports
    assert "Empty row: output ✓ 0 Empty row: LSE ≠ +inf" in words(page.locator("#returns"))
    assert "deterministic not tested" in words(page.locator("#properties"))
    page.get_by_role("link", name="1.9 → 1.10").click()
    page.locator("#changes").wait_for()


def test_a_backends_view_links_the_other_rows_of_its_library(visit):
    rows = backend("a-one"), backend("a-two"), backend("b-one")
    page = visit([run(backends=rows)], view="view=backend&backend=a-one@1.9@H200")
    assert words(page.locator("#relatives")) == "Other rows of a a-two"
    page.get_by_role("link", name="a-two").click()
    page.get_by_role("heading", name="a-two").wait_for()


def test_changes_count_causes_and_follow_the_filter(visit):
    page = visit()
    page.get_by_role("link", name="what changed", exact=True).click()
    changes = page.locator("#changes")
    assert "1.9 → 1.10 1 regression, 1 fix" in words(changes)
    assert f"Fix ✕ The window is dropped. mask: 2 cases, from {WINDOW}" in words(changes)
    page.select_option("[name=dtype]", "fp16")
    assert "0 regressions, 1 fix" in words(changes) and "mask: 1 case" in words(changes)
    page.select_option("[name=library]", "beta")
    assert words(changes).endswith("No change matches these filters.")


def test_a_family_adds_up_and_a_script_names_a_known_fault_as_known(visit):
    habit = Known(Kind.CONVENTION, "Drops it.")
    script = {"script": '"""mask: no cause fits"""\n', "explanation": "no cause fits", "known": Known(Kind.BUG, "Bad.")}
    verdicts = [verdict(PLAIN, "output"), verdict(PLAIN, "lse-grad", "fail", known=habit)]
    verdicts += [verdict(WINDOW, clause, "fail", "unexplained", **script) for clause in ("mask", "output")]
    page = visit([run(*verdicts, verdict(BOTH, "output", family="window"))], view="by=family")
    assert words(cell(page, ALPHA, "basic")) == "✓ 1"
    panel = open_cell(page, ALPHA, "window")
    assert "2 cases, each at its worst: 1 wrong result or crash + 1 pass." in words(panel)
    assert panel.locator(".card.bug").count() == 1
    assert "no cause fits" not in panel.text_content() and "mask: a known deviation (bug)" in panel.text_content()


def test_back_undoes_each_step_and_the_link_can_be_copied(visit):
    page = visit(view="", **CLIPBOARD)
    open_view(page, "Matrix")
    page.select_option("[name=dtype]", "bf16")
    page.locator("[name=q]").press_sequentially("win")
    page.get_by_role("button", name="Copy link").click()
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").endswith("#view=matrix&dtype=bf16&q=win")
    page.go_back()
    page.wait_for_function("() => !document.forms.filters.q.value && document.forms.filters.dtype.value === 'bf16'")
    page.go_back()
    page.locator("#clear").wait_for(state="hidden")
    page.go_back()
    page.locator("#findings").wait_for()


def test_the_keyboard_reaches_a_finding_and_scrolls_only_its_panel(visit):
    page = visit(view="", viewport={"width": 900, "height": 300})
    link = page.locator(".finding.bug").get_by_role("link", name="details")
    link.focus()
    behind = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    page.locator("#panel[open]").wait_for()
    page.keyboard.press("End")
    page.wait_for_function("() => document.querySelector('#panel .body').scrollTop > 0")
    assert page.evaluate("scrollY") == behind
    close_panel(page)
    assert link.evaluate("link => link === document.activeElement")
    page.locator("#views a").first.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_label("paged KV").wait_for()  # unlike a click, a key press does not wait for the view to be drawn
    page.get_by_label("paged KV").press("Space")
    page.wait_for_url(lambda url: url.endswith("#view=choose&needs=page"))


def test_headings_stay_in_view_over_seventy_rows(visit):
    names = [f"alpha-{number:02}" for number in range(70)]
    many = run(*(verdict(PLAIN, "output", backend=name) for name in names), backends=tuple(map(backend, names)))
    page = visit([many])
    for width in (1000, 1500):
        page.set_viewport_size({"width": width, "height": 600})
        page.wait_for_function(f"() => document.querySelector('#matrix-frame').matches('.fits') === {width} > 1200")
        cell(page, "alpha-69@1.9@H200", "output").focus()
        page.evaluate("scrollTo(0, 1e6)")
        assert 0 <= page.locator("#matrix thead").bounding_box()["y"] < 100, width


@pytest.mark.parametrize(("scheme", "ink"), [("light", "rgb(173, 26, 31)"), ("dark", "rgb(255, 163, 158)")])
def test_every_view_fits_a_phone_in_both_themes(visit, scheme, ink):
    page = visit(view="", viewport={"width": 375, "height": 700}, color_scheme=scheme)
    assert page.locator(".finding.bug h3").evaluate("heading => getComputedStyle(heading).color") == ink
    for name in ("Findings", "Choose a kernel", "What changed", "Runs and terms", "Backends"):
        open_view(page, name)
        assert page.evaluate("document.documentElement.scrollWidth") == 375, name
    page.locator("#conventions a.name").first.click()
    page.locator("#supports").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_search_takes_a_librarys_name_whole_and_finds_topics(visit):
    rows = [backend(f"flash-attn-{n}", library=f"flash-attn {n}", underneath_release=f"cuDNN 9.{n}") for n in (2, 3, 4)]
    empty = Known(Kind.CONVENTION, "Habit.", title="Empty rows get a sentinel")
    verdicts = [verdict(PLAIN, "output", backend=row.name) for row in rows]
    verdicts += [verdict(PLAIN, "lse", backend="flash-attn-3")]
    verdicts += [verdict(PLAIN, "empty-lse", "fail", "nan", backend="flash-attn-4", known=empty)]
    verdicts += [verdict(f"{PLAIN},b=2,poison=nan", "output", backend="flash-attn-2")]
    page = visit([run(*verdicts, backends=tuple(rows))])
    for query, found in [
        ("flash-attn 2", "2"),
        ("Flash attn 3 fp32", "3"),
        ("FlashAttention-3", "3"),
        ("9.4", "4"),
        ("NaN", "4"),
        ("lse", "34"),
        ("sentinel", "4"),
        ("zz", ""),
    ]:
        page.fill("[name=q]", query)
        assert "".join(key[len("flash-attn-")] for key in visible_rows(page)) == found, query
    page.fill("[name=q]", "lse")
    open_view(page, "Findings")
    assert page.locator(".finding").count() == 1


def test_back_and_forward_return_to_where_the_reader_was(visit):
    faults = [
        verdict(f"{PLAIN},seed={n}", "output", "fail", known=Known(Kind.BUG, f"Fault {n}.")) for n in range(1, 30)
    ]
    page = visit([run(*faults)], view="", viewport={"width": 900, "height": 400})
    link = page.locator(".finding a.name").nth(20)
    link.scroll_into_view_if_needed()
    among_findings = page.evaluate("scrollY")
    link.click()
    page.locator("#supports").wait_for()
    assert among_findings > 1000 and page.evaluate("scrollY") == 0
    page.evaluate("scrollTo(0, 700)")
    page.go_back()
    page.locator("#findings").wait_for()
    assert page.evaluate("scrollY") == among_findings
    page.go_forward()
    page.locator("#supports").wait_for()
    assert page.evaluate("scrollY") == 700


def test_the_command_for_a_users_kernel_names_its_file(visit):
    mine = backend("mine", library="my kernel.py", path="/home/me/my kernel.py")
    page = visit([run(verdict(PLAIN, "output", "fail", backend="mine"), backends=(mine,))])
    panel = open_cell(page, "mine@1.9@H200", "output")
    assert f"repro --backend '/home/me/my kernel.py:mine' --case {PLAIN} --clause output Copy command" in words(panel)


def test_an_issue_takes_its_script_from_another_run_of_the_same_code(visit):
    known = Known(Kind.BUG, "Wrong.")
    scripted = run(verdict(PLAIN, "output", "fail", known=known, script="import torch  # as tried"))
    spared = run(verdict(WINDOW, "output", "fail", known=known), profile="gate")
    panel = open_cell(visit([scripted, spared]), f"{ALPHA}@run2", "output")
    assert "# as tried" in panel.locator(".issue pre").text_content()


def test_a_card_says_what_its_entry_says(visit):
    words_of_it = {"fault": "f", "title": "It drops keys", "trigger": "A long window.", "senders": "No model has one."}
    bug = Known(Kind.BUG, "Keys go missing.", sent=False, fixed="2.0", **words_of_it)
    private = Known(Kind.UNDOCUMENTED, "Keys go missing.", sent=False, fixed="cuDNN 9.26", **words_of_it)
    rows = backend(), backend("beta-op", underneath="cuDNN", underneath_release="cuDNN 9.19.0")
    failures = (
        verdict(PLAIN, "mask", "fail", known=private, backend="beta-op"),
        verdict(PLAIN, "mask", "fail", known=bug),
    )
    page = visit([run(*failures, backends=rows)], view="")
    assert words(page.locator("#findings .tier")) == "Faults on inputs that models do not send 1"
    card = words(page.locator(".finding.bug"))
    assert "It drops keys Keys go missing. Backends alpha-flash 1.9beta-op 1.9 on cuDNN 9.19.0" in card
    assert "Trigger A long window. Sent by models No. No model has one. Fixed in alpha 2.0, cuDNN 9.26" in card


def test_targets_on_a_phone_take_a_finger(visit):
    too_small = """() => [...document.querySelectorAll("a, button, select, summary, label, input[type=search]")]
        .filter((node) => node.checkVisibility() && !(node.matches("a") && node.closest("p")))
        .filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < 44).map((node) => node.outerHTML)"""
    page = visit(view="", viewport={"width": 375, "height": 700}, has_touch=True, is_mobile=True)
    for name in ("Findings", "Choose a kernel", "What changed", "Backends", "Matrix"):
        open_view(page, name)
        assert page.evaluate(too_small) == [], name
    open_cell(page, ALPHA, "mask").get_by_role("link", name="All about").focus()
    assert page.evaluate(too_small) == []
    page.keyboard.press("Enter")
    page.locator("#supports").wait_for()
    assert page.evaluate(too_small) == []


def test_a_card_has_the_kind_fix_link_and_worst_case_of_the_rows_that_it_lists(visit):
    shared = {"fault": "f", "title": "It drops keys"}
    mended = Known(Kind.BUG, "Keys go missing.", LINK, fixed="2.0", **shared)
    lasting = Known(Kind.UNDOCUMENTED, "Keys go missing.", **shared)
    failures = (
        verdict(PLAIN, "output", "fail", known=mended, error=0.5),
        verdict(WINDOW, "output", "fail", known=mended, error=0.05),
        verdict(WINDOW, "output", "fail", known=lasting, error=0.1, backend="beta-op"),
    )
    page = visit([run(*failures, backends=(backend(), backend("beta-op")))], view="")
    card = page.locator("#findings .finding")
    assert all(text in words(card) for text in ("Fixed in alpha 2.0", f"Worst case {PLAIN}", "Upstream"))
    page.select_option("[name=library]", "beta")
    assert f"Worst case {WINDOW}, off by 10%" in words(page.locator("#findings .finding.undocumented"))
    assert "Fixed in" not in words(card) and "Upstream" not in words(card)
    page.select_option("[name=library]", "alpha")
    page.select_option("[name=dtype]", "fp16")
    assert "Fixed in alpha 2.0" in words(card) and PLAIN not in words(card)


def test_search_finds_a_library_a_model_and_a_report_by_the_names_that_people_use(visit):
    link = "https://github.com/owner/project/issues/2842"
    known = Known(Kind.BUG, "Wrong.", link, sent=True, senders="Gemma 3 does, and nothing else.")
    rows = backend("torch-flash"), backend("ggml-flash"), backend("other-flash")
    verdicts = [verdict(PLAIN, "output", backend=row.name) for row in rows[:2]]
    corpus = run(*verdicts, verdict(PLAIN, "output", "fail", known=known, backend="other-flash"), backends=rows)
    gemma = ModelInfo("gemma-3-1b", 1, 1, 8, ("fp32",), ())
    of_a_model = run(verdict(PLAIN, "output", backend="mine"), backends=(backend("mine"),), model=gemma)
    page = visit([corpus, of_a_model])
    for query, found in [
        ("PyTorch", ["torch-flash"]),
        ("llama.cpp", ["ggml-flash"]),
        ("gemma", ["other-flash", "mine"]),
        ("Gemma 3", ["other-flash", "mine"]),
        ("2842", ["other-flash"]),
        ("lse", []),
    ]:
        page.fill("[name=q]", query)
        assert [key.partition("@")[0] for key in visible_rows(page)] == found, query


def test_no_command_is_offered_for_a_case_whose_script_passed(visit):
    fault = {"diagnosis": "nan", "explanation": "dq is NaN"}
    passed = verdict(WINDOW, "grad", "fail", trial="It passed in a fresh process.", **fault)
    page = visit([run(passed, verdict(LONG_WINDOW, "grad", "fail", script=SCRIPT, **fault))])
    said = words(open_cell(page, ALPHA, "grad"))
    assert "On the smallest case: It passed in a fresh process." in said and "Copy script" in said
    assert "Copy command" not in said and "Dq" not in said
