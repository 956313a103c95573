"""Every figure on a page opens a list with exactly the rows that it counted."""

import html
import re
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from playhead.config.home import Home
from playhead.dashboard.permissions import Credential, Identity, set_identity
from playhead.dashboard.routes import calls, filters, review, run_list, stats, users
from playhead.dashboard.services import LatestStatus, Services
from playhead.proxy.access import Access
from playhead.recorder.recorder import Recorder
from playhead.schemas.callers import OWNER
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store import filters as store_filters
from playhead.store.runs import get_choices
from support.figures import PERIOD_START, check_figures, find_figures, mixed_traffic
from support.journals import write
from support.store import engine  # noqa: F401

pytestmark = pytest.mark.slow

PERIOD = f"since={PERIOD_START:%FT%T}"


@pytest.fixture(scope="module")
def client(engine, tmp_path_factory):  # noqa: F811
    home = Home(tmp_path_factory.mktemp("figures"))
    for story in mixed_traffic():
        write(home, *story.exchanges, events=story.events)
    recorder = Recorder(home, engine, Config())
    while recorder.take_batch():
        pass

    folder = SimpleNamespace(drops=lambda: SimpleNamespace(last=None))
    service = SimpleNamespace(
        current_database=lambda: engine, lag=lambda: 0, problem=None, folder=folder, config=Config()
    )
    app = FastAPI()
    app.state.services = Services(service, None, LatestStatus(False), Access(), environment={}, is_demo=False)

    @app.middleware("http")
    async def admit_the_owner(request, call_next):
        set_identity(request, Identity(OWNER, Credential.NONE))
        return await call_next(request)

    for registry in (run_list.routes, calls.routes, stats.figure_routes, users.routes, review.routes):
        app.include_router(registry.router)
    # The data never changes, and hundreds of pages would each ask for the same choices.
    choices = get_choices(engine)
    with TestClient(app) as client, pytest.MonkeyPatch.context() as patch:
        for module in (run_list, calls):
            patch.setattr(module, "get_choices", lambda _: choices)
        yield client


def all_pages(client, path, key, **filters):
    """Read a list two rows at a time. Return its rows, and its first page."""
    first = page = client.get(path, params=filters | {"limit": 2}).json()
    rows = list(page[key])
    while page["next"]:
        page = client.get(path, params=filters | {"limit": 2, "cursor": page["next"]}).json()
        rows += page[key]
    return rows, first


@pytest.mark.parametrize(
    ("page", "at_least"),
    [
        (f"/overview?{PERIOD}", 60),
        ("/overview?by=tag:phase", 40),
        (f"/overview?tag=phase=plan&by=module&{PERIOD}", 15),
        ("/overview?tag=experiment=e1&model=gpt-4o-mini", 10),
        ("/tools", 30),
        (f"/tools?{PERIOD}", 10),
        ("/routes", 25),
        ("/users", 10),
        (f"/sessions?{PERIOD}", 5),
        ("/evaluators", 7),
    ],
)
def test_every_figure_opens_what_it_counted(client, page, at_least):
    assert check_figures(page, lambda url: client.get(url).text) >= at_least


def test_a_run_that_began_earlier_counts_with_its_calls_in_the_period(client):
    overview = client.get(f"/api/overview?{PERIOD}&user=ann").json()
    listed = client.get(f"/api/calls?{PERIOD}&user=ann&real=true").json()
    assert [call["run"] for call in listed["calls"]] == ["early", "early"]
    assert sum(call["cost_usd"] for call in listed["calls"]) == pytest.approx(overview["total"]["figures"]["cost_usd"])
    assert overview["statuses"] == {"recovered": 1}


def test_a_relative_period_does_not_move_between_a_figure_and_its_list(client, monkeypatch):
    def set_clock(minutes):
        for module in (filters, store_filters):
            monkeypatch.setattr(module, "now", lambda: PERIOD_START + timedelta(minutes=minutes))

    set_clock(15)
    page = client.get("/overview?since=15m").text
    [count] = re.findall(r'Model calls</span>\s*<b><a class="figure" href="([^"]+)"[^>]*>(\d+)', page)
    set_clock(25)
    assert client.get(f"/api{html.unescape(count[0])}").json()["count"] == int(count[1])
    assert client.get("/api/calls?since=15m&real=true").json()["count"] < int(count[1])


def test_the_overview_shows_what_playheads_own_features_spent(client):
    spending = client.get("/api/overview").json()["other_spending"]
    # Of the replay's two calls, one came from its tape.
    assert {row["origin"]: row["figures"]["calls"] for row in spending} == {
        "experiment": 2,
        "judge": 1,
        "replay": 1,
        "simulator": 1,
    }
    assert all(row["figures"]["cost_usd"] > 0 for row in spending)
    assert client.get("/api/overview?tag=experiment=e1").json()["other_spending"] == []
    assert "Judges" in client.get("/overview?model=gpt-4o").text


