"""The matrix and its panel, in Chromium."""

from dataclasses import replace

from attn_conformance.reports.clauses import Clause
from attn_conformance.reports.payload import DETAILED_CASES

from .browsing import (
    ALPHA,
    BETA,
    NEWER,
    cell,
    close_panel,
    open_cell,
    open_view,
    visible_rows,
    wait_until_closed,
    words,
)
from .samples import HOSTILE, LINK, LONG_WINDOW, PLAIN, SCRIPT, WINDOW, backend, hostile, mixed, run, upgraded, verdict


def test_matrix_reads_the_same_without_javascript(visit):
    static, live = visit(java_script_enabled=False), visit()
    assert words(static.locator("#matrix")) == words(live.locator("#matrix"))
    assert static.locator("#matrix thead th[title]").all_inner_texts() == list(Clause)
    assert words(cell(static, ALPHA, "mask")) == "✖ 1 new ✕ 2 of 4"
    assert "The window is dropped." in static.locator("#findings").text_content()
    assert not static.locator("#filters").is_visible()


def test_page_qualifies_its_rows(visit):
    page = visit([mixed(), replace(upgraded(), closing=None)])
    assert [words(head) for head in page.locator("#matrix tbody th").all()] == [
        "alpha H200 · 2026-01-02",
        "alpha-flash 1.9",
        "alpha-flash partial 1.10 · what changed",
        "beta 1.9 · H200 · 2026-01-02",
        "beta-op private runs alpha's flash kernel",
    ]
    open_view(page, "Backends")
    assert "gamma is not installed gamma-a, gamma-b" in words(page.locator("#absent"))
    native = words(page.locator(f'#conventions [data-row="{ALPHA}"]'))
    assert native.endswith("e [B, H, Sq] fp32 ✓ 0 ≠ +inf not tested +inf to -inf 1 case")


def test_filters(visit):
    page = visit()
    page.select_option("[name=library]", "beta")
    assert visible_rows(page) == [BETA]
    page.click("#clear")
    page.select_option("[name=dtype]", "fp16")
    assert words(cell(page, ALPHA, "mask")) == "✕ 1 of 1"
    page.click("#clear")
    page.select_option("[name=family]", "basic")
    assert words(cell(page, ALPHA, "mask")) == "✓ 1"
    page.click("#clear")
    page.select_option("[name=outcome]", "crash")
    assert visible_rows(page) == [BETA]
    page.click("#clear")
    page.check("[name=new]")
    assert visible_rows(page) == [ALPHA, NEWER]
    assert [words(cell(page, ALPHA, column)) for column in ("mask", "merge", "lse")] == ["✖ 1 new of 4", "", "·"]


def test_family_view_counts_each_case_once_at_its_worst(visit):
    page = visit()
    page.get_by_text("Case families").click()
    texts = [words(cell(page, ALPHA, family)) for family in ("basic", "empty", "window")]
    assert texts == ["✓ 1", "✖ 1 new ≠ 1 of 2", "✕ 2 of 2"]
    assert open_cell(page, ALPHA, "empty").locator(".card:not(.pass)").count() == 2


def test_search(visit):
    page = visit()
    for query, count in [("kv=1", 1), ("window", 2), ("DTYPE = bfloat16, window", 1), (PLAIN, 1), ("kv=7", 0)]:
        page.fill("[name=q]", query)
        assert int(words(page.locator("#matches")).split()[0]) == count, query
    assert page.locator("#nothing").is_visible()


