"""Creating and revoking a key, in a browser."""

import pytest
from playwright.sync_api import expect

from support.http import wait_for
from support.page_checks import accessibility_problems, layout_problems
from support.provider import question

pytestmark = pytest.mark.slow


def test_an_admin_sees_a_key_once_and_confirms_before_revoking_it(site, page):
    def status_with(key):
        return site.serve.post("/openai/chat/completions", question(), {"x-playhead-token": key}).status

    page.goto("/keys")
    page.get_by_label("Name").fill("shop-bot")
    page.get_by_label("Project").fill("Shop")
    page.get_by_label("US dollars a day").fill("2.5")
    page.get_by_role("button", name="Create a key").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be a project's name")
    page.problems[:] = [problem for problem in page.problems if "400" not in problem]

    page.get_by_label("Project").fill("shop")
    page.get_by_role("button", name="Create a key").click()
    key = page.locator(".new-secret pre").inner_text()
    expect(page.get_by_role("row", name="shop-bot")).to_contain_text("$2.50 a day")
    assert accessibility_problems(page, "light") == []

    page.goto("/keys")
    assert key not in page.content()
    assert layout_problems(page, 375) == []
    page.get_by_role("button", name="Revoke shop-bot").click()
    page.get_by_role("button", name="Cancel").click()
    assert status_with(key) == 200
    page.get_by_role("button", name="Revoke shop-bot").click()
    page.get_by_role("button", name="Revoke for good").click()
    expect(page.get_by_role("row", name="shop-bot")).to_contain_text("Revoked")
    wait_for(lambda: status_with(key) == 401)
