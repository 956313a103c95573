"""A new user's path through the demo's pages."""

import pytest
from playwright.sync_api import expect

from support.browser import overflows, page_of

pytestmark = pytest.mark.slow


def test_a_new_user_can_tour_the_demo(browser, workspace):
    with page_of(browser, workspace.demo()) as page:
        page.goto("/")
        page.get_by_role("link", name="Book 4 nights in Reykjavik.").click()
        expect(page.locator("#verdict")).to_contain_text("The run never recovered from an error at step")
        page.get_by_role("link", name="Replay from here").click()
        page.wait_for_url("**/replay")
        page.get_by_role("button", name="Run the replay").click()
        expect(page.get_by_role("link", name="Try another change")).to_be_visible()

        page.get_by_role("link", name="Failures").click()
        page.get_by_role("link", name="began with a new version of travel-agent").click()
        expect(page.locator(".diff ins")).to_have_text("nigths")

        page.get_by_role("link", name="Runs", exact=True).click()
        page.get_by_role("link", name="Book 5 nights in Krakow.").click()
        page.get_by_role("link", name="Replay from here").click()
        page.wait_for_url("**/replay")
        page.get_by_label("The description of book_hotel").fill("Give hotel and nights.")
        page.get_by_role("button", name="Run the replay").click()
        page.get_by_role("link", name="Write its result, and go on").click()
        page.wait_for_url("**/replay")
        expect(page.get_by_label("The description of book_hotel")).to_have_value("Give hotel and nights.")
        page.get_by_label("The result of book_hotel").fill('{"hotel": "Grand Krakow", "reference": "K7"}')
        page.get_by_role("button", name="Run the replay").click()
        expect(page.locator(".side .status").last).to_have_text("clean")

        page.get_by_role("link", name="Routes").click()
        expect(page.get_by_text("the route requires eu, and it has us")).to_be_visible()
        page.get_by_role("link", name="Latest").first.click()
        expect(page.locator(".step")).to_contain_text("ruled out")

        page.get_by_role("link", name="Comparisons").click()
        page.get_by_role("link", name="openai/demo-small").click()
        page.wait_for_url("**/comparisons/*")
        for name in ("Same calls", "Inconclusive", "Different"):
            count = int((tile := page.locator(".tile", has_text=name)).locator("b").inner_text())
            tile.click()
            expect(page.locator(".results tbody tr")).to_have_count(count)
        assert not overflows(page)
        page.locator(".results a.title").first.click()
        expect(page.locator("#divergence")).to_be_visible()
