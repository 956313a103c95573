"""Starting and following a replay, in a browser."""

import zipfile

import pytest
from playwright.sync_api import expect

from support.site import booker, failed_booking

pytestmark = pytest.mark.slow


def open_the_form(site, page, label):
    site.tell(failed_booking(label))
    page.goto(f"/runs/{label}")
    page.get_by_role("link", name="Replay from here").click()
    page.wait_for_url("**/replay")


def test_a_failure_is_replayed_with_another_result_and_saved(site, page):
    site.answers_with(booker)
    open_the_form(site, page, "mended")
    expect(page.locator("#cost")).to_have_text("$0.000021")
    page.get_by_label("The result of book_hotel").fill("Booked: room 7")
    page.get_by_label("Model", exact=True).select_option(label="Another model on openai…")
    page.get_by_label("The model's name").fill("gpt-4o")
    expect(page.locator("#cost")).to_have_text("$0.000350")
    page.get_by_role("button", name="Run the replay").click()

    expect(page.locator("#verdict")).to_contain_text("The first difference is at step 4.")
    expect(page.locator("#verdict")).to_contain_text("Gone from the replay")
    expect(page.locator("summary", has_text="3 equal steps")).to_be_visible()
    expect(page.locator(".pairing .source")).to_have_text(["tape", "tape", "tape", "mock", "live"])
    expect(page.locator(".pairing.first")).to_contain_text("Booked: room 7")
    assert [sent.json["model"] for sent in site.provider.seen] == ["gpt-4o"]

    page.get_by_role("link", name="Save as test").click()
    page.wait_for_url("**/saved-test?*")
    expect(page.locator(".command")).to_contain_text("&& playhead test ")
    page.get_by_label("The command that starts your agent").fill("python agent.py")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the test").click()
    assert [name.rpartition(".")[2] for name in zipfile.ZipFile(download.value.path()).namelist()] == ["jsonl", "toml"]

    page.go_back()
    page.get_by_role("link", name="Try another change").click()
    expect(page.get_by_label("The result of book_hotel")).to_have_value("Booked: room 7")
    expect(page.locator("#cost")).to_have_text("$0.000350")
    # The form shows gpt-4o as a listed model or as a typed one, so check the request that it would send.
    with page.expect_request(lambda request: request.method == "POST" and request.url.endswith("/replay")) as sent:
        page.get_by_role("button", name="Run the replay").click()
    assert sent.value.post_data_json["model"] == "openai/gpt-4o"
    expect(page.locator("#verdict")).to_contain_text("Gone from the replay")


def test_a_replay_is_watched_and_stopped(site, page, stalling):
    site.answers_with(stalling())
    open_the_form(site, page, "watched")
    page.get_by_label("System prompt").fill("Be brief.")
    page.keyboard.press("Control+Enter")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#verdict")).to_contain_text("The replay is running.")
    expect(page.locator("#pair-5-5")).to_be_visible()
    assert [job["run"] for job in site.api("jobs")["jobs"]].count("watched") == 1
    page.get_by_role("button", name="Stop the replay").click()
    expect(page.locator("#verdict")).to_contain_text("The replay was stopped before its end.")


def test_a_refusal_is_shown_and_the_edits_stay(site, page):
    open_the_form(site, page, "refused")
    page.get_by_label("The user's latest message").fill(" ")
    page.get_by_label("The description of book_hotel").fill("Mine")
    page.get_by_role("button", name="Run the replay").click()
    expect(page.get_by_role("alert")).to_contain_text("The user's message is empty")
    expect(page.get_by_label("The description of book_hotel")).to_have_value("Mine")
