"""Scoring, stopping, exporting and deleting a run from its page."""

import pytest
from playwright.sync_api import expect

from playhead.schemas.events import HandedOff, Started
from support.site import support_chat

pytestmark = pytest.mark.slow


def test_a_note_goes_with_the_button_beside_its_menu(site, page):
    site.tell(support_chat("noted"))
    page.goto("/runs/noted")
    page.get_by_label("Score it with a note").click()
    page.get_by_label("The score's note").fill("The wrong city")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("Choose one of the buttons")
    assert site.api("runs/noted")["scores"] == []
    page.get_by_role("button", name="Fail", exact=True).click()
    expect(page.locator("#scores")).to_contain_text("The wrong city")


def test_enter_in_the_note_beside_stop_does_not_resolve_the_run(site, page):
    story = support_chat("needy")
    story.note(HandedOff("needs approval"))
    site.tell(story)
    page.goto("/runs/needy")
    notice = page.locator("#notes")
    notice.get_by_label("Note").fill("The wrong customer")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("Choose one of the buttons")
    notice.get_by_role("button", name="Stop the run").click()
    expect(page.locator("#summary .status")).to_have_text("failed")
    run = site.api("runs/needy")
    assert (run["resolutions"], run["stop"]["note"]) == ([], "The wrong customer")


def test_a_run_is_exported_and_then_deleted_after_a_confirmation(site, page):
    site.tell(support_chat("unwanted"))
    replay = support_chat("its-replay")
    replay.note(Started([], replay_of="unwanted"))
    site.tell(replay)
    page.goto("/runs/unwanted")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    assert download.value.suggested_filename == "unwanted.jsonl"
    page.get_by_role("link", name="Delete").click()
    page.wait_for_url("/delete?run=unwanted")
    page.get_by_label("Also delete its 1 replay").check()
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("Choose one of the buttons")
    assert site.get("/api/runs/unwanted").status == 200
    page.get_by_role("button", name="Delete permanently").click()
    expect(page.get_by_role("heading", name="The run is deleted")).to_be_visible()
    assert [site.get(f"/api/runs/{run}").status for run in ("unwanted", "its-replay")] == [404, 404]
