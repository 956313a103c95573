"""Users, sessions and pass rates, on the pages and in the API."""

from datetime import timedelta
from urllib.parse import urlencode

import pytest

from support.builders import START
from support.figures import find_figures
from support.site import support_chat

pytestmark = pytest.mark.slow

ODD = '<img src=x>/?&#%2F" 杭州'


@pytest.fixture(scope="module", autouse=True)
def chats(site):
    """Ann has a run that passed, one that failed and an unscored one. The user with an odd id has no score."""
    for minute, ok in enumerate([True, False, None]):
        story = support_chat(f"ann-{minute}", [f"Question {minute}"], "ann", "ann's chat", minute)
        if ok is not None:
            story.score(ok)
        site.tell(story)
    site.tell(support_chat("odd", ["Odd question"], ODD, ODD, minute=10))


def read_back(site, session):
    """Follow a session's pages to its start. Return what the user said, and the number of pages."""
    said, pages, place = [], 0, {}
    while place is not None:
        query = {name: value for name, value in place.items() if value}
        view = site.api(f"session?{urlencode({'id': session} | query)}")
        lines = [message["line"] for part in view["runs"] for message in part["messages"]]
        said[:0] = [line["text"] for line in lines if line["kind"] == "user"]
        pages, place = pages + 1, view["earlier"]
    return said, pages


@pytest.mark.parametrize("path", ["/users", "/sessions", "/overview"])
def test_a_pass_rate_opens_its_passing_runs_and_its_denominator_the_scored_ones(site, path):
    page = site.get(f"{path}?user=ann").text
    listed = {}
    for url, _, text in find_figures(page):
        if "score=" in url:
            listed[text] = [run["id"] for run in site.api(f"runs{url.removeprefix('/')}")["runs"]]
    assert listed == {"50%": ["ann-0"], "1": ["ann-0"], "2": ["ann-1", "ann-0"]}


@pytest.mark.parametrize("path", ["/users", "/sessions", "/overview"])
def test_a_pass_rate_with_no_scored_run_is_unknown(site, path):
    page = site.get(f"{path}?{urlencode({'user': ODD})}").text
    assert '<td class="number"><span class="faint">unknown</span></td>' in page
    assert "score=" not in page


@pytest.mark.parametrize(
    ("scope", "count"),
    [({"user": "ann"}, 3), ({"session": ODD}, 1), ({"until": (START + timedelta(seconds=30)).isoformat()}, 1)],
)
def test_lists_and_figures_take_the_same_filters(site, scope, count):
    query = urlencode(scope)
    assert len(site.api(f"runs?{query}")["runs"]) == count
    assert site.api(f"failures?{query}")["runs"] == count
    assert site.api(f"overview?{query}")["total"]["figures"]["calls"] == count
    assert site.api(f"stats?{query}")["runs"][0]["runs"] == count
    assert site.api(f"users?{query}")["users"][0]["runs"] == count


def test_an_odd_id_stays_text_and_its_filter_can_be_removed(site):
    for path in ("/", "/users", "/sessions", "/failures", "/overview", "/tools", "/routes", "/versions"):
        page = site.get(f"{path}?{urlencode({'user': ODD})}").text
        assert f'href="{path}" title="Remove this filter"' in page
        assert "<img src=x" not in page
    assert read_back(site, ODD) == (["Odd question"], 1)


def test_a_session_is_its_runs_in_order(site):
    view = site.api("session?id=ann%27s+chat")
    assert [(part["run"]["id"], len(part["scores"])) for part in view["runs"]] == [
        ("ann-0", 1),
        ("ann-1", 1),
        ("ann-2", 0),
    ]
    assert [message["line"]["text"] for message in view["runs"][0]["messages"]] == ["Question 0", "About Question 0"]
    assert site.get("/session?id=nobody").status == 404
    assert site.get("/session?id=ann%27s+chat&run=odd").status == 404


def test_the_pages_of_a_long_session_have_each_message_once(site):
    turns = [f"Turn {number}" for number in range(145)]
    story = support_chat("long", turns[:120], session="long", minute=20)
    for number in range(120, 145):
        short = support_chat(f"short-{number}", [turns[number]], session="long", minute=number)
        story.exchanges += short.exchanges
    site.tell(story)
    assert read_back(site, "long") == (turns, 4)
