"""Two recorders on one store, in this process. The engine stands in for a server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.proxy.orders import OrderBook
from playhead.recorder import interventions, waiting_room
from playhead.recorder.deletion import delete_runs
from playhead.recorder.on_demand import import_recordings
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config, RedactSettings
from playhead.schemas.events import Checked
from playhead.schemas.exchange import Labels
from playhead.schemas.home import Home
from playhead.store import reading
from playhead.store.listing import RunFilter, list_runs
from support.builders import exchange, recording_of
from support.http import PATIENCE
from support.journals import write
from support.provider import completion, question
from support.stories import Story


@pytest.fixture
def pair(tmp_path, database, monkeypatch):
    """Unless a test says otherwise, a turn waits until its parent has come."""
    monkeypatch.setattr(database, "is_shared", True)
    monkeypatch.setattr(waiting_room, "PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(waiting_room, "_ORIGIN_SECONDS", 0)
    return [Instance(Home(tmp_path / name), database) for name in "ab"]


class Instance:
    def __init__(self, home, database):
        home.create()
        self.home, self.waits = home, threading.Event()
        self.recorder = Recorder(home, database, Config(), on_wait=self.waits.set)

    def drain(self):
        while self.recorder.take_batch():
            pass

    def store(self, *calls, events=()):
        write(self.home, *calls, events=events)
        self.drain()


def one_after_the_other(waiter, other):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(waiter.drain)
        assert waiter.waits.wait(PATIENCE)
        other.drain()
        waiting.result()


def trip(label=None, turns=6, task="Look everywhere"):
    talk = (story := Story(label)).talk(task, tools=["look"])
    for turn in range(turns - 1):
        talk.uses("look", f"place {turn}", city=f"city {turn}")
    talk.says("Done")
    return story


def shape(run):
    return [(step.id, step.parent, step.retry_of, step.tool and step.tool.result) for step in run.steps]


@pytest.mark.parametrize("label", [None, "trip"])
@pytest.mark.parametrize("where", ["ababab", "abbbaa", "aaabaa"])
def test_a_conversation_is_one_run_wherever_its_turns_land(pair, database, label, where):
    story = trip(label)
    for call, name in zip(story.exchanges, where, strict=True):
        write(pair[name == "b"].home, call)
    one_after_the_other(pair[1], pair[0])
    for instance in pair:
        instance.drain()
    [summary] = list_runs(database, RunFilter()).runs
    assert shape(run := reading.get_run(database, summary.id)) == shape(story.run())
    assert (summary, summary.model_calls) == (run.summary(), 6)


def test_a_turn_does_not_settle_for_another_conversations_like_reply(pair, database):
    stories = [trip(task=task, turns=3) for task in ("Look here", "Look there")]
    pair[0].store(stories[0].exchanges[0], stories[1].exchanges[0])
    pair[1].store(stories[0].exchanges[1])
    write(pair[0].home, stories[1].exchanges[1])
    write(pair[1].home, stories[1].exchanges[2])
    one_after_the_other(pair[1], pair[0])
    assert reading.get_step(database, stories[1].exchanges[2].id).parent == stories[1].exchanges[1].id


def test_a_retry_and_a_gate_find_their_step_on_the_other_instance(pair, database):
    story = Story(None)
    failed = story.send(question(), {}, status=500)
    retry = story.send(question(), completion("Hi"), headers={"x-stainless-retry-count": "1"})
    write(pair[0].home, story.exchanges[0])
    write(pair[1].home, story.exchanges[1], events=[Checked("polite", True, "", failed).as_event(None, story.tick())])
    one_after_the_other(pair[1], pair[0])
    run = reading.get_run(database, reading.get_step(database, retry).run)
    assert (run.status, run.steps[1].retry_of, [gate.name for gate in run.gates]) == ("recovered", failed, ["polite"])


def test_a_tools_traffic_joins_its_run_though_the_other_has_stored_the_next_turn(pair, database):
    talk = (story := Story(None)).talk("Look", tools=["look"])
    talk.uses("look", "24C", city="Rome")
    story.mcp("look", {"city": "Rome"}, "24C")
    talk.says("Done")
    pair[1].store(exchange(question("Other"), completion("Hi")))
    pair[0].store(story.exchanges[0], story.exchanges[2])
    pair[1].store(story.exchanges[1])
    assert [step.tool and step.tool.seen for step in reading.get_run(database, story.run().id).steps] == [
        None,
        "mcp",
        None,
    ]


def test_a_turn_whose_parent_never_comes_is_stored_and_holds_up_no_other(pair, database, monkeypatch):
    orphan, other = trip().exchanges[3], exchange(question("Other"), completion("Hi"))
    write(pair[0].home, orphan, other)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pair[0].drain)
        assert pair[0].waits.wait(PATIENCE)
        assert [run.title for run in list_runs(database, RunFilter()).runs] == ["Other"]
        monkeypatch.setattr(waiting_room, "PATIENCE_SECONDS", 0)
        waiting.result()
    assert reading.get_step(database, orphan.id).parent is None


def test_after_an_outage_a_turn_waits_for_an_instance_that_is_still_catching_up(pair, database, monkeypatch):
    monkeypatch.setattr("playhead.recorder.recorder._BATCH_ENTRIES", 2)
    monkeypatch.setattr("playhead.recorder.peers.PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(waiting_room, "PATIENCE_SECONDS", 0)
    first, second = trip(turns=2).exchanges
    behind = Instance(pair[0].home, database)
    write(behind.home, exchange(question("Earlier"), completion("Hi")), first)
    write(pair[1].home, second)
    assert behind.recorder.take_batch()
    one_after_the_other(pair[1], behind)
    assert reading.get_step(database, second.id).parent == first.id


def test_two_summaries_that_were_written_at_once_are_mended(pair, database, monkeypatch):
    calls = [exchange(question(f"Stage {n}"), completion("Hi"), labels=Labels("chain")) for n in range(2)]
    insert = database.insert

    def with_the_other_in_between(table, *rows):
        monkeypatch.setattr(database, "insert", insert)
        pair[1].store(calls[1])
        insert(table, *rows)

    monkeypatch.setattr(database, "insert", with_the_other_in_between)
    pair[0].store(calls[0])
    assert [run.model_calls for run in list_runs(database, RunFilter()).runs] == [1]
    pair[0].drain()
    assert [run.model_calls for run in list_runs(database, RunFilter()).runs] == [2]


def test_a_run_that_one_has_deleted_can_be_imported_at_the_other(pair, database):
    recording = recording_of(*trip("trip").exchanges)
    for _ in range(2):
        import_recordings(pair[0].home, [recording])
        pair[0].drain()
        assert list(reading.get_recording(database, "trip").exchanges()) == list(recording.exchanges())
        delete_runs(pair[1].home, database, ["trip"])


def test_a_stop_reaches_the_other_instance_and_one_that_starts_later(pair, database, tmp_path):
    def is_stopped(instance):
        instance.drain()
        (book := OrderBook(instance.home.orders)).refresh()
        return book.stop_of("trip") is not None

    pair[1].store(trip("trip").exchanges[0])
    interventions.stop_run(pair[0].home, "trip", "runaway", RedactSettings())
    assert [is_stopped(one) for one in (*pair, Instance(Home(tmp_path / "late"), database))] == [True] * 3
    interventions.resolve(pair[1].home, "trip", "mended", True, RedactSettings())
    assert [is_stopped(one) for one in (pair[1], pair[0], Instance(pair[0].home, database))] == [False] * 3
