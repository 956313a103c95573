"""A real browser, and a page on the shared `serve`."""

import pytest

from support.browser import chromium, page_of


# Not for the whole session: Playwright holds the thread's event loop, which other tests need.
@pytest.fixture(scope="module", autouse=True)
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    with page_of(browser, site.serve) as page:
        yield page
