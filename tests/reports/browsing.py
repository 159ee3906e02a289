"""Finds things on the page."""

ALPHA, NEWER, BETA = "alpha-flash@1.9@H200", "alpha-flash@1.10@H200", "beta-op@1.9@H200"


def cell(page, row, column):
    return page.locator(f'#matrix [data-row="{row}"] [data-column="{column}"] .cell')


def words(locator):
    return " ".join(locator.inner_text().split())


def visible_rows(page):
    return [line.get_attribute("data-row") for line in page.locator("#matrix [data-row]:visible").all()]


def open_cell(page, row, column):
    cell(page, row, column).click()
    page.locator("#panel[open]").wait_for()
    return page.locator("#panel")


def close_panel(page):
    page.keyboard.press("Escape")
    wait_until_closed(page)


def wait_until_closed(page):
    # The address changes a frame after the panel goes, and would undo a click made in between.
    page.wait_for_url(lambda url: not any(part in url for part in ("row=", "cell=", "fault=")))


def open_view(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    page.locator("#views [aria-current]", has_text=name).wait_for()
