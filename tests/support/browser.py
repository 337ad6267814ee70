"""Debian's Chromium, driven by Playwright. It has one tab, since starting another costs more than a test."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from stream_svc.outputs.page import saved_page
from tests.support.needs import program

TIMEOUT_MS = 60_000
DESKTOP, PHONE = {"width": 1360, "height": 1000}, {"width": 360, "height": 740}


@contextlib.contextmanager
def chromium():
    """Let no async test run within it: Playwright holds the thread's event loop until it ends."""
    path = program("chromium", "chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        with contextlib.closing(browser):
            browser.new_context(timezone_id="UTC").new_page().set_default_timeout(TIMEOUT_MS)
            yield browser


@contextlib.contextmanager
def visit(browser, url, *, viewport=DESKTOP, color_scheme="light"):
    """A page that must end without a script error, a breach of its policy, or a request to elsewhere."""
    base, problems, page = url.partition("#")[0], [], browser.contexts[0].pages[0]
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda line: "Content Security Policy" in line.text and problems.append(line.text),
        "request": lambda sent: sent.url.startswith((base, "data:")) or problems.append(sent.url),
    }
    page.set_viewport_size(viewport)
    page.emulate_media(color_scheme=color_scheme)
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(url)
        yield page
    finally:
        page.goto("about:blank")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        assert not problems


def opened_from_disk(browser, result, folder):
    (folder / "page.html").write_bytes(saved_page(result))
    return visit(browser, (folder / "page.html").as_uri())


def update(page):
    """As on coming back to its tab, the page asks the server at once."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
