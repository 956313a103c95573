"""Two recorders on one store, in this process. The engine stands in for a server."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.config.home import Home
from playhead.proxy.run_commands import RunCommandLog
from playhead.recorder import batch_builder as waiting_room
from playhead.recorder import interventions, peers
from playhead.recorder.deletion import delete_runs
from playhead.recorder.on_demand import import_recordings
from playhead.recorder.recorder import Recorder
from playhead.schemas.events import Checked
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import Config, RedactSettings
from playhead.store import read as reading
from playhead.store.runs import RunFilter, list_runs
from support.builders import exchange, recording_of
from support.http import PATIENCE, wait_for
from support.journals import write
from support.provider import completion, question
from support.stories import Story


@pytest.fixture
def pair(tmp_path, database, monkeypatch):
    """Unless a test says otherwise, a turn waits until its parent has come."""
    monkeypatch.setattr(database, "is_shared", True)
    monkeypatch.setattr(waiting_room, "_TURN_SECONDS", PATIENCE)
    monkeypatch.setattr(waiting_room, "_ORIGIN_SECONDS", 0)
    return [Instance(Home(tmp_path / name), database) for name in "ab"]


class Instance:
    def __init__(self, home, database, is_lasting=False):
        home.create()
        self.home, self.waits = home, threading.Event()
        self.recorder = Recorder(home, database, Config(), on_wait=self.waits.set, is_lasting=is_lasting)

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
    pair[0] = Instance(pair[0].home, database, is_lasting=True)
    stories = [trip(task=task, turns=3) for task in ("Look here", "Look there")]
    pair[0].store(stories[0].exchanges[0], stories[1].exchanges[0])
    pair[1].store(stories[0].exchanges[1])
    pair[1].waits.clear()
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
        write(pair[0].home, exchange(question("Later"), completion("Hi")))
        wait_for(lambda: [run.title for run in list_runs(database, RunFilter()).runs] == ["Later", "Other"])
        monkeypatch.setattr(waiting_room, "_TURN_SECONDS", 0)
        waiting.result()
    assert reading.get_step(database, orphan.id).parent is None


@pytest.mark.parametrize("other", ["catches up", "has restarted", "has left", "has died"])
def test_an_old_turn_waits_for_an_instance_that_is_behind_until_it_has_spoken(pair, database, monkeypatch, other):
    monkeypatch.setattr(waiting_room, "_TURN_SECONDS", 0)
    monkeypatch.setattr(peers, "_PATIENCE_SECONDS", 0 if other == "has died" else PATIENCE)
    first, second = trip(turns=2).exchanges
    (behind := Instance(pair[0].home, database, is_lasting=True)).drain()
    write(behind.home, first)
    write(pair[1].home, second)
    if other == "has left":
        behind.recorder.leave()
    if other in ("has left", "has died"):
        pair[1].drain()
        assert (reading.get_step(database, second.id).parent, pair[1].waits.is_set()) == (None, False)
    else:
        one_after_the_other(pair[1], Instance(behind.home, database, True) if other == "has restarted" else behind)
        assert reading.get_step(database, second.id).parent == first.id


def test_an_idle_instance_says_that_it_has_nothing_when_another_waits(pair, database, monkeypatch):
    monkeypatch.setattr(waiting_room, "_TURN_SECONDS", 0)
    (idle := Instance(pair[0].home, database, is_lasting=True)).drain()
    write(pair[1].home, trip().exchanges[3])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pair[1].drain)
        assert pair[1].waits.wait(PATIENCE)
        wait_for(lambda: idle.drain() or waiting.done(), PATIENCE / 2)
    assert database.query("SELECT count() FROM steps") == [(1,)]


def test_long_labels_fit_a_servers_limit_on_a_parameter(pair, database, monkeypatch):
    def within_the_limit(sql, parameters=None):
        assert max(map(len, map(str, (parameters or {}).values())), default=0) < 2**17
        return query(sql, parameters)

    query = database.query
    monkeypatch.setattr(database, "query", within_the_limit)
    pair[1].store(exchange(question(), completion("Hi")))
    pair[0].store(*(exchange(question(), completion("Hi"), labels=Labels(f"{n}{'订' * 190}")) for n in range(200)))
    pair[1].drain()
    assert database.query("SELECT count() FROM runs FINAL") == [(201,)]


def test_a_turn_waits_for_a_parent_that_the_other_holds_and_an_example_in_a_prompt_does_not(
    pair, database, monkeypatch
):
    story, examples = trip(turns=3), [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
    primed = exchange(question(messages=[*examples, {"role": "user", "content": "3+3"}]), completion("6"))
    is_worth_waiting, is_held = waiting_room.DeferredCalls._is_worth_waiting, threading.Event()
    is_held.set()
    monkeypatch.setattr(peers, "_MARK_SECONDS", 0.1)

    def with_the_first_holding_on(room, lack, at):
        return is_held.is_set() if room._peers is pair[0].recorder._peers else is_worth_waiting(room, lack, at)

    monkeypatch.setattr(waiting_room, "_TURN_SECONDS", 0)
    monkeypatch.setattr(waiting_room.DeferredCalls, "_is_worth_waiting", with_the_first_holding_on)
    write(pair[0].home, story.exchanges[1])
    write(pair[1].home, story.exchanges[2], primed)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(is_held.clear)
        first = pool.submit(pair[0].drain)
        wait_for(lambda: database.query("SELECT count() FROM news WHERE kind = 'waiting'")[0][0])
        second = pool.submit(pair[1].drain)
        assert pair[1].waits.wait(PATIENCE)
        assert wait_for(lambda: database.query("SELECT id FROM steps")) == [(primed.id.encode(),)]
        is_held.clear()
        assert [first.result(), second.result()] == [None, None]
    assert reading.get_step(database, story.exchanges[2].id).parent == story.exchanges[1].id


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
        (book := RunCommandLog(instance.home.orders)).refresh()
        return book.stop_of("trip") is not None

    pair[1].store(trip("trip").exchanges[0])
    interventions.stop_run(pair[0].home, "trip", "runaway", RedactSettings())
    assert [is_stopped(one) for one in (*pair, Instance(Home(tmp_path / "late"), database))] == [True] * 3
    interventions.resolve(pair[1].home, "trip", "mended", True, RedactSettings())
    assert [is_stopped(one) for one in (pair[1], pair[0], Instance(pair[0].home, database))] == [False] * 3
