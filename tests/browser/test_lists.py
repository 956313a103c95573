"""The pages that cover many runs, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import overflows, page_of
from support.provider import question
from support.site import failed_booking, site_in, support_chat
from support.store import tag_calls
from support.stories import Story

pytestmark = pytest.mark.slow


def test_the_empty_page_suggests_a_call_and_shows_it_when_it_arrives(browser, tmp_path):
    with site_in(tmp_path) as site, page_of(browser, site.serve) as page:
        for path in ("/failures", "/users", "/overview", "/tools", "/routes", "/versions", "/comparisons", "/"):
            page.goto(path)
            expect(page.locator(".empty").first).to_be_visible()
        page.get_by_role("button", name="Copy").last.click()
        expect(page.locator("#toast")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert site.workspace.spawn(["sh", "-c", command], {"OPENAI_API_KEY": "none"}).wait() == 0
        expect(page.get_by_role("link", name="Hello")).to_be_visible()


def test_filters_are_kept_in_the_url_and_typing_survives_a_refresh(site, page):
    site.tell(failed_booking("hangzhou", "帮我在杭州订酒店"))
    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type("杭州")
    site.serve.post("/openai/chat/completions", question("Just arrived"))
    expect(page.get_by_role("link", name="Just arrived")).to_be_visible()
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile(r"/\?q=%E6%9D%AD%E5%B7%9E$"))
    expect(page.locator("a.title")).to_have_text(["帮我在杭州订酒店"])
    page.get_by_label("Tool", exact=True).select_option("book_hotel")
    page.wait_for_url(re.compile("q=.*&tool=book_hotel$"))
    page.get_by_label("Status").select_option("clean")
    page.wait_for_url(re.compile("status=clean"))
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Status")).to_have_value("")
    page.locator("#rows .why").click()
    expect(page).to_have_url(re.compile("/runs/hangzhou$"))


def test_a_user_leads_to_a_session_and_on_to_a_step(site, page):
    site.tell(support_chat("monday", ["Where is order 77?"], user="ann & bo/#", session=".."))
    site.tell(support_chat("tuesday", user="ann & bo/#", session="..", minute=1))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/users")
    page.get_by_role("row", name="ann & bo/#").locator("a[href^='/sessions']").click()
    page.get_by_role("link", name="Where is order 77?").click()
    expect(page.locator(".message.user .bubble")).to_have_text(["Where is order 77?", "Hi", re.compile("refund")])
    assert not overflows(page)
    page.get_by_role("link", name="Agent, step 2").click()
    expect(page).to_have_url(re.compile("/runs/tuesday#step-2$"))
    page.get_by_title("This user's runs").click()
    expect(page.locator("a.title")).to_have_count(2)
    page.get_by_title("Remove this filter").click()
    expect(page).not_to_have_url(re.compile("user="))


def test_a_page_is_not_drawn_before_its_controls_work(page):
    page.goto("/")
    scripts = "performance.getEntriesByType('resource').filter(one => one.name.endsWith('/main.js'))"
    assert page.evaluate(f"{scripts}.map(one => one.renderBlockingStatus)") == ["blocking"]


def test_the_focus_stays_on_a_row_that_changes(site, page):
    site.serve.post(path := "/r/focused/openai/chat/completions", question("In focus"))
    page.goto("/")
    page.get_by_role("link", name="In focus").focus()
    site.serve.post(path, question("More"))
    expect(page.locator("#run-focused td.number").first).to_have_text("2")
    expect(page.get_by_role("link", name="In focus")).to_be_focused()


def test_a_run_that_needs_a_person_is_stopped_and_resolved_from_the_failures(site, page):
    talk = (story := Story("stuck")).talk("Keep trying", tools=["pay"])
    for _ in range(3):
        talk.uses("pay", "Error: declined", city="Rome")
    talk.says()
    page.goto("/failures")
    site.tell(story)
    page.locator("#run-stuck").get_by_role("button", name="Stop the run").click()
    expect(page.locator("#run-stuck .chip")).to_have_text("stopped")
    assert site.serve.post("/r/stuck/openai/chat/completions", question()).status == 400
    page.get_by_label("Note").fill("The card is fixed")
    page.get_by_role("button", name="Resolve and let it go on").click()
    expect(page.locator("#waiting")).to_have_count(0)
    assert [entry["note"] for entry in site.api("runs/stuck")["resolutions"]] == ["The card is fixed"]
    assert site.serve.post("/r/stuck/openai/chat/completions", question()).status == 200


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_the_window_and_links_to_its_json(browser, site, scheme):
    run = site.tell(failed_booking(scheme, "W" * 400))
    step = run["steps"][2]
    paths = ["/", "/failures", "/overview", "/tools", "/routes", "/versions", "/comparisons", "/docs"]
    paths += [f"/runs/{scheme}", f"/steps/{step['id']}", f"/steps/{step['id']}/replay", f"/versions/{step['version']}"]
    with page_of(browser, site.serve, color_scheme=scheme) as page:
        for path in [*paths, f"/diff?a={scheme}&b={scheme}"]:
            assert (path, page.goto(path).status, overflows(page)) == (path, 200, False)
            as_json = site.get(page.get_by_role("link", name="JSON", exact=True).get_attribute("href"))
            assert (path, as_json.status, type(as_json.json)) == (path, 200, dict)


def test_the_theme_is_remembered_and_times_are_in_the_viewers_zone(browser, site):
    story = failed_booking("zoned")
    site.tell(story)
    with page_of(browser, site.serve, timezone_id="Asia/Tokyo", color_scheme="light") as page:
        page.goto("/runs/zoned")
        expect(page.locator("#summary time")).to_have_text("24 Dec 2026, 21:00:01")
        text_color = "getComputedStyle(document.body).color"
        light = page.evaluate(text_color)
        page.get_by_label("Switch between light and dark").click()
        page.reload()
        assert page.evaluate(text_color) != light


def test_a_chart_is_read_by_keyboard_and_leads_to_its_calls(site, page):
    site.serve.post("/openai/chat/completions", question("Charted"), {"x-playhead-tags": "kind=charted"})
    page.goto("/overview?tag=kind=charted")
    page.get_by_role("group", name="Model calls over time").press("ArrowRight")
    expect(page.locator("output").first).to_contain_text("gpt-4o-mini 1")
    page.keyboard.press("Enter")
    expect(page.locator(".calls .of-run")).to_have_text(["Charted"])


def test_a_tools_failure_rate_opens_its_failing_calls(site, page):
    story = failed_booking("rated", "Book a rated room")
    tag_calls(story, kind="rated")
    site.tell(story)
    page.goto("/tools?tag=kind=rated&since=9999w")
    page.get_by_role("row", name="book_hotel").get_by_role("link", name="100%").click()
    expect(page.locator("#total")).to_have_text("1 tool call")
    expect(page.locator(".calls .task")).to_contain_text(["Error: no rooms"])

    # The link has fixed the period, and removing it brings back the choice of periods.
    page.get_by_role("link", name=re.compile(" to ")).and_(page.locator(".chip")).click()
    expect(page.get_by_label("Any time")).to_have_value("")
    page.locator(".calls a.title").click()
    expect(page).to_have_url(re.compile("/steps/"))


def test_a_segment_of_a_bar_opens_the_calls_of_its_series(site, page):
    for team in ("red", "red", "blue"):
        story = Story(None)
        story.talk(f"Play for {team}").says()
        tag_calls(story, kind="segments", team=team)
        site.tell(story)
    page.goto("/overview?tag=kind=segments&by=tag:team")
    chart = page.get_by_role("group", name="Model calls over time")
    for key in ("ArrowRight", "ArrowUp", "ArrowUp"):
        chart.press(key)
    expect(page.locator("output").first).to_have_text(re.compile(": blue 1$"))
    chart.get_by_label("red 2", exact=True).click()
    expect(page.locator(".calls .of-run")).to_have_text(["Play for red", "Play for red"])
