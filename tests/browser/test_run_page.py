"""A run's page, in a browser."""

import base64
import re
import subprocess

import pytest
from playwright.sync_api import expect

from playhead.demo.agents import beach_url
from support.provider import model, question, says
from support.site import failed_booking, long_story, support_chat
from support.stories import Story

pytestmark = pytest.mark.slow

CHAT = "/openai/chat/completions"


def test_a_run_opens_at_its_cause_and_j_and_k_move(site, page):
    site.tell(failed_booking("keys"))
    page.goto("/runs/keys")
    expect(page.locator("#verdict .sentence")).to_contain_text("at step 4: book_hotel")
    expect(page.locator("#step-4")).to_be_in_viewport()
    expect(page.locator("#step-3")).to_be_hidden()
    for key, n in (("j", 5), ("k", 4), ("k", 3)):
        page.keyboard.press(key)
        expect(page.locator(f"#step-{n}")).to_be_focused()
    expect(page).to_have_url(re.compile("#step-3$"))


def test_a_long_run_loads_only_the_steps_that_are_looked_at(site, page):
    story, talk = long_story("long", 150)
    talk.says("Found it")
    site.tell(story)
    page.goto("/runs/long#step-202")
    expect(page.locator("#step-202")).to_be_in_viewport()
    expect(page.locator("#step-202")).to_contain_text("place 100: ok")
    expect(page.locator("#step-130")).to_have_count(0)
    page.locator("#bar-301").click()
    expect(page.get_by_text("Found it")).to_be_in_viewport()


def test_new_steps_appear_while_a_run_is_in_progress(site, page, stalling):
    site.answers_with(slow := stalling())
    site.serve.post("/r/growing/deepseek/ping", {})
    page.goto("/runs/growing")
    with site.serve.begin(f"/r/growing{CHAT}", question("Still there?")):
        expect(page.locator("#summary .status")).to_have_text("running")
        expect(page.locator("#step-2")).to_contain_text("Still there?")
        expect(page.locator("#bar-2")).to_contain_text("running")
        expect(page.locator("#ruler")).to_contain_text("running")
        slow.let_go()
        expect(page.locator("#step-2")).to_contain_text("Rome is 24°C.")


def test_a_score_is_one_click(site, page):
    (story := Story("scored")).talk().says()
    site.tell(story)
    page.goto("/runs/scored")
    page.get_by_role("button", name="Fail", exact=True).click()
    expect(page.locator("#summary .status")).to_have_text("failed")
    page.get_by_label("Score it with a note").click()
    page.get_by_label("The score's note").fill("Right after all")
    page.get_by_role("button", name="Passed").click()
    expect(page.locator("#scores")).to_contain_text("Right after all")
    assert site.api("runs/scored")["passed"]


def test_a_step_gets_a_value_and_a_verdict_and_loses_them_again(site, page):
    site.tell(support_chat("stepwise"))
    page.goto("/runs/stepwise")
    step = page.locator("#step-2")
    page.get_by_label("Score step 2").click()
    step.get_by_role("button", name="Value only").click()
    expect(step.get_by_label("Value")).to_be_focused()
    step.get_by_label("Value").fill("0")
    step.get_by_role("button", name="Value only").click()
    expect(step.locator(".score")).to_contain_text("rated 0")

    page.get_by_label("Score step 2").click()
    step.get_by_role("button", name="Failed").click()
    expect(page.locator("#summary .status")).to_have_text("failed")
    expect(page.locator("#step-2.cause")).to_be_in_viewport()
    step.get_by_role("button", name="Remove").click()
    expect(page.locator("#summary .status")).to_have_text("clean")
    assert site.api("runs/stepwise")["scores"] == []


def test_one_click_overrules_an_evaluator(site, page):
    story = support_chat("judged")
    story.score(False, name="policy", source="evaluator", step=story.exchanges[1].id, quotes=("About How long",))
    site.tell(story)
    page.goto("/runs/judged")
    scores = page.locator("#scores")
    expect(scores.locator("blockquote")).to_have_text("About How long")
    scores.get_by_role("link", name="step 2").click()
    expect(page.locator("#step-2")).to_be_focused()
    scores.get_by_role("button", name="Agree").click()
    expect(scores.locator(".confirmed")).to_contain_text("by an evaluator")
    scores.get_by_role("button", name="Remove").last.click()
    scores.get_by_role("button", name="Overrule").click()
    expect(scores.locator(".overruled")).to_contain_text("by an evaluator")
    assert site.api("runs/judged")["passed"]


def test_the_copied_curl_sends_the_same_bytes(site, page):
    site.answers_with(model)
    site.serve.post(f"/r/curled{CHAT}", question("it's $(touch ran) `touch ran` \\ 杭州"))
    page.goto("/runs/curled")
    page.get_by_role("link", name="Copy as curl").click()
    expect(page.locator("#toast")).to_have_text("Copied")
    command = ["sh", "-c", page.evaluate("navigator.clipboard.readText()")]
    assert site.workspace.spawn(command, {"OPENAI_API_KEY": "mine"}, stdout=subprocess.DEVNULL).wait() == 0
    first, again = site.provider.seen
    assert (again.body, again.headers["authorization"]) == (first.body, "Bearer mine")
    assert not (site.workspace.folder / "ran").exists()


def test_markdown_and_images_are_rendered_and_nothing_runs_or_loads(site, page):
    remote = f"{site.provider.url}/seen.png"
    site.answers_with(says(f"**Bold** <img src=x onerror=alert(1)> ![far]({remote}) [go](javascript:alert(2))"))
    svg = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"/>').decode()
    urls = [beach_url(), f"data:image/png;base64,{svg}", remote]
    site.serve.post(f"/r/rich{CHAT}", question([{"type": "image_url", "image_url": {"url": url}} for url in urls]))
    page.goto("/runs/rich")
    expect(page.locator(".assistant strong")).to_have_text("Bold")
    expect(page.locator(".assistant")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#transcript img")).to_have_count(1)
    expect(page.locator("#transcript img")).not_to_have_js_property("naturalWidth", 0)
    assert page.locator(".assistant a").evaluate_all("links => links.map(link => link.href)") == [remote]
    assert len(site.provider.seen) == 1


def test_a_text_is_folded_only_while_it_is_long(site, page):
    (story := Story("folded")).talk("word " * 150).says("line\n\n" * 60 + "The end")
    site.tell(story)
    page.set_viewport_size({"width": 320, "height": 768})
    page.goto("/runs/folded")
    expect(page.get_by_role("button", name="Show all")).to_have_count(2)
    page.set_viewport_size({"width": 1400, "height": 768})
    expect(page.get_by_role("button", name="Show all")).to_have_count(1)
    page.get_by_role("button", name="Show all").click()
    expect(page.locator(".assistant .text")).to_have_css("max-height", "none")
