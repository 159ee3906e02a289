"""The findings, the chooser, a backend's view and the changes, and moving between them, in Chromium."""

import pytest

from attn_conformance.reports.records import Kind, Known, Picture

from .browsing import ALPHA, cell, open_cell, open_view, visible_rows, words
from .samples import LINK, PLAIN, SCRIPT, WINDOW, backend, run, verdict

CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
PAGED, BOTH, ALIBI = f"{PLAIN},page=16", f"{WINDOW},page=16", f"{PLAIN},alibi=1"
LLAMA = "q=1,kv=9,h=4/2,d=128,dtype=bf16,causal=br"


def kernels():
    """Only a-paged is judged on pages and a window at once. Its window fails on a case whose id names no page."""

    def bug(case, clause, reason):
        return verdict(case, clause, "fail", backend="a-paged", known=Known(Kind.BUG, reason))

    return run(
        *(verdict(case, "output", backend="a-paged") for case in (BOTH, PAGED, PLAIN, LLAMA)),
        bug(WINDOW, "output", "Loses keys."),
        bug(ALIBI, "output", "Wrong slopes."),
        bug(PLAIN, "grad", "Wrong dQ."),
        *(verdict(case, "output", backend="b-apart") for case in (PAGED, WINDOW)),
        verdict(LLAMA, "completes", "unsupported", backend="b-apart", message="takes no GQA"),
        *(verdict(case, "output", backend="c-dense") for case in (WINDOW, PLAIN)),
        *(
            verdict(case, "completes", "unsupported", backend="c-dense", message="takes no pages")
            for case in (PAGED, BOTH)
        ),
        verdict(BOTH, "completes", "crash", backend="d-dies"),
        backends=tuple(map(backend, ("a-paged", "b-apart", "c-dense", "d-dies"))),
    )


def standings(page):
    return {
        name.inner_text(): group.get_attribute("data-standing")
        for group in page.locator("[data-standing]").all()
        for name in group.locator("a.name").all()
    }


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
    assert issue.startswith("# alpha.flash: The window is ignored.") and SCRIPT in issue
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


def test_chooser_keeps_untested_apart_from_safe(visit):
    page = visit([kernels()], view="view=choose")
    page.get_by_label("paged KV").check()
    page.get_by_label("window").check()
    assert standings(page) == {"a-paged": "tested", "d-dies": "wrong", "b-apart": "untested", "c-dense": "declined"}
    assert page.locator("#choices .pass").count() == 0
    applying = page.locator('[data-standing="tested"] .applying a')
    assert applying.all_inner_texts() == ["Loses keys."]
    page.get_by_label("ALiBi").check()
    assert "tested" not in standings(page).values()
    page.go_back()
    applying.wait_for()
    page.goto(page.url.replace("page%2Cwindow", "model=Llama-3.1-8B,d=7"))
    page.get_by_text("Left out, since no case here has it: d=7").wait_for()
    assert standings(page) == {"a-paged": "tested", "c-dense": "untested", "d-dies": "untested", "b-apart": "declined"}
    assert "Right on 1 of 1 case, all of them decode. ✓ No fault" in words(page.locator('[data-standing="tested"]'))
    page.get_by_label("backward").check()
    assert standings(page)["a-paged"] == "untested"
    assert "Wrong dQ." in page.locator(".applying a").all_inner_texts()


def test_every_case_of_a_paged_kernel_speaks_for_paging(visit):
    rows = backend("on-pages", layout="paged"), backend("dense", layout="bshd")
    verdicts = (verdict(WINDOW, "output", backend=row.name) for row in rows)
    page = visit([run(*verdicts, backends=rows)], view="view=choose&needs=page,window")
    assert standings(page) == {"on-pages": "tested", "dense": "untested"}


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
    assert "Passed cases with causal, prefill, bf16, fp32 head dims 16 Declines backward Not tested with" in supports
    assert "Empty row: output ✓ 0 Empty row: LSE ≠ +inf" in words(page.locator("#returns"))
    assert "deterministic not tested" in words(page.locator("#properties"))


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
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "fault=" not in url)
    assert link.evaluate("link => link === document.activeElement")
    page.locator("#views a").first.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_label("paged KV").press("Space")
    assert page.url.endswith("#view=choose&needs=page")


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
