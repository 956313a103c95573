"""A comparison from its form to the rows behind its figures, in a browser."""

import threading

import pytest
from playwright.sync_api import expect

from support.browser import overflows
from support.http import JSON, PATIENCE
from support.provider import completion
from support.site import site_in
from support.stories import Story

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), "[prices]\ngpt-4o-mini = { input = 10, output = 10 }\n") as site:
        yield site


def test_a_comparison_is_started_cancelled_resumed_and_read_on_a_phone(site, page):
    release = threading.Event()

    def model(request):
        question = request.json["messages"][-1]["content"]
        if question == "Is Oslo big?":
            release.wait(PATIENCE)
        return 200, JSON, completion("No" if question == "Is Bern big?" else "Yes")

    for number, question in enumerate(["Is Rome big?", "Is Oslo big?", "Is Bern big?", "Hello"]):
        story = Story(f"city-{number}")
        story.talk(question, "You know cities. Be brief.").says("Yes")
        site.tell(story)
    site.answers_with(model)
    page.set_viewport_size({"width": 400, "height": 800})

    page.goto("/?q=big")
    page.get_by_role("link", name="Compare these runs").click()
    page.wait_for_url("**/comparisons/new?*")
    expect(page.locator("main")).to_contain_text("3 runs of the list")
    page.get_by_label("System prompt").fill("You know cities. Be kind.")
    page.get_by_label("Also replay each run unchanged").check()
    expect(page.locator("#basis")).to_contain_text("6 replays of 3 runs")
    page.get_by_label("Budget in US dollars").fill("2")
    assert (site.provider.seen, overflows(page)) == ([], False)
    page.get_by_role("button", name="Start the comparison").click()
    expect(page.locator("#progress")).to_contain_text("4 of 6 replays, $0.0044 spent")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#headline")).to_contain_text("Cancelled")
    release.set()

    page.goto("/comparisons")
    expect(page.locator(".unfinished")).to_contain_text("interrupted")
    assert not overflows(page)
    page.get_by_role("link", name="Resume").click()
    page.wait_for_url("**/resume")
    expect(page.locator("#basis")).to_contain_text("2 replays of 3 runs")
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("link", name="Open the result", exact=True).click()

    rows = page.locator(".results tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.first.locator("[data-label=Cost]")).to_contain_text("$0.0011")
    expect(rows.first.locator("[data-label=Tokens]")).to_contain_text("110")
    assert not overflows(page)
    for name, count in [("Same calls", 2), ("Different", 1)]:
        tile = page.locator(".tile", has_text=name)
        expect(tile.locator("b")).to_have_text(str(count))
        tile.click()
        expect(rows).to_have_count(count)
