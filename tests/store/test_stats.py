"""Figures over many runs, their trends over time, and prompt versions."""

from datetime import timedelta

import pytest

from playhead.dashboard.charts import overview_charts
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import now
from playhead.schemas.runs import TRIAL_TAG
from playhead.store.stats import StatsFilter, get_stats
from playhead.store.trends import OverviewFilter, get_failures, get_overview
from playhead.store.versions import get_version, list_versions
from support.builders import START
from support.journals import write
from support.store import eventful_story, listed_ids, tag_calls
from support.stories import Story, tool


@pytest.fixture
def store(home, drain):
    """A function that stores stories."""

    def store(*stories):
        for story in stories:
            write(home, *story.exchanges, events=story.events)
        drain()

    return store


@pytest.fixture
def three_runs_and_a_replay(store):
    """A clean, a degraded and a recovered run. The replay must not count in any figure."""

    def start_booking(label, seconds_per_call, result):
        story = Story(label)
        talk = story.talk(system="You book.", tools=["book"], seconds=seconds_per_call, wait=5)
        talk.uses("book", result, city="Rome")
        return story, talk

    clean, talk = start_booking("run0", 1, "ok")
    talk.says(module="writer")
    clean.check("polite", True, "rude")
    tag_calls(clean, tier="easy")

    degraded, talk = start_booking("run1", 2, "Error: no room 12")
    talk.says(module="writer")
    degraded.check("polite", False, "rude")
    tag_calls(degraded, tier="hard")

    recovered, talk = start_booking("run2", 3, "Error: no room 7")
    talk.uses("book", "Hm", city=7)
    talk.uses("book", city="Oslo")
    talk.fails()
    talk.says(module="writer")
    tag_calls(recovered, tier="hard")

    replay = eventful_story("replay")
    replay.check("polite", False)
    replay.events.insert(0, Started(["agent"], replay_of="run0").as_event("replay", START))
    store(clean, degraded, recovered, replay)


@pytest.mark.usefixtures("three_runs_and_a_replay")
def test_stats_cover_runs_tools_gates_models_modules_and_causes(database):
    stats = get_stats(database, StatsFilter())
    assert [(row.runs, row.statuses) for row in stats.runs] == [(3, {"clean": 1, "degraded": 1, "recovered": 1})]

    [book] = stats.tools
    assert (book.calls, book.flagged) == (5, True)
    assert (book.malformed_rate, book.failed_rate, book.recovered_rate) == (0.2, 0.4, 0.5)
    assert [(gate.name, gate.checks, gate.pass_rate) for gate in stats.gates] == [("polite", 2, 0.5)]

    [model] = stats.models
    assert (model.name, model.calls, model.errors, model.median_ms, model.p95_ms) == ("gpt-4o-mini", 9, 1, 2000, 3000)
    assert (model.input_tokens, model.output_tokens, model.cost_usd) == (800, 80, pytest.approx(8 * 21e-6))
    assert [(row.name, row.title, row.calls) for row in stats.modules] == [(None, "You book.", 6), ("writer", None, 3)]

    [cause] = stats.causes
    assert listed_ids(database, cause=cause.cause.signature) == ["run1"]


@pytest.mark.usefixtures("three_runs_and_a_replay")
def test_stats_are_split_filtered_and_limited(database):
    stats = get_stats(database, StatsFilter(by="tier"))
    assert [(row.tag, row.calls, row.flagged) for row in stats.tools] == [("hard", 4, True), ("easy", 1, False)]
    assert [(row.tag, row.pass_rate) for row in stats.gates] == [("easy", 1), ("hard", 0)]
    assert [(row.tag, row.calls) for row in stats.models] == [("hard", 7), ("easy", 2)]

    assert [row.calls for row in get_stats(database, StatsFilter(tags=["tier=easy"])).modules] == [1, 1]
    assert [row.tag for row in get_stats(database, StatsFilter(by="o'clock")).runs] == [None]
    assert get_stats(database, StatsFilter(since="2100-01-01")).models == []
    assert get_stats(database, StatsFilter(limit=1)).shortened == ["modules"]
    with pytest.raises(PlayheadError, match="a tag's key"):
        get_stats(database, StatsFilter(by="tier=easy"))


def test_an_unknown_figure_is_not_zero_and_an_open_tool_call_is_not_yet_a_cause(store, database):
    known = Story("a")
    known.talk().says()
    waiting = Story("b")
    waiting.clock = now() - timedelta(seconds=5)
    waiting.talk().asks(("book", {}), usage={"completion_tokens": 1})
    store(known, waiting)

    stats = get_stats(database, StatsFilter())
    [model] = stats.models
    assert (model.input_tokens, model.cost_usd, model.at_least.input_tokens) == (None, None, 100)
    assert stats.runs[0].statuses == {"clean": 1, "running": 1}
    assert stats.causes == []
    assert stats.tools[0].failed_rate is None


