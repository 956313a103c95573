import pytest
from playwright.sync_api import expect

from support.provider import question
from support.site import site_in

TOKEN = "3f1c9a7e5b2d4086aa17"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), PLAYHEAD_TOKEN=TOKEN) as site:
        yield site


def test_a_person_logs_in_scores_a_run_and_logs_out(site, page):
    site.serve.post("/r/mine/openai/chat/completions", question("Book a room"), {"x-playhead-token": TOKEN})
    site.serve.settle()
    page.goto("/runs/mine")
    for token in ("wrong", TOKEN):
        expect(page.get_by_role("alert")).to_have_count(int(token == TOKEN))
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
    page.wait_for_url("/runs/mine")
    with page.expect_navigation():
        page.get_by_role("button", name="Pass").click()
    assert site.get("/api/runs/mine", {"authorization": f"Bearer {TOKEN}"}).json["passed"] is True
    page.get_by_role("button", name="Log out").click()
    page.wait_for_url("/login")
    assert page.goto("/runs/mine").status == 401
    page.problems[:] = [one for one in page.problems if "401" not in one]
