"""Debian's Chromium, driven by Playwright."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import program

TIMEOUT_MS = 60_000


@contextlib.contextmanager
def chromium():
    """Keep it to a module's scope at most: Playwright holds the thread's event loop until it ends."""
    path = program("chromium", "chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def visit(browser, url, **options):
    """A page that must end without a script error, a breach of its policy, or a request to elsewhere."""
    base, problems = url.partition("#")[0], []
    with browser.new_context(**{"viewport": {"width": 1360, "height": 1000}} | options) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((base, "data:")) or problems.append(sent.url))
        page.goto(url)
        try:
            yield page
        finally:
            assert not problems
