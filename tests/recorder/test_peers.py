"""Two recorders on one store, in this process. The embedded engine stands in for a server."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.config.home import Home
from playhead.proxy.run_commands import RunCommandLog
from playhead.recorder import deferred, interventions, peers
from playhead.recorder.deletion import delete_runs
from playhead.recorder.recorder import Recorder
from playhead.schemas.events import Checked
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import Config, RedactSettings
from playhead.store.read import get_recording, get_run, get_step
from support.builders import exchange, recording_of
from support.http import PATIENCE, wait_for
from support.journals import write
from support.projects import sent_by
from support.provider import completion, question
from support.store import listed_runs
from support.stories import Story

pytestmark = pytest.mark.slow


class Instance:
    """A home with its recorder."""

    def __init__(self, home, database, has_proxy=False):
        home.create()
        self.home = home
        self.has_waited = threading.Event()
        self.recorder = Recorder(home, database, Config(), on_wait=self.has_waited.set, has_proxy=has_proxy)

    def drain(self):
        while self.recorder.take_batch():
            pass

    def store(self, *calls, events=()):
        write(self.home, *calls, events=events)
        self.drain()


@pytest.fixture
def instances(tmp_path, database, monkeypatch):
    """Two instances on a shared store. Unless a test says otherwise, a turn waits until its parent has arrived."""
    monkeypatch.setattr(database, "is_shared", True)
    monkeypatch.setattr(deferred, "_MIN_TURN_WAIT_SECONDS", PATIENCE)
    monkeypatch.setattr(deferred, "_MIN_ORIGIN_WAIT_SECONDS", 0)
    return [Instance(Home(tmp_path / name), database) for name in "ab"]


@pytest.fixture
def no_minimum_wait(instances, monkeypatch):
    """A turn waits only as long as a peer may have its parent."""
    monkeypatch.setattr(deferred, "_MIN_TURN_WAIT_SECONDS", 0)


def drain_while_one_waits(waiter, other):
    """Start `waiter`, and let `other` store its journal only once `waiter` is waiting for it."""
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(waiter.drain)
        assert waiter.has_waited.wait(PATIENCE)
        other.drain()
        draining.result()


def trip(label=None, turns=6, task="Look everywhere"):
    story = Story(label)
    talk = story.talk(task, tools=["look"])
    for turn in range(turns - 1):
        talk.uses("look", f"place {turn}", city=f"city {turn}")
    talk.says("Done")
    return story


def links_and_results(run):
    return [(step.id, step.parent, step.retry_of, step.tool and step.tool.result) for step in run.steps]


def titles(database):
    return [run.title for run in listed_runs(database)]


@pytest.mark.parametrize("label", [None, "trip"])
@pytest.mark.parametrize("instance_of_each_turn", ["ababab", "abbbaa", "aaabaa"])
def test_a_conversation_is_one_run_wherever_its_turns_land(instances, database, label, instance_of_each_turn):
    a, b = instances
    homes = {"a": a.home, "b": b.home}
    story = trip(label)
    for call, name in zip(story.exchanges, instance_of_each_turn, strict=True):
        write(homes[name], call)
    drain_while_one_waits(b, a)
    a.drain()
    b.drain()

    [summary] = listed_runs(database)
    run = get_run(database, summary.id)
    assert links_and_results(run) == links_and_results(story.run())
    assert summary == run.summary()
    assert summary.model_calls == 6


def test_two_projects_hold_the_same_conversation_across_instances(instances, database):
    a, b = instances
    first, second = trip(turns=2).exchanges
    write(a.home, sent_by("shop", first), sent_by("hr", first))
    write(b.home, sent_by("hr", second), sent_by("shop", second))
    drain_while_one_waits(b, a)
    a.drain()
    b.drain()

    steps = {run.project: get_recording(database, run.id).exchanges() for run in listed_runs(database)}
    assert {project: [step.labels.project for step in own] for project, own in steps.items()} == {
        "shop": ["shop", "shop"],
        "hr": ["hr", "hr"],
    }
    assert len(listed_runs(database)) == 2


def test_a_turn_is_not_linked_to_a_similar_response_of_another_conversation(instances, database):
    a = Instance(instances[0].home, database, has_proxy=True)
    b = instances[1]
    here = trip(task="Look here", turns=3).exchanges
    there = trip(task="Look there", turns=3).exchanges
    a.store(here[0], there[0])
    b.store(here[1])
    b.has_waited.clear()
    write(a.home, there[1])
    write(b.home, there[2])
    drain_while_one_waits(b, a)
    assert get_step(database, there[2].id).parent == there[1].id


def test_a_retry_and_a_gate_find_their_step_on_the_other_instance(instances, database):
    a, b = instances
    story = Story(None)
    failed = story.send(question(), {}, status=500)
    retry = story.send(question(), completion("Hi"), headers={"x-stainless-retry-count": "1"})
    gate = Checked("polite", True, "", failed).as_event(None, story.tick())
    write(a.home, story.exchanges[0])
    write(b.home, story.exchanges[1], events=[gate])
    drain_while_one_waits(b, a)

    run = get_run(database, get_step(database, retry).run)
    assert (run.status, run.steps[1].retry_of) == ("recovered", failed)
    assert [gate.name for gate in run.gates] == ["polite"]


def test_a_tools_traffic_joins_its_run_after_the_other_instance_has_stored_the_next_turn(instances, database):
    a, b = instances
    story = Story(None)
    talk = story.talk("Look", tools=["look"])
    talk.uses("look", "24C", city="Rome")
    story.mcp("look", {"city": "Rome"}, "24C")
    talk.says("Done")
    first_turn, tool_traffic, second_turn = story.exchanges
    b.store(exchange(question("Other"), completion("Hi")))
    a.store(first_turn, second_turn)
    b.store(tool_traffic)
    steps = get_run(database, story.run().id).steps
    assert [step.tool and step.tool.seen for step in steps] == [None, "mcp", None]


def test_a_turn_whose_parent_never_arrives_is_stored_and_holds_up_no_other(instances, database, monkeypatch):
    a, _ = instances
    orphan = trip().exchanges[3]
    write(a.home, orphan, exchange(question("Other"), completion("Hi")))
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(a.drain)
        assert a.has_waited.wait(PATIENCE)
        assert titles(database) == ["Other"]
        write(a.home, exchange(question("Later"), completion("Hi")))
        wait_for(lambda: titles(database) == ["Later", "Other"])
        monkeypatch.setattr(deferred, "_MIN_TURN_WAIT_SECONDS", 0)
        draining.result()
    assert get_step(database, orphan.id).parent is None


@pytest.fixture
def lagging_peer(instances, database, no_minimum_wait):
    """Return a peer that has not yet stored a first turn, an instance that has the second turn, and both turns."""
    turns = trip(turns=2).exchanges
    lagging = Instance(instances[0].home, database, has_proxy=True)
    lagging.drain()
    write(lagging.home, turns[0])
    write(instances[1].home, turns[1])
    return lagging, instances[1], turns


@pytest.mark.parametrize("restarts", [False, True])
def test_a_turn_waits_for_a_peer_that_is_behind(lagging_peer, database, restarts):
    lagging, waiter, (first, second) = lagging_peer
    if restarts:
        lagging = Instance(lagging.home, database, has_proxy=True)
    drain_while_one_waits(waiter, lagging)
    assert get_step(database, second.id).parent == first.id


@pytest.mark.parametrize("fate", ["has exited", "has gone silent"])
def test_a_turn_does_not_wait_for_a_peer_that_is_gone(lagging_peer, database, monkeypatch, fate):
    lagging, waiter, (_, second) = lagging_peer
    if fate == "has exited":
        lagging.recorder.announce_exit()
    else:
        monkeypatch.setattr(peers, "_PEER_TIMEOUT_SECONDS", 0)
    waiter.drain()
    assert get_step(database, second.id).parent is None
    assert not waiter.has_waited.is_set()


@pytest.mark.usefixtures("no_minimum_wait")
def test_an_idle_instance_tells_a_waiting_one_that_it_has_nothing(instances, database):
    idle = Instance(instances[0].home, database, has_proxy=True)
    idle.drain()
    waiter = instances[1]
    write(waiter.home, trip().exchanges[3])
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(waiter.drain)
        assert waiter.has_waited.wait(PATIENCE)
        wait_for(lambda: idle.drain() or draining.done(), PATIENCE / 2)
    assert database.query("SELECT count() FROM steps") == [(1,)]


def test_long_labels_fit_a_servers_limit_on_a_parameter(instances, database, monkeypatch):
    a, b = instances
    query = database.query

    def query_within_the_limit(sql, parameters=None):
        for value in (parameters or {}).values():
            assert len(str(value)) < 2**17
        return query(sql, parameters)

    monkeypatch.setattr(database, "query", query_within_the_limit)
    b.store(exchange(question(), completion("Hi")))
    a.store(*(exchange(question(), completion("Hi"), labels=Labels(f"{n}{'订' * 190}")) for n in range(200)))
    b.drain()
    assert database.query("SELECT count() FROM runs FINAL") == [(201,)]


@pytest.mark.usefixtures("no_minimum_wait")
def test_a_turn_waits_for_a_parent_that_a_peer_holds_but_a_few_shot_prompt_does_not(instances, database, monkeypatch):
    a, b = instances
    _, parent, child = trip(turns=3).exchanges
    examples = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
    few_shot = exchange(question(messages=[*examples, {"role": "user", "content": "3+3"}]), completion("6"))
    a_holds_its_calls = threading.Event()
    a_holds_its_calls.set()
    should_wait = deferred.DeferredCalls._should_wait

    def should_wait_or_hold(calls, missing, written_at):
        if calls._peers is a.recorder._peers:
            return a_holds_its_calls.is_set()
        return should_wait(calls, missing, written_at)

    monkeypatch.setattr(peers, "_WAITING_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(deferred.DeferredCalls, "_should_wait", should_wait_or_hold)
    write(a.home, parent)
    write(b.home, child, few_shot)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(a_holds_its_calls.clear)
        draining_a = pool.submit(a.drain)
        wait_for(lambda: database.query("SELECT count() FROM news WHERE kind = 'waiting'")[0][0])
        draining_b = pool.submit(b.drain)
        assert b.has_waited.wait(PATIENCE)
        assert wait_for(lambda: database.query("SELECT id FROM steps")) == [(few_shot.id.encode(),)]
        a_holds_its_calls.clear()
        draining_a.result()
        draining_b.result()
    assert get_step(database, child.id).parent == parent.id


def test_two_summaries_that_were_written_at_once_are_corrected(instances, database, monkeypatch):
    a, b = instances
    first, second = (exchange(question(f"Stage {n}"), completion("Hi"), labels=Labels("chain")) for n in range(2))
    insert = database.insert

    def let_b_write_first(*arguments):
        monkeypatch.setattr(database, "insert", insert)
        b.store(second)
        insert(*arguments)

    monkeypatch.setattr(database, "insert", let_b_write_first)
    a.store(first)
    assert [run.model_calls for run in listed_runs(database)] == [1]
    a.drain()
    assert [run.model_calls for run in listed_runs(database)] == [2]


def test_a_run_that_one_instance_deleted_can_be_imported_again_at_the_other(instances, database):
    a, b = instances
    recording = recording_of(*trip("trip").exchanges)
    for _ in range(2):
        interventions.import_recordings(a.home, [recording])
        a.drain()
        assert list(get_recording(database, "trip").exchanges()) == list(recording.exchanges())
        delete_runs(b.home, database, ["trip"])


def test_a_stop_and_a_resolution_reach_the_other_instance_and_one_that_starts_later(instances, database, tmp_path):
    def knows_of_a_stop(instance):
        instance.drain()
        commands = RunCommandLog(instance.home.run_commands)
        commands.refresh()
        return commands.stop_of("trip") is not None

    a, b = instances
    b.store(trip("trip").exchanges[0])
    interventions.stop_run(a.home, "trip", "runaway", RedactSettings())
    assert knows_of_a_stop(a)
    assert knows_of_a_stop(b)
    assert knows_of_a_stop(Instance(Home(tmp_path / "late"), database))

    interventions.resolve(b.home, "trip", "mended", True, RedactSettings())
    assert not knows_of_a_stop(b)
    assert not knows_of_a_stop(a)
    assert not knows_of_a_stop(Instance(a.home, database))
