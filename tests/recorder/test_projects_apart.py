"""Projects that send identical traffic get the same runs as each gets alone."""

import random
from datetime import timedelta

import pytest

from playhead.formats.projects import move_to_project
from playhead.journal.entries import EventEntry, ReindexEntry
from playhead.journal.writer import JournalWriter
from playhead.recorder.interventions import append_to_journal, import_recordings
from playhead.recorder.recorder import Recorder
from playhead.schemas.events import Checked, HandedOff, Scored
from playhead.schemas.exchange import Event, Exchange, new_id
from playhead.schemas.projects import project_of, run_id_in, without_project
from playhead.schemas.settings import Config
from playhead.store.read import get_run
from playhead.store.tasks import get_run_rows
from playhead.store.why import explain_run, find_similar_passing_runs
from support import otlp
from support.builders import START, steps_of
from support.journals import TABLES, append, write
from support.otlp import ASKS, DONE, TASK, TOLD, USER
from support.projects import sent_by
from support.provider import completion, question
from support.replies import RESPONSES, response
from support.store import listed_ids, listed_runs
from support.stories import Story, trip

PROJECTS = ["default", "shop", "shop-2"]
TRACEPARENT = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}


# Traffic. Each of these acts out some of the linker's clues.


def converse(story, **options):
    talk = story.talk("Book a room with no stairs", "You book.", ["delegate", "book"], **options)
    talk.asks(("delegate", {"q": "Find the best season"}))
    story.talk("Find the best season", "You research.").says("Spring is the best season by far.")
    talk.gets("Spring")
    talk.fails()
    talk.asks(("book", {"city": "Rome"}))
    story.hooked("book", {"city": "Rome"}, "booked")
    talk.gets("booked")
    del talk.messages[0]
    talk.says()


def converse_in_a_session(story):
    converse(story, headers={"session-id": "s1"})


def share_a_trace(story):
    story.talk("First", headers=TRACEPARENT).says()
    story.talk("Second", headers=TRACEPARENT).says()


def transfer(story):
    story.talk("I want a refund", "You sort.", ["transfer_to_billing"]).asks(("transfer_to_billing", {}))
    story.talk("I want a refund", "You bill.").says()


def continue_a_stored_response(story):
    story.send({"model": "gpt-5", "input": "Hi"}, response("Hello", id="resp_1"), path=RESPONSES)
    story.send({"model": "gpt-5", "input": "More", "previous_response_id": "resp_1"}, response("Yes"), path=RESPONSES)


def fetch_a_late_result(story):
    queued = response(id="resp_2", status="queued", usage=None, background=True)
    story.send({"model": "gpt-5", "input": "Count.", "background": True}, queued, path=RESPONSES)
    story.http(f"{RESPONSES}/resp_2", response("Nine.", id="resp_2", background=True), upstream="openai")


def call_mcp_unasked(story):
    story.mcp("ping", {}, "pong")


SCENES = [
    converse,
    converse_in_a_session,
    share_a_trace,
    transfer,
    continue_a_stored_response,
    fetch_a_late_result,
    call_mcp_unasked,
]


def act_out(rng):
    """Return the calls of all scenes in a random order, and then of some again, with or without a label."""
    story = Story(None)
    for scene in rng.sample(SCENES, len(SCENES)):
        scene(story)
    for scene in rng.sample(SCENES, 3):
        story.label = rng.choice([None, "ticket-1"])
        scene(story)
    return story.exchanges


def interleave(rng, items):
    """Return pairs of a project and an item, so that each project sends all items in order, at a pace of its own."""
    queues = {project: [sent_by(project, item) for item in items] for project in PROJECTS}
    turns = PROJECTS * len(items)
    rng.shuffle(turns)
    return [(project, queues[project].pop(0)) for project in turns]


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_calls_are_linked_as_they_are_alone(seed):
    rng = random.Random(seed)
    calls = [call for _, call in interleave(rng, act_out(rng))]
    together = steps_of(*calls)
    for project in PROJECTS:
        alone = steps_of(*(call for call in calls if call.labels.project == project))
        assert [step for step in together if project_of(step.run) == project] == alone
        rules = {"history", "retry", "argument", "call", "state", "handoff", "session", "trace", "server"}
        assert rules <= {step.linked_by for step in alone}


def scored_runs():
    """Return the calls and scores of a run that passes and a run that fails at the same task."""
    items = []
    for label, city in [("good", "Rome"), ("bad", "Paris")]:
        story = Story(label)
        talk = story.talk("Book the hotel of my last trip", tools=["book"])
        talk.uses("book", city=city)
        talk.says()
        story.score(label == "good")
        items += [*story.exchanges, *story.events]
    return items


