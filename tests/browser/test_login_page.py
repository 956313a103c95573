"""Logging in and out, in a browser."""

import pytest
from playwright.sync_api import expect

from support.provider import question
from support.site import site_in

pytestmark = pytest.mark.slow

TOKEN = "3f1c9a7e5b2d4086aa17"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), PLAYHEAD_TOKEN=TOKEN) as site:
        yield site


def test_a_person_logs_in_scores_a_run_and_logs_out(site, page):
    site.serve.post("/r/mine/openai/chat/completions", question("Book a room"), {"x-playhead-token": TOKEN})
    site.serve.settle()
    page.goto("/runs/mine")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_count(1)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    page.wait_for_url("/runs/mine")
    with page.expect_navigation():
        page.get_by_role("button", name="Pass").click()
    assert site.get("/api/runs/mine", {"authorization": f"Bearer {TOKEN}"}).json["passed"] is True
    page.get_by_role("button", name="owner").click()
    page.get_by_role("button", name="Log out").click()
    page.wait_for_url("/login")
    assert page.goto("/runs/mine").status == 401
    page.problems[:] = [problem for problem in page.problems if "401" not in problem]
