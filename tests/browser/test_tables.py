"""Sorting and stacking, on a table that the test serves inside the frame of a real page."""

import re

import pytest
from playwright.sync_api import expect

from support.page_checks import layout_problems

pytestmark = pytest.mark.slow

HEADINGS = "<th>Tool</th>" + "".join(f'<th class="number">{name}</th>' for name in ("Calls", "Time", "Size"))


def row(name, calls, milliseconds, time):
    return (
        f'<tr id="{name}"><td class="task"><a class="title" href="/">{name}</a></td><td class="number">{calls}</td>'
        f'<td class="number" data-value="{milliseconds}">{time}</td><td class="number">2 kB</td></tr>'
    )


@pytest.fixture
def rows():
    return [row("pay", "1,200", 900, "900 ms"), row("ask", "30", "", "unknown"), row("book", "4", 1500, "1.5 s")]


def show(page, site, rows, attribute="data-sortable"):
    """Open a live page with a table of `rows`, which the test can then change."""
    frame = site.get("/tools").text

    def serve(route):
        head = f'<thead id="names"><tr>{HEADINGS}</tr></thead>'
        table = f'<table id="table" data-live data-keyed data-polls="fast" {attribute}>{head}'
        table += f'<tbody id="rows" data-keyed>{"".join(rows)}</tbody></table>'
        html = re.sub(r"<main.*</main>", f'<main id="main">{table}</main>', frame, flags=re.DOTALL)
        route.fulfill(content_type="text/html", body=html)

    page.route("**/table", serve)
    page.goto("/table")


def expect_order(page, *names):
    expect(page.locator("td.task")).to_have_text(names)


def test_a_column_is_sorted_by_its_values_with_the_unknown_last(site, page, rows):
    show(page, site, rows)
    page.get_by_role("button", name="Time").click()
    expect_order(page, "book", "pay", "ask")
    expect(page.locator("[aria-sort=descending]")).to_have_text("Time")
    page.keyboard.press("Enter")
    expect_order(page, "pay", "book", "ask")

    page.get_by_role("button", name="Calls").press("Space")
    expect_order(page, "pay", "ask", "book")
    page.get_by_role("button", name="Tool").click()
    expect_order(page, "ask", "book", "pay")
    expect(page.locator("[aria-sort]")).to_have_text("Tool")
    expect(page.get_by_role("button", name="Size")).to_have_count(0)


def test_the_order_and_the_focus_survive_updates_and_the_order_a_reload(site, page, rows):
    show(page, site, rows)
    page.get_by_role("button", name="Time").click()
    page.get_by_role("link", name="pay").focus()
    rows.append(row("look", "7", 1000, "1.0 s"))
    expect_order(page, "book", "look", "pay", "ask")
    expect(page.get_by_role("link", name="pay")).to_be_focused()
    page.reload()
    expect_order(page, "book", "look", "pay", "ask")


def test_a_list_that_was_cut_short_says_what_it_sorted(site, page, rows):
    show(page, site, rows, 'data-sortable="part"')
    page.get_by_role("button", name="Time").click()
    rows.append(row("look", "7", 1000, "1.0 s"))
    expect(page.locator("caption")).to_have_text("Only these 4 rows are sorted. The list has more.")


def test_a_list_with_pages_is_not_sorted_in_the_browser(site, page, rows):
    show(page, site, rows, attribute="")
    expect(page.locator("td[data-label=Time]")).to_have_count(3)
    expect(page.locator("table button")).to_have_count(0)


def test_a_table_is_stacked_with_labels_only_while_it_does_not_fit(site, page, rows):
    show(page, site, rows)
    assert layout_problems(page, 400) == []
    label = page.locator("#pay > [data-value]").evaluate("(cell) => getComputedStyle(cell, '::before').content")
    assert label == '"Time"'
    page.get_by_role("button", name="Time").click()
    expect_order(page, "book", "pay", "ask")

    page.set_viewport_size({"width": 1024, "height": 768})
    expect(page.locator("table.stacked")).to_have_count(0)
