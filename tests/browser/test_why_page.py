"""From a failure to its proof and its fix, in a browser."""

import pytest
from playwright.sync_api import expect

from support.browser import overflows
from support.site import GIFT_FIRST, PAYMENT_SETTINGS, long_story, payer, payment, site_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), PAYMENT_SETTINGS) as site:
        yield site


def follow(page, name, url):
    page.get_by_role("link", name=name, exact=True).click()
    page.wait_for_url(url)


def test_a_failure_is_explained_proved_and_fixed_on_a_phone(site, page):
    site.tell(payment("good", "credit", task="Pay the bill"))
    site.tell(payment("bad", task="Pay the bill"))
    site.answers_with(payer("credit", "gift"))
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto("/runs/bad")
    page.get_by_role("link", name="Go to the deciding step, step 4").press("Enter")
    expect(page.locator("#step-4.deciding")).to_be_focused()
    assert not overflows(page)

    follow(page, "Prove it", "**/why/proof")
    page.get_by_label("Simulate tool results").check()
    expect(page.get_by_label("Budget in US dollars")).to_have_value("1")
    assert site.provider.seen == []
    assert not overflows(page)
    start(page, "Start the proof")
    expect(page.locator("#verdict")).to_contain_text("Proved by replay")
    expect(page.locator("#verdict .basis")).to_contain_text("rests on simulation")
    assert not overflows(page)

    site.answers_with(payer("gift"))
    follow(page, "Try a change", "**/why/fix?simulate=tools")
    page.get_by_label("System prompt").fill(GIFT_FIRST.replace("gift", "named"))
    page.get_by_label("Replays on each side").fill("6")
    start(page, "Try the change")
    expect(page.get_by_role("region", name="Before")).to_contain_text("0 of 6")
    expect(page.get_by_role("region", name="After")).to_contain_text("6 of 6")
    expect(page.locator("#similar")).to_contain_text("1 of 1 similar run still passed")
    assert not overflows(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as test").click()
    assert download.value.suggested_filename.endswith(".zip")


def start(page, button):
    expect(page.locator(".estimate")).to_have_attribute("aria-busy", "false")
    page.get_by_role("button", name=button).click()
    page.wait_for_url("**/jobs/*")


def test_a_cancelled_job_resumes_with_its_settings(site, page, stalling):
    site.tell(payment("cancelled"))
    site.answers_with(stalling())
    page.goto("/runs/cancelled/why/fix")
    page.get_by_label("The description of pay").fill("Mine")
    page.get_by_label("Budget in US dollars").fill("0.5")
    start(page, "Try the change")
    page.get_by_role("button", name="Cancel").click()
    follow(page, "Resume", "**/why/fix?again=*")
    expect(page.get_by_label("The description of pay")).to_have_value("Mine")
    expect(page.locator("#cost")).to_contain_text("$")
    expect(page.get_by_label("Budget in US dollars")).to_have_value("0.5")


def test_submitting_twice_starts_one_job(site, page):
    run = site.tell(payment("twice"))
    site.answers_with(payer("gift"))
    page.goto(f"/steps/{run['steps'][4]['id']}/replay")
    page.locator("form.fork").evaluate("form => { form.requestSubmit(); form.requestSubmit(); }")
    page.wait_for_url("**/diff?b=*")
    assert [job["run"] for job in site.api("jobs")["jobs"]].count("twice") == 1


def test_a_long_run_gets_its_answer_after_the_page(site, page):
    story, talk = long_story("long", 60)
    talk.says()
    story.score(False, name="policy", source="evaluator", step=story.exchanges[30].id)
    site.tell(story)
    page.goto("/runs/long")
    expect(page.locator("#answer")).to_contain_text("An opinion, not proved")
    expect(page.locator("#step-61 #deciding-chip")).to_have_text("suspected step")
