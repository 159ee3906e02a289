"""Opens the page in Chromium. A test that does so also fails on a console error or a network request."""

import os
import shutil

import pytest

from attn_conformance.reports.export import write_report

from .samples import mixed, upgraded


@pytest.fixture(scope="module")
def browser():
    # The shell draws pages as the whole browser does, and opens one in a fraction of the time.
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium is not on PATH; on Debian, apt-get install chromium-headless-shell")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    contexts, problems = [], []

    def open_page(runs=None, view="view=matrix", deviations_of=lambda backend: (), **options):
        write_report(runs or [mixed(), upgraded()], tmp_path, tables=False, deviations_of=deviations_of)
        url = (tmp_path / "index.html").as_uri()
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: None if request.url.startswith(url) else problems.append(request.url))
        page.goto(f"{url}#{view}")
        if options.get("java_script_enabled", True):
            page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
