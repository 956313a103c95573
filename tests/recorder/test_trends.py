"""Failures, figures over time and filters, from real embedded ClickHouse."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.dashboard.charts import overview_charts
from playhead.schemas.events import Started
from playhead.schemas.runs import TRIAL_TAG
from playhead.store.runs import RunFilter, list_runs
from playhead.store.trends import OverviewFilter, get_failures, get_overview
from support.builders import START
from support.journals import write
from support.stories import Story, tool


@pytest.fixture
def store(home, drain):
    def store(*stories):
        for story in stories:
            write(home, *story.exchanges, events=story.events)
        drain()

    return store


def booking(label, result="ok", hours=0, words="Give nights.", **tags):
    story = Story(label)
    story.tick(hours * 3600)
    talk = story.talk(f"Book {label}", "You book.", [tool("book", description=words)], module="booker")
    talk.uses("book", result, city=label)
    talk.says()
    story.exchanges = [replace(one, labels=replace(one.labels, tags=tags)) for one in story.exchanges]
    return story


def test_failures_are_grouped_with_their_trend_and_what_was_new(store, database):
    scored = booking("scored")
    scored.score(False)
    store(scored, *(booking(f"late-{hours}", f"Error: code {hours}", hours, "Give nigths.") for hours in (5, 9, 9.01)))
    failures = get_failures(database)
    late, score = failures.failures
    assert (failures.runs, late.runs, late.first_run, late.latest_run) == (4, 3, "late-5", "late-9.01")
    assert (list(filter(None, late.trend)), late.last_seen - late.first_seen) == ([1, 2], timedelta(hours=4.01))
    assert [(one.kind, one.name, one.changes) for one in late.new] == [("version", "booker", ("changed book",))]
    assert (score.cause.kind, score.new) == ("failed_score", [])


def test_a_version_that_has_long_worked_is_not_blamed(store, database):
    worked = [booking(f"fine-{at}", hours=1, words="New") for at in range(25)]
    store(booking("old"), *worked, booking("bad", "Error: full", 72, "New"))
    assert [one.new for one in get_failures(database).failures] == [[]]


def test_replays_and_trials_are_no_failures(store, database):
    replay = booking("replay", "Error: full")
    replay.events.append(Started([], replay_of="real").as_event("replay", START))
    store(booking("real", "Error: full"), replay, booking("trial", "Error: full", **{TRIAL_TAG: "1"}))
    failures = get_failures(database)
    assert (failures.runs, [(one.runs, one.latest_run) for one in failures.failures]) == (1, [(1, "real")])


def test_the_overview_adds_up_over_time_and_by_tag(store, database):
    broken = Story("broken")
    broken.talk().fails(500)
    store(booking("a", release="1"), booking("b", hours=10, release="2"), booking("c", hours=10, release="2"), broken)
    view = get_overview(database, OverviewFilter(by="tag:release"))
    assert (view.total.figures.calls, view.total.figures.errors, view.statuses) == (7, 1, {"clean": 3, "failed": 1})
    assert [(one.calls, one.errors) for one in view.total.series if one] == [(3, 1), (4, 0)]
    assert [(one.name, one.figures.input_tokens) for one in view.groups[:2]] == [("2", 400), ("1", 200)]
    calls, errors, *_ = overview_charts(view)
    assert [slot.reading for slot in calls.slots if slot.reading] == ["1 2 · none 1", "2 4"]
    assert [slot.reading for slot in errors.slots if slot.reading] == ["errors 33%", "errors 0%"]


def test_an_unknown_cost_is_not_drawn_as_none(store, database):
    talk = (story := Story()).talk()
    talk.body = {"model": "home-made"}
    talk.send({"model": "home-made", "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    store(story)
    charts = overview_charts(get_overview(database, OverviewFilter()))
    assert [chart.title for chart in charts if not chart.levels] == ["Tokens", "Cost"]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"tool": "book"}, ["b", "a"]),
        ({"tool": "boo"}, []),
        ({"module": "booker", "until": "2026-12-24T13:00Z"}, ["a"]),
        ({"model": "gpt-4o-mini", "tags": ["x"]}, ["b"]),
        ({"q": "ΟΔΟΣ"}, ["b"]),
        ({"q": "满房"}, ["a"]),
    ],
)
def test_runs_are_filtered(store, database, wanted, found):
    store(booking("a", "已经满房了"), booking("b", hours=2, words="η οδος", x="1"))
    assert [run.id for run in list_runs(database, RunFilter(**wanted)).runs] == found