def test_each_chart_picks_its_series_by_its_own_measure(client):
    page = client.get("/overview").text
    legends = dict(re.findall(r"<h2>([^<]+)</h2>\s*<ul>(.*?)</ul>", page, re.DOTALL))
    assert "gpt-4-turbo" in legends["Cost"]
    assert "gpt-4-turbo" not in legends["Model calls"]


def test_a_tools_failure_rate_opens_only_its_failing_calls(client):
    [url, *_] = [url for url, _, _ in find_figures(client.get("/tools").text) if "outcome=failed" in url]
    assert parse_qs(urlsplit(url).query)["tool"] == ["book"]
    listed = client.get(f"/api{url}").json()["calls"]
    assert [(call["run"], call["text"], call["outcome"]) for call in listed] == [
        ("stuck", 'book(city="Oslo")', "failed"),
        ("stuck", 'book(city="Bern")', "failed"),
        ("stuck", 'book(city="Rome")', "failed"),
        ("early", 'book(city="Rome")', "recovered"),
    ]


@pytest.mark.parametrize(
    "wanted",
    [
        {},
        {"sort": "cost"},
        {"sort": "latency", "outcome": "ok"},
        {"kind": "attempt"},
        {"kind": "check"},
        {"kind": "tool"},
        {"kind": "tool", "outcome": "returned", "tool": "book"},
        {"kind": "tool", "outcome": "malformed"},
        {"kind": "tool", "q": "oslo"},
        {"q": "oslo", "score": "failed"},
    ],
)
def test_the_pages_of_a_list_of_calls_add_up_to_its_total(client, wanted):
    listed, first = all_pages(client, "/api/calls", "calls", **wanted)
    assert len({repr(call) for call in listed}) == len(listed) == first["count"] > 0
    if first["total"]:
        cost = sum(call["cost_usd"] or 0 for call in listed)
        assert cost == pytest.approx(first["total"]["at_least"]["cost_usd"])
    if "q" in wanted:
        assert {call["run"] for call in listed} == {"stuck"}
    if wanted.get("sort") == "cost":
        assert listed[0]["name"] == "gpt-4-turbo"


@pytest.mark.parametrize(
    ("sort", "field"), [("time", "started_at"), ("steps", "step_count"), ("duration", "duration_ms")]
)
def test_the_pages_of_a_sorted_list_of_runs_add_up_to_its_total(client, sort, field):
    listed, first = all_pages(client, "/api/runs", "runs", sort=sort)
    assert len({run["id"] for run in listed}) == len(listed) == first["total"]["runs"]
    assert sum(run["at_least"]["cost_usd"] for run in listed) == pytest.approx(first["total"]["at_least"]["cost_usd"])
    assert [run[field] for run in listed] == sorted((run[field] for run in listed), reverse=True)


def test_a_search_has_a_total_only_if_it_is_complete(client):
    assert client.get("/api/runs?q=oslo").json()["total"]["runs"] == 1
    assert client.get("/api/runs?q=trip&limit=1").json()["total"] is None


def test_a_failed_run_keeps_its_id_and_tags_and_a_list_can_be_compared(client):
    page = client.get("/?score=failed&tag=team").text
    assert re.search(r'class="why.*<code>stuck</code><span>team=a&amp;b', page, re.DOTALL)
    assert '<a href="/comparisons/new?score=failed&amp;tag=team">Compare these runs' in page


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("/api/calls?kind=step", "Use one of model, tool, attempt, check"),
        ("/api/calls?kind=tool&outcome=error", "Use one of malformed, returned, failed, recovered"),
        ("/api/calls?kind=tool&sort=cost", "are about model calls"),
        ("/api/calls?gate=g", "Add `kind=check`"),
        ("/api/calls?without=colour", "must be model, module or tag:KEY"),
        ("/api/calls?cursor=1", "cursor is not valid"),
        ("/api/calls?kind=tool&cursor=1-aa.x", "cursor is not valid"),
        ("/api/runs?origin=mars", "Use one of real, experiment"),
        ("/api/runs?without=model", "Add `match=calls`"),
        ("/api/runs?verdict=agreed", "Name it with `evaluator`"),
        ("/api/runs?sort=cost&q=oslo", "Remove `sort`"),
    ],
)
def test_a_bad_filter_says_what_to_do(client, url, message):
    with pytest.raises(PlayheadError, match=message):
        client.get(url)