def test_a_failing_cell_has_what_a_fix_needs(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    panel = open_cell(page, ALPHA, "mask")
    assert panel.locator(".card").count() == 3
    card = panel.locator(".card.bug")
    for text in ("2 cases", "The window is ignored.", "The window is dropped.", WINDOW, "Expected 0.25 Actual 0.75"):
        assert text in words(card)
    assert card.get_by_role("link", name="Upstream").get_attribute("href") == LINK
    assert card.get_by_role("img", name="Asked").locator(".extra").count() == 0
    assert card.get_by_role("img", name="Actual").locator(".extra, .missed").count() == 2
    card.get_by_role("button", name="Copy script").click()
    card.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == SCRIPT


def test_other_cells_explain_themselves(visit):
    page = visit()
    for column, text in [("output", "at most 25%"), ("grad", "1 no backward"), ("lse", "Not run")]:
        assert text in words(open_cell(page, ALPHA, column))
        page.get_by_role("button", name="Close").click()
        wait_until_closed(page)
    open_cell(page, ALPHA, "merge").get_by_role("link", name="empty-lse").click()
    page.get_by_text("The LSE is +inf.", exact=True).wait_for()
    assert "Also breaks merge" in words(page.locator("#panel"))
    assert "cell=empty-lse" in page.url


def test_bits_that_vary_are_explained_and_are_no_failure(visit):
    said = {"explanation": "a request's bits depend on its batch", "message": "3 elements of out differ"}
    varying = [verdict(case, "batch-invariant", "varies", "batch-dependent", **said) for case in (LONG_WINDOW, WINDOW)]
    page = visit([run(*varying, verdict(PLAIN, "batch-invariant"))])
    assert words(cell(page, ALPHA, "batch-invariant")) == "≈ 2 of 3"
    assert "≈ bits vary" in words(page.locator(".legend"))
    panel = open_cell(page, ALPHA, "batch-invariant")
    assert panel.locator(".card").count() == 2 and panel.locator(".card.pass").count() == 1
    for text in ("2 cases", f"not a failure: {said['explanation']}.", f"On {WINDOW}: {said['message']}"):
        assert text in words(panel.locator(".card.varies"))
    close_panel(page)
    page.check("[name=new]")
    assert visible_rows(page) == []


def test_a_case_past_the_detailed_ones_is_still_found(visit):
    cases = [f"q={q},kv=9,h=1,d=16,dtype=fp32" for q in range(1, DETAILED_CASES + 3)]
    page = visit([run(*(verdict(case, "output", "fail", message=f"bad {case}") for case in cases))])
    page.fill("[name=q]", cases[-1])
    text = words(open_cell(page, ALPHA, "output"))
    assert f"--case {cases[-1]}" in text
    assert f"Values from {cases[0]}" in text


def test_a_link_restores_the_view(visit):
    page = visit()
    page.select_option("[name=dtype]", "bf16")
    page.fill("[name=q]", "window")
    open_view(page, "Backends")
    open_view(page, "Matrix")
    shown = words(open_cell(page, ALPHA, "mask"))
    assert f"Smallest case {LONG_WINDOW}" in shown
    assert "Copy script" not in shown  # it is of an fp16 case
    assert f"with the example {WINDOW} Copy issue" in shown
    assert f"--case {LONG_WINDOW}" in shown
    again = visit(view=page.url.partition("#")[2])
    assert words(again.locator("#panel")) == shown
    assert (again.input_value("[name=dtype]"), again.input_value("[name=q]")) == ("bf16", "window")
    page.go_back()
    page.locator("#panel").wait_for(state="hidden")
    assert page.input_value("[name=q]") == "window"


def test_a_stale_link_shows_the_whole_matrix(visit):
    page = visit(view="by=%&library=gone&row=gone&cell=constructor")
    assert visible_rows(page) == [ALPHA, NEWER, BETA]
    assert not page.locator("#panel").is_visible()


def test_keyboard(visit):
    page = visit()
    page.keyboard.press("/")
    assert page.locator(":focus").get_attribute("name") == "q"
    cell(page, ALPHA, "empty-output").focus()
    for key in ("ArrowUp", "ArrowDown", "End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert words(page.locator("#panel[open] h2")) == "alpha-flash / batch-invariant"
    close_panel(page)
    assert page.locator(":focus").get_attribute("aria-label") == "alpha-flash 1.10, batch-invariant: not run"


def test_theme_follows_the_system_until_switched(visit):
    page = visit(color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) != "rgb(255, 255, 255)"
    page.click("#theme")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_every_column_is_in_view_on_a_laptop(visit):
    cases = [f"q={q},kv=9,h=1,d=16,dtype=fp32" for q in range(1, 1001)]
    full = run(*(verdict(case, clause) for case in cases for clause in Clause), backends=(backend(version="2"),))
    page = visit([mixed(), full], viewport={"width": 1400, "height": 900})
    assert page.locator("#matrix-frame").evaluate("frame => frame.scrollWidth <= frame.clientWidth")
    for heading, clause in [("Memory and streams", "bounds"), ("Same bits", "deterministic")]:
        above, below = (page.get_by_role("columnheader", name=name, exact=True) for name in (heading, clause))
        assert above.bounding_box()["x"] == below.bounding_box()["x"]


def test_a_narrow_screen_scrolls_only_the_tables(visit):
    page = visit(viewport={"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    body = open_cell(page, ALPHA, "mask").locator(".body")
    assert body.evaluate("body => body.scrollWidth") <= 375


def test_hostile_text_stays_text(visit):
    page = visit(hostile())
    page.locator('#matrix [data-column="merge"] a.bug').click()
    assert page.locator("#panel .diagnosis").text_content() == HOSTILE
    assert page.locator("#panel pre").first.text_content() == HOSTILE
    close_panel(page)
    page.get_by_text("Case families").click()
    page.locator("#matrix a.bug").click()
    page.locator("#panel[open]").wait_for()
    close_panel(page)
    for name in ("Findings", "Choose a kernel", "What changed", "Backends"):
        open_view(page, name)
    page.locator("#conventions a.name").first.click()
    assert page.locator("#backend .diagnosis").text_content() == HOSTILE
    for shown in (page, visit(hostile(), java_script_enabled=False)):
        assert shown.title() == "Attention kernel conformance"
        assert shown.locator("img, [onerror], a:not([href^='#'])").count() == 0
        assert shown.locator("script").count() == 2
