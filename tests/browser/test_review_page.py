"""The review page, used by keyboard."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from playhead.schemas.exchange import Labels
from support.stories import Story

pytestmark = pytest.mark.slow


def record_chat(site, run, seconds):
    story = Story(run)
    story.tick(seconds)
    story.talk(f"Where is <b>{run}</b>?").says("It has shipped.")
    story.exchanges = [replace(call, labels=Labels(run, user="keys")) for call in story.exchanges]
    site.tell(story)


def test_a_person_scores_skips_and_undoes_without_a_mouse(site, page):
    for seconds, run in enumerate(("oldest", "middle", "newest")):
        record_chat(site, run, seconds * 10)
    chat = page.locator(".chat")
    page.goto("/review?user=keys")
    expect(chat).to_contain_text("Where is <b>newest</b>?")

    page.keyboard.press("j")
    expect(page.locator("#position")).to_have_text("Run 2 of 3.")
    page.wait_for_load_state()
    page.keyboard.press("n")
    page.keyboard.type("off topic")  # Its letters are shortcuts too.
    page.keyboard.press("Enter")
    page.keyboard.press("f")
    expect(chat).to_contain_text("oldest")
    [score] = site.api("runs/middle")["scores"]
    assert (score["ok"], score["note"]) == (False, "off topic")

    page.wait_for_load_state()
    page.keyboard.press("u")
    expect(chat).to_contain_text("middle")
    assert site.api("runs/middle")["scores"] == []

    page.wait_for_load_state()
    page.keyboard.press("p")
    expect(page.locator("#position")).to_have_text("Run 2 of 2.")
    assert site.api("runs/middle")["passed"] is True