def traced_run(rng):
    """Return spans in a random order, together with a proxied call that one of them reports."""
    story = Story(None)
    story.clock = otlp.at(4.1)
    story.send(question(TASK), completion("All set.") | {"id": "chatcmpl-5"})
    twin = otlp.chat(5, [USER], DONE, {"gen_ai.response.id": "chatcmpl-5"})
    loop = [otlp.chat(1, [USER], ASKS), otlp.tool(2), otlp.chat(3, [USER, ASKS, TOLD], DONE)]
    items = [*loop, twin, otlp.agent({"user.id": "user-1"}), *story.exchanges]
    return rng.sample(items, len(items))


def record(home, database, batches, projects):
    """Store what these projects send in an empty store. Return each project's runs, before and after a reindex."""
    for table in TABLES:
        database.execute(f"TRUNCATE TABLE {table}")
    recorder = Recorder(home, database, Config())
    for number, batch in enumerate(batches):
        with JournalWriter(home) as journal:
            for project, item in batch:
                if project in projects:
                    send(journal, project, item)
        if number % 2:
            recorder.start_over()
        while recorder.take_batch():
            pass

    recorded = read_runs(database)
    append_to_journal(home, ReindexEntry(listed_ids(database), {}, None))
    while recorder.take_batch():
        pass
    assert not list((home.journal / "damaged").glob("*"))
    return recorded, read_runs(database)


def send(journal, project, item):
    if isinstance(item, Exchange):
        append(journal, item)
    elif isinstance(item, Event):
        journal.append(EventEntry(item))
    else:
        otlp.receive(item, sink=journal, project=project)


def read_runs(database):
    """Return each run's summary, its whole content and the passing runs behind its cause, by its id."""
    rows = get_run_rows(database, listed_ids(database))
    return {row.summary.id: (row.summary, get_run(database, row.summary.id), row.compared_with) for row in rows}


@pytest.mark.slow
def test_interleaved_traffic_is_stored_as_it_is_alone(home, database):
    rng = random.Random(0)
    traffic = interleave(rng, [*act_out(rng), *scored_runs()])
    spans = interleave(rng, traced_run(rng))
    batches = [traffic[:40], traffic[40:] + spans[:6], spans[6:12], spans[12:]]
    together = record(home, database, batches, PROJECTS)
    for project in PROJECTS[:2]:
        for mixed, alone in zip(together, record(home, database, batches, [project]), strict=True):
            assert {run: found for run, found in mixed.items() if project_of(run) == project} == alone
            assert {summary.project for summary, _, _ in alone.values()} == {project}
            assert alone[run_id_in(project, "bad")][2] == (run_id_in(project, "good"),)
            assert [run.model_calls for _, run, _ in alone.values() if run.spans] == [3]


@pytest.mark.slow
def test_a_failed_run_is_not_explained_by_another_projects_pass(home, database, drain):
    items = scored_runs()
    with JournalWriter(home) as journal:
        for project, item in zip(["hr"] * 3 + ["shop"] * 3, items, strict=True):
            send(journal, project, sent_by(project, item))
    drain()
    assert sorted(listed_ids(database)) == ["@hr:good", "@shop:bad"]
    assert "Rome" not in repr(explain_run(database, "@shop:bad"))
    assert find_similar_passing_runs(database, "@shop:bad", 5) == []


@pytest.mark.slow
def test_an_event_that_names_a_step_reaches_only_its_own_projects_run(home, database, drain):
    story = Story(None)
    story.talk().says()
    call = sent_by("shop", story.exchanges[0])
    write(home, call)
    for project in ["default", "hr", "shop"]:
        for data in [
            Checked(project, True, step=call.id),
            HandedOff(project, call.id),
            Scored(True, project, step=call.id),
        ]:
            event = data.as_event(None, START + timedelta(minutes=1), new_id())
            append_to_journal(home, EventEntry(event, project=project))
    drain()
    [run] = [get_run(database, run_id) for run_id in listed_ids(database)]
    assert [one.name for one in (*run.gates, *run.scores)] == ["shop", "shop"]
    assert "shop" in run.attention.message


@pytest.mark.slow
def test_projects_that_import_the_same_tape_each_get_all_of_it_once(home, database, drain):
    tape = trip()
    import_recordings(home, [move_to_project(tape, project) for project in PROJECTS * 2])
    drain()
    runs = {(run.project, without_project(run.id), run.step_count) for run in listed_runs(database)}
    assert runs == {(project, "trip", 6) for project in PROJECTS}
