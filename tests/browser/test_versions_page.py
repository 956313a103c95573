"""Finding the change that made runs worse, in a browser."""

import pytest
from playwright.sync_api import expect

from support.browser import overflows
from support.releases import booking_release

pytestmark = pytest.mark.slow


def test_the_list_leads_to_the_harmful_word_and_to_the_calls_that_it_broke(site, page):
    words = ["nights"] * 6 + ["nigths"] * 6 + ["the nights"]
    for minute, word in enumerate(words):
        site.tell(booking_release(minute, word))

    page.set_viewport_size({"width": 400, "height": 800})
    page.goto("/versions?limit=1")
    page.get_by_role("link", name="Older versions").click()
    expect(page.locator(".outcome .chip")).to_have_text("worse")
    expect(page.get_by_role("link", name="Newest versions")).to_be_visible()
    assert not overflows(page)

    page.get_by_role("link", name="You book hotels.").click()
    expect(page.locator("#conclusion")).to_contain_text("It did worse")
    expect(page.locator(".diff del")).to_have_text("nights")
    expect(page.locator(".diff ins")).to_have_text("nigths")
    expect(page.locator(".diff del")).to_have_css("text-decoration-line", "line-through")
    expect(page.locator(".diff ins")).to_have_css("text-decoration-line", "underline")
    assert not overflows(page)

    page.locator("#tool_error_rate").get_by_role("link", name="6", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(6)
