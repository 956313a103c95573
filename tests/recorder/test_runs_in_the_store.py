"""Findings, figures and versions, from real embedded ClickHouse."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.journal.entries import EndEntry, ReindexEntry, RequestEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.recorder import batch_builder as memory
from playhead.recorder.on_demand import hand_over, import_recordings
from playhead.recorder.recorder import Recorder
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import Fault, Labels, Response, now
from playhead.schemas.settings import Config, Price, Rules, ToolSettings
from playhead.store import read as reading
from playhead.store.database import StoreError
from playhead.store.runs import RunFilter, list_runs
from playhead.store.stats import StatsFilter, get_stats
from playhead.store.versions import get_version, list_versions
from support.builders import START, exchange, recording_of
from support.journals import append, write
from support.provider import chunk, completion, question, sse
from support.stories import Story, tool


def eventful(label=None):
    story = Story(label)
    talk = story.talk("Book a room with no stairs", "You book.", ["delegate", "book"])
    talk.asks(("delegate", {"q": "Find the best season"}))
    story.talk("Find the best season", "You research.").says("Spring")
    talk.gets("Spring " * 500)
    talk.fails()
    for _ in range(3):
        talk.uses("book", "Error: full", city="Rome")
    del talk.messages[0]
    talk.says()
    return story


def test_a_recorder_that_restarts_after_every_call_finds_the_same(home, database, drain):
    story = eventful()
    for one in story.exchanges:
        write(home, one)
        drain()
    [summary] = list_runs(database, RunFilter()).runs
    run = reading.get_run(database, summary.id)
    assert replace(run, steps=tuple(replace(step, first_token_ms=None) for step in run.steps)) == story.run()
    assert (summary, run.findings[-1].kind) == (run.summary(), "history_dropped")
    assert [reading.get_step(database, step.id) for step in run.steps] == list(run.steps)
    assert run.steps[1].tool.result == "Spring " * 500


@pytest.mark.parametrize(("held", "loads"), [(1000, 1), (10, None)], ids=["kept", "forgotten"])
def test_a_lively_run_is_not_read_back_from_the_store(home, database, monkeypatch, held, loads):
    monkeypatch.setattr(memory, "_MOST_HELD", held)
    asked, readings_of = [], reading.readings_of
    monkeypatch.setattr(reading, "readings_of", lambda db, runs: asked.extend(runs) or readings_of(db, runs))
    story, recorder = eventful("trip"), Recorder(home, database, Config())
    for one in story.exchanges:
        others = [exchange(question(), completion("Hi"), labels=Labels(f"{one.id} {n}")) for n in range(12)]
        for calls in ([one], others):
            write(home, *calls)
            recorder.take_batch()
    assert asked.count("trip") == (loads or len(story.exchanges))
    assert story.run().summary() in list_runs(database, RunFilter(limit=200)).runs


def test_a_stream_that_breaks_after_its_terminal_event_changes_its_run(home, database):
    opened, body = exchange(question(stream=True)), b"".join(sse(chunk("stop", content="Hi"), "[DONE]"))
    recorder, statuses = Recorder(home, database, Config()), []
    late = ResponseEntry(opened.id, 9.0, Response(200), len(body), fault=Fault("stream_cut", "reset"), final=False)
    with JournalWriter(home) as journal:
        for entry in (
            RequestEntry(opened),
            ResponseEntry(opened.id, 5.0, Response(200, (), body), final=False),
            late,
            EndEntry(opened.id),
        ):
            journal.append(entry)
            recorder.take_batch()
            statuses += [run.status for run in list_runs(database, RunFilter()).runs]
    assert statuses == ["running", "clean", "failed", "failed"]


def test_reindex_fills_what_an_older_store_lacks_and_moves_no_step(home, database, drain):
    twins = [eventful(), eventful()]
    write(home, *(one for pair in zip(*(story.exchanges for story in twins), strict=True) for one in pair))
    drain()
    ids = [run.id for run in list_runs(database, RunFilter()).runs]
    before = [reading.get_run(database, id) for id in ids]
    database.execute(
        "ALTER TABLE steps UPDATE facts = '', setup = '', ending = 'old' WHERE 1 SETTINGS mutations_sync = 1"
    )
    database.execute("TRUNCATE TABLE versions")
    assert reading.get_run(database, ids[0]) != before[0]
    hand_over(home, ReindexEntry(ids, {}, None))
    drain()
    assert [reading.get_run(database, id) for id in ids] == before
    assert [version.title for version in list_versions(database)] == ["You research.", "You book."]


def test_reindex_prices_what_was_unknown_and_leaves_a_call_in_flight_alone(home, database, drain):
    story = Story()
    talk = story.talk()
    talk.body["model"] = "local"
    talk.send(completion("Hi", model="local"))
    with JournalWriter(home) as journal:
        append(journal, *story.exchanges, late := exchange(question(), labels=Labels("trip")))
        drain()
        journal.append(ReindexEntry(["trip"], {"local": Price(1, 1)}, Rules(tools={"a": ToolSettings(True)})))
        drain()
        assert [(step.cost_usd, step.in_flight) for step in reading.get_run(database, "trip").steps] == [
            (0.00011, False),
            (None, True),
        ]
        append(journal, replace(late, response=Response(500), latency_ms=1.0))
    drain()
    assert list_runs(database, RunFilter()).runs[0].status == "failed"


def tagged(story, **tags):
    return [replace(one, labels=replace(one.labels, tags=tags)) for one in story.exchanges]


@pytest.fixture
def busy(home, drain):
    for n, (tier, result) in enumerate([("easy", "ok"), ("hard", "Error: no room 12"), ("hard", "Error: no room 7")]):
        story = Story(f"run{n}")
        talk = story.talk(system="You book.", tools=["book"], seconds=n + 1, wait=5)
        talk.uses("book", result, city="Rome")
        if n == 2:
            talk.uses("book", "Hm", city=7)
            talk.uses("book", city="Oslo")
            talk.fails()
        talk.says(module="writer")
        story.check("polite", n == 0, "rude") if n < 2 else None
        write(home, *tagged(story, tier=tier), events=story.events)
    replay = eventful("replay")
    replay.check("polite", False)
    write(
        home, *replay.exchanges, events=[Started(["agent"], replay_of="run0").as_event("replay", START), *replay.events]
    )
    drain()


def test_figures_for_tools_gates_models_and_modules(database, busy):
    stats = get_stats(database, StatsFilter())
    assert [(one.runs, one.statuses) for one in stats.runs] == [(3, {"clean": 1, "degraded": 1, "recovered": 1})]
    [book] = stats.tools
    assert (book.calls, book.malformed_rate, book.failed_rate, book.recovered_rate, book.flagged) == (
        5,
        0.2,
        0.4,
        0.5,
        True,
    )
    assert [(gate.name, gate.checks, gate.pass_rate) for gate in stats.gates] == [("polite", 2, 0.5)]
    [model] = stats.models
    assert (model.name, model.calls, model.errors, model.median_ms, model.p95_ms) == ("gpt-4o-mini", 9, 1, 2000, 3000)
    assert (model.input_tokens, model.output_tokens, model.cost_usd) == (800, 80, pytest.approx(8 * 21e-6))
    assert [(one.name, one.title, one.calls) for one in stats.modules] == [(None, "You book.", 6), ("writer", None, 3)]
    [cause] = stats.causes
    assert [run.id for run in list_runs(database, RunFilter(cause=cause.cause.signature)).runs] == ["run1"]


def test_figures_by_tag(database, busy):
    stats = get_stats(database, StatsFilter(by="tier"))
    assert [(one.tag, one.calls, one.flagged) for one in stats.tools] == [("hard", 4, True), ("easy", 1, False)]
    assert [(one.tag, one.pass_rate) for one in stats.gates] == [("easy", 1), ("hard", 0)]
    assert [(one.tag, one.calls) for one in stats.models] == [("hard", 7), ("easy", 2)]
    assert [one.calls for one in get_stats(database, StatsFilter(tags=["tier=easy"])).modules] == [1, 1]
    assert [one.tag for one in get_stats(database, StatsFilter(by="o'clock")).runs] == [None]
    assert get_stats(database, StatsFilter(since="2100-01-01")).models == []
    assert get_stats(database, StatsFilter(limit=1)).shortened == ["modules"]
    with pytest.raises(PlayheadError, match="a tag's key"):
        get_stats(database, StatsFilter(by="tier=easy"))


def test_an_unknown_figure_is_no_zero_and_a_waiting_call_no_cause(home, database, drain):
    known, waiting = Story("a"), Story("b")
    known.talk().says()
    waiting.clock = now() - timedelta(seconds=5)
    waiting.talk().asks(("book", {}), usage={"completion_tokens": 1})
    write(home, *known.exchanges, *waiting.exchanges)
    drain()
    stats = get_stats(database, StatsFilter())
    [model] = stats.models
    assert (model.input_tokens, model.cost_usd, model.at_least.input_tokens) == (None, None, 100)
    assert (stats.causes, stats.runs[0].statuses, stats.tools[0].failed_rate) == ([], {"clean": 1, "running": 1}, None)


def test_each_version_has_its_first_day_and_its_diff(home, database, drain):
    story, prompt = Story(), "You book hotels. Today is %s. Never book twice."
    for day, description in (
        ("2026-12-24", "Books a room."),
        ("2026-12-25", "Books a room."),
        ("2026-12-26", "Boks a room."),
    ):
        story.talk(system=prompt % day, tools=[tool("book", description=description), "pay"]).says()
        story.talk(system="Summarise the text in one line.").says()
    for system in ("Plan.", "Think hard, then list the steps."):
        story.talk(system=system, module="planner").says()
    write(home, *story.exchanges)
    drain()
    replanned, planner, typo, summary, first = list_versions(database)
    assert (first.calls, first.first_step, first.previous, summary.previous) == (2, story.exchanges[0].id, None, None)
    assert (typo.previous, typo.guess, typo.changes) == (first.id, True, ("changed book",))
    assert (replanned.previous, replanned.guess) == (planner.id, False)
    assert get_version(database, typo.id[:8]).diff.startswith("@@ tool book\n  book:\n- Books a room.\n+ Boks a room.")
    assert list_versions(database, module="planner") == [replanned, planner]
    with pytest.raises(PlayheadError, match="no version"):
        get_version(database, "z'")


def test_a_store_that_fails_while_a_request_is_recalled_splits_no_run(home, database, drain, monkeypatch):
    def gone(*arguments, **more):
        raise StoreError("gone")

    story = eventful()
    write(home, *story.exchanges[:-1])
    drain()
    write(home, story.exchanges[-1])
    with monkeypatch.context() as patch:
        patch.setattr(reading, "get_recording", gone)
        with pytest.raises(StoreError):
            drain()
    drain()
    assert list_runs(database, RunFilter()).runs == [story.run().summary()]


def test_a_tapes_events_count_in_their_place_though_they_come_last(home, database, drain, monkeypatch):
    monkeypatch.setattr("playhead.recorder.recorder._BATCH_ENTRIES", 2)
    story = Story()
    talk = story.talk()
    talk.uses("search")
    story.check("parses", False)
    talk.uses("book", "Error: full")
    talk.says()
    import_recordings(home, [recording_of(*story.exchanges, events=story.events)])
    drain()
    assert list_runs(database, RunFilter()).runs[0].cause.kind == "gate_failed"
