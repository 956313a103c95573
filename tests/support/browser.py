"""Real Chromium, with pages that fail the test if they log an error or contact another host."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.http import PATIENCE

_NAMES = ("chromium", "google-chrome", "chromium-browser")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=PATIENCE * 1000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        candidates = [playwright.chromium.executable_path, *map(shutil.which, _NAMES)]
        found = next((path for path in candidates if path and Path(path).exists()), None)
        if not (path := os.environ.get("PLAYHEAD_TEST_BROWSER") or found):
            pytest.skip("no browser: install Chromium, or run `.venv/bin/playwright install chromium`")
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=_FLAGS)) as browser:
            yield browser


@contextlib.contextmanager
def page_of(browser, serve, **options):
    """Open a page on a dashboard. A test that provokes an error must remove it from `page.problems`.

    After a navigation, use `wait_for_url` before typing or choosing: `expect` can pass before the scripts have run.
    """
    base = f"http://127.0.0.1:{serve.dashboard_port}"
    options = {"viewport": {"width": 1024, "height": 768}, "locale": "en-GB"} | options
    permissions = ["clipboard-read", "clipboard-write"]
    with contextlib.closing(browser.new_context(base_url=base, permissions=permissions, **options)) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        _collect_problems(page, base)
        yield page
        assert page.problems == []


def _collect_problems(page, base_url):
    def on_console(message):
        if message.type == "error":
            page.problems.append(message.text)

    def on_dialog(dialog):
        page.problems.append(dialog.message)
        dialog.dismiss()

    def on_request(request):
        if not request.url.startswith((base_url, "blob:")):
            page.problems.append(request.url)

    page.problems = []
    page.on("console", on_console)
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("dialog", on_dialog)
    page.on("request", on_request)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
