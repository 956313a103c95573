"""Real Chromium, with pages that may log no error and ask no other host."""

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
    """A test that provokes an error takes it out of `page.problems`.

    After a navigation, use `wait_for_url` before typing or choosing: `expect` can pass before the scripts have run.
    """
    base = f"http://127.0.0.1:{serve.dashboard_port}"
    options = {"viewport": {"width": 1024, "height": 768}, "locale": "en-GB"} | options
    permissions = ["clipboard-read", "clipboard-write"]
    with contextlib.closing(browser.new_context(base_url=base, permissions=permissions, **options)) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.problems = problems = []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda sent: sent.url.startswith((base, "blob:")) or problems.append(sent.url))
        yield page
        assert problems == []


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