def test_each_version_has_its_first_use_its_predecessor_and_a_diff(store, database):
    story = Story()
    descriptions = {"2026-12-24": "Books a room.", "2026-12-25": "Books a room.", "2026-12-26": "Boks a room."}
    for day, description in descriptions.items():
        system = f"You book hotels. Today is {day}. Never book twice."
        story.talk(system=system, tools=[tool("book", description=description), "pay"]).says()
        story.talk(system="Summarise the text in one line.").says()
    for system in ("Plan.", "Think hard, then list the steps."):
        story.talk(system=system, module="planner").says()
    store(story)

    replanned, planner, typo, summary, first = list_versions(database)
    assert (first.calls, first.first_step, first.previous, summary.previous) == (2, story.exchanges[0].id, None, None)
    assert (typo.previous, typo.guess, typo.changes) == (first.id, True, ("changed book",))
    assert (replanned.previous, replanned.guess) == (planner.id, False)
    assert get_version(database, typo.id[:8]).diff.startswith("@@ tool book\n  book:\n- Books a room.\n+ Boks a room.")
    assert list_versions(database, module="planner") == [replanned, planner]
    with pytest.raises(PlayheadError, match="no version"):
        get_version(database, "z'")


def booking(label, result="ok", hours=0, description="Give nights.", **tags):
    """A run that calls one tool, so many hours after the start of the test's clock."""
    story = Story(label)
    story.tick(hours * 3600)
    talk = story.talk(f"Book {label}", "You book.", [tool("book", description=description)], module="booker")
    talk.uses("book", result, city=label)
    talk.says()
    tag_calls(story, **tags)
    return story


def test_failures_are_grouped_with_their_trend_and_recent_changes(store, database):
    scored = booking("scored")
    scored.score(False)
    store(scored, *(booking(f"late-{hours}", f"Error: code {hours}", hours, "Give nigths.") for hours in (5, 9, 9.01)))

    failures = get_failures(database)
    late, score = failures.failures
    assert (failures.runs, late.runs, late.first_run, late.latest_run) == (4, 3, "late-5", "late-9.01")
    assert [count for count in late.trend if count] == [1, 2]
    assert late.last_seen - late.first_seen == timedelta(hours=4.01)
    assert [(new.kind, new.name, new.changes) for new in late.new] == [("version", "booker", ("changed book",))]
    assert (score.cause.kind, score.new) == ("failed_score", [])


def test_a_version_that_has_long_worked_is_not_blamed(store, database):
    successes = [booking(f"fine-{number}", hours=1, description="New") for number in range(25)]
    store(booking("old"), *successes, booking("bad", "Error: full", hours=72, description="New"))
    assert [failure.new for failure in get_failures(database).failures] == [[]]


def test_replays_and_trials_do_not_count_as_failures(store, database):
    replay = booking("replay", "Error: full")
    replay.events.append(Started([], replay_of="real").as_event("replay", START))
    store(booking("real", "Error: full"), replay, booking("trial", "Error: full", **{TRIAL_TAG: "1"}))
    failures = get_failures(database)
    assert failures.runs == 1
    assert [(failure.runs, failure.latest_run) for failure in failures.failures] == [(1, "real")]


def test_the_overview_adds_up_over_time_and_by_tag(store, database):
    broken = Story("broken")
    broken.talk().fails(500)
    store(booking("a", release="1"), booking("b", hours=10, release="2"), booking("c", hours=10, release="2"), broken)

    overview = get_overview(database, OverviewFilter(by="tag:release"))
    assert (overview.total.figures.calls, overview.total.figures.errors) == (7, 1)
    assert overview.statuses == {"clean": 3, "failed": 1}
    assert [(slot.calls, slot.errors) for slot in overview.total.series if slot] == [(3, 1), (4, 0)]
    assert [(group.name, group.figures.input_tokens) for group in overview.groups[:2]] == [("2", 400), ("1", 200)]

    calls, errors, *_ = overview_charts(overview)
    assert [slot.summary for slot in calls.slots if slot.summary] == ["1 2 · none 1", "2 4"]
    assert [slot.summary for slot in errors.slots if slot.summary] == ["errors 33%", "errors 0%"]


def test_unknown_tokens_and_cost_are_not_charted_as_zero(store, database):
    story = Story()
    talk = story.talk()
    talk.body = {"model": "home-made"}
    talk.send({"model": "home-made", "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    store(story)
    charts = overview_charts(get_overview(database, OverviewFilter()))
    assert [chart.title for chart in charts if not chart.gridlines] == ["Tokens", "Cost"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"tool": "book"}, ["b", "a"]),
        ({"tool": "boo"}, []),
        ({"module": "booker", "until": "2026-12-24T13:00Z"}, ["a"]),
        ({"model": "gpt-4o-mini", "tags": ["x"]}, ["b"]),
        ({"q": "ΟΔΟΣ"}, ["b"]),
        ({"q": "满房"}, ["a"]),
    ],
)
def test_the_runs_behind_a_figure_can_be_listed(store, database, wanted, expected):
    store(booking("a", "已经满房了"), booking("b", hours=2, description="η οδος", x="1"))
    assert listed_ids(database, **wanted) == expected
