"""The navigation and the hints, on a phone and by keyboard."""

import pytest
from playwright.sync_api import expect

from support.page_checks import accessibility_problems, layout_problems
from support.site import failed_booking

pytestmark = pytest.mark.slow


def test_each_link_leads_to_a_page_that_marks_it_as_current(site, page):
    page.goto("/")
    navigation = page.get_by_role("navigation", name="Pages")
    expect(page.get_by_role("button", name="Menu")).to_be_hidden()
    expect(navigation.get_by_role("group", name="Debug")).to_contain_text("Sessions")
    expect(navigation.get_by_role("group", name="Evaluate")).to_contain_text("Evaluators")
    for link in navigation.get_by_role("link").all():
        path = link.get_attribute("href")
        assert f'<a href="{path}" aria-current="page">' in site.get(path).text, path


@pytest.mark.parametrize("width", [1000, 1140, 1400])
def test_the_navigation_fits_where_its_layout_changes(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto("/tools")
    assert layout_problems(page, width) == []


def test_a_phone_has_a_menu_that_works_by_keyboard(page):
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto("/tools")
    menu, calls = page.get_by_role("button", name="Menu"), page.get_by_role("link", name="Calls", exact=True)
    expect(calls).to_be_hidden()

    menu.press("Enter")
    assert layout_problems(page, 400) + accessibility_problems(page, "light") == []
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(calls).to_be_focused()
    page.keyboard.press("Escape")
    expect(calls).to_be_hidden()
    expect(menu).to_be_focused()

    menu.click()
    calls.click()
    page.wait_for_url("**/calls")


def test_a_tooltip_is_shown_without_a_mouse(site, page):
    step = site.tell(failed_booking("hinted"))["steps"][2]
    page.goto(f"/steps/{step['id']}")
    page.locator(".context").focus()
    expect(page.locator("#toast")).to_contain_text("What fills the context")
