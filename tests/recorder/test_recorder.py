"""Moving the journal into the store, through restarts, crashes, bugs and full disks."""

import errno
import pkgutil
from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.journal import writer
from playhead.journal.entries import UNRECORDED, EndEntry, EventEntry, ReindexEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import JournalFolder
from playhead.journal.writer import JournalWriter
from playhead.recorder.interventions import append_to_journal, import_recordings
from playhead.recorder.recorder import Recorder
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import Fault, Labels, Response
from playhead.schemas.settings import Config, Price, Rules, ToolSettings
from playhead.store import read
from playhead.store.database import StoreError
from playhead.store.read import get_recording, get_run, get_step
from playhead.store.versions import list_versions
from support.builders import START, exchange, recording_of
from support.journals import TABLES, append, write
from support.provider import call, chunk, completion, question, sse
from support.store import eventful_story, listed_ids, listed_runs
from support.stories import Story

MAX_BATCH_ENTRIES = "playhead.recorder.recorder._MAX_BATCH_ENTRIES"


def conversation(turns):
    """Return the exchanges of an unlabelled conversation in which every turn calls a tool."""
    exchanges = []
    messages = question("Book a trip")["messages"]
    for n in range(turns):
        response = completion(calls=[call(arguments={"n": n})])
        exchanges.append(exchange(question(messages=messages), response))
        messages = [*messages, response["choices"][0]["message"], {"role": "tool", "content": f"result {n}"}]
    return exchanges


def journal_files(home):
    return list(home.journal.glob("*/*.log"))


# Pieces


def test_each_message_is_stored_once_and_every_request_comes_back(home, database, drain):
    calls = conversation(20)
    write(home, *calls)
    drain()
    [run] = listed_ids(database)
    assert database.query("SELECT count() FROM pieces") == [(39,)]
    assert [stored.request for stored in get_recording(database, run).exchanges()] == [sent.request for sent in calls]
    assert get_step(database, calls[6].id).n == 13


def test_a_run_that_passes_midnight_has_its_pieces_in_both_days(home, database, drain):
    first, second = conversation(2)
    write(home, first, replace(second, started_at=second.started_at + timedelta(days=1)))
    drain()
    assert database.query("SELECT count() FROM pieces GROUP BY day ORDER BY day") == [(1,), (3,)]


def test_a_lost_piece_is_an_error_and_never_a_wrong_request(home, database, drain):
    write(home, exchange(question(), completion("Hi"), labels=Labels("mine")))
    drain()
    database.execute("TRUNCATE TABLE pieces")
    with pytest.raises(StoreError, match="damaged"):
        get_recording(database, "mine")


# Restarts and crashes


def test_links_survive_a_restart_and_small_batches(home, database, drain, monkeypatch):
    monkeypatch.setattr(MAX_BATCH_ENTRIES, 3)
    calls = conversation(4)
    for half in (calls[:2], calls[2:]):
        write(home, *half)
        drain()
    [summary] = listed_runs(database)
    model_steps = [step for step in get_run(database, summary.id).steps if not step.tool]
    assert [step.parent for step in model_steps] == [None, calls[0].id, calls[1].id, calls[2].id]
    assert (summary.model_calls, summary.tool_calls, summary.usage.input_tokens) == (4, 4, 400)


def test_restarting_after_every_call_gives_the_same_run(home, database, drain):
    story = eventful_story()
    for sent in story.exchanges:
        write(home, sent)
        drain()
    [summary] = listed_runs(database)
    run = get_run(database, summary.id)
    untimed_steps = tuple(replace(step, first_token_ms=None) for step in run.steps)
    assert replace(run, steps=untimed_steps) == story.run()
    assert summary == run.summary()
    assert run.findings[-1].kind == "history_dropped"
    assert [get_step(database, step.id) for step in run.steps] == list(run.steps)
    assert run.steps[1].tool.result == "Spring " * 500


@pytest.mark.parametrize("last_table", TABLES)
def test_a_crash_between_two_inserts_changes_nothing(home, database, drain, monkeypatch, last_table):
    # Two identical conversations, so that only the order of the calls decides how they are linked.
    response = completion("Hi")
    history = [*question()["messages"], response["choices"][0]["message"], {"role": "user", "content": "x"}]
    follow_up = question(messages=history)
    calls = [exchange(request, response) for request in (question(), question(), follow_up, follow_up)]
    write(home, *calls)
    insert = database.insert

    def insert_and_crash(table, *arguments):
        insert(table, *arguments)
        if table == last_table:
            raise StoreError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(database, "insert", insert_and_crash)
        with pytest.raises(StoreError):
            drain()
    drain()

    runs = [get_run(database, run) for run in listed_ids(database)]
    assert [[step.id for step in run.steps] for run in runs] == [[calls[1].id, calls[3].id], [calls[0].id, calls[2].id]]
    assert database.query("SELECT count() FROM steps FINAL") == [(4,)]


def test_a_lost_checkpoint_moves_no_step(home, database, drain):
    failure = replace(exchange(question("Fail"), {}, status=500), latency_ms=1.0)
    retry = exchange(question("Fail"), completion("Hi"))
    with JournalWriter(home) as journal:
        append(journal, failure)
        drain()
        (home.journal / "acknowledged.json").write_bytes(b"")
        append(journal, retry)
    drain()
    [run] = listed_ids(database)
    steps = get_run(database, run).steps
    assert [(step.id, step.retry_of) for step in steps] == [(failure.id, None), (retry.id, failure.id)]


def test_an_outage_while_an_earlier_request_is_loaded_splits_no_run(home, database, drain, monkeypatch):
    def fail(*arguments, **options):
        raise StoreError("gone")

    story = eventful_story()
    write(home, *story.exchanges[:-1])
    drain()
    write(home, story.exchanges[-1])
    with monkeypatch.context() as patch:
        patch.setattr(read, "get_recording", fail)
        with pytest.raises(StoreError):
            drain()
    drain()
    assert listed_runs(database) == [story.run().summary()]


def test_a_dead_writers_call_and_command_are_ended_for_it(home, database, drain):
    with JournalWriter(home) as journal:
        journal.append(EventEntry(Started(["agent"]).as_event("mine", START)))
        append(journal, exchange(question(), labels=Labels("mine")))
        journal.append(EventEntry(Started(["agent"]).as_event("idle", START)))
        drain()
        assert len(listed_ids(database, status="running")) == 2
    drain()
    assert get_run(database, "mine").steps[0].error.kind == "interrupted"
    assert listed_ids(database, status="failed") == ["mine"]
    assert listed_ids(database, status="incomplete") == ["idle"]


# Bugs and full disks


@pytest.mark.parametrize("function", ["formats.pieces.split_body", "store.write._build_step_row"])
def test_an_entry_that_triggers_a_bug_is_set_aside_and_blocks_no_other(home, database, drain, monkeypatch, function):
    original = pkgutil.resolve_name(f"playhead.{function}")

    def fail_on_poison(value, *arguments):
        if "poison" in repr(value):
            raise KeyError
        return original(value, *arguments)

    monkeypatch.setattr(f"playhead.{function}", fail_on_poison)
    write(home, *(exchange(question(word), completion("Hi")) for word in ["one", "two", "three", "poison", "four"]))
    drain()

    assert [run.title for run in listed_runs(database)] == ["four", "three", "two", "one"]
    set_aside = [path.read_bytes() for path in JournalFolder(home.journal).damaged.iterdir()]
    is_request_or_response = [(b"poison" in entry, b"chat.completion" in entry) for entry in set_aside]
    assert sorted(is_request_or_response) == [(False, True), (True, False)]


def test_a_bug_in_every_write_sets_nothing_aside(home, database, drain, monkeypatch):
    def fail(*arguments):
        raise RuntimeError

    write(home, *conversation(3))
    with monkeypatch.context() as patch:
        patch.setattr(database, "insert", fail)
        with pytest.raises(RuntimeError):
            drain()
    drain()
    assert [run.model_calls for run in listed_runs(database)] == [3]


def test_a_response_lost_to_a_full_disk_is_marked_as_unrecorded(home, database, drain, monkeypatch):
    def fail(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    streamed = exchange(question(stream=True))
    plain = exchange(question("Other"))
    with JournalWriter(home) as journal:
        append(journal, streamed, plain)
        with monkeypatch.context() as patch:
            patch.setattr(writer, "_write_all", fail)
            journal.append(ResponseEntry(streamed.id, 5.0, Response(200, (), b"data: [DONE]\n"), final=False))
            journal.append(ResponseEntry(plain.id, 5.0, Response(200, (), b"{}")))
        journal.append(ResponseEntry(streamed.id, 6.0, Response(200, (), b"\n"), offset=13))
        drain()
        assert get_step(database, streamed.id).error == get_step(database, plain.id).error == UNRECORDED


def test_a_journal_that_has_filled_its_disk_is_stored_and_so_frees_space(home, database, drain, monkeypatch):
    monkeypatch.setattr(writer, "SEAL_BYTES", 1)
    write(home, *conversation(3))
    files_when_full = len(journal_files(home))
    save_checkpoint = JournalFolder.write_checkpoint

    def save_only_with_free_space(folder, checkpoint):
        if len(journal_files(home)) >= files_when_full:
            raise PlayheadError("No space left on device")
        save_checkpoint(folder, checkpoint)

    monkeypatch.setattr(JournalFolder, "write_checkpoint", save_only_with_free_space)
    drain()
    assert [run.model_calls for run in listed_runs(database)] == [3]


# Streams


def test_a_response_whose_start_was_damaged_is_not_stored_as_complete(home, database, drain):
    streamed = exchange(question(stream=True))
    with JournalWriter(home) as journal:
        append(journal, streamed)
        journal.append(ResponseEntry(streamed.id, 6.0, Response(200, (), b"\n"), offset=13))
    drain()
    assert get_step(database, streamed.id).error == UNRECORDED


def test_an_open_stream_holds_no_journal_file_and_ends_under_a_later_recorder(home, database, drain, monkeypatch):
    monkeypatch.setattr(writer, "SEAL_BYTES", 1)
    streamed = exchange(question(stream=True))
    body = b"".join(sse(chunk(content="Hi"), "[DONE]"))
    with JournalWriter(home) as journal:
        append(journal, streamed)
        drain()
        assert get_step(database, streamed.id).in_flight
        assert journal_files(home) == []
        assert len(listed_ids(database, status="running")) == 1
        journal.append(ResponseEntry(streamed.id, 5.0, Response(200, (), body[:-1]), final=False))
        drain()
        journal.append(ResponseEntry(streamed.id, 6.0, Response(200, (), b"\n"), offset=len(body) - 1, final=False))
        journal.append(EndEntry(streamed.id))
    drain()
    [run] = listed_ids(database, status="clean")
    [stored] = get_recording(database, run).exchanges()
    assert (stored.request, stored.response.body) == (streamed.request, body)


def test_a_stream_that_breaks_after_its_terminal_event_fails_its_run(home, database):
    streamed = exchange(question(stream=True))
    body = b"".join(sse(chunk("stop", content="Hi"), "[DONE]"))
    cut = Fault("stream_cut", "reset")
    entries_and_statuses = [
        (RequestEntry(streamed), "running"),
        (ResponseEntry(streamed.id, 5.0, Response(200, (), body), final=False), "clean"),
        (ResponseEntry(streamed.id, 9.0, Response(200), len(body), fault=cut, final=False), "failed"),
        (EndEntry(streamed.id), "failed"),
    ]
    recorder = Recorder(home, database, Config())
    with JournalWriter(home) as journal:
        for entry, status in entries_and_statuses:
            journal.append(entry)
            recorder.take_batch()
            assert [run.status for run in listed_runs(database)] == [status]


# The cache of analyzers


@pytest.mark.parametrize(("cache_size", "is_evicted"), [(1000, False), (10, True)])
def test_an_active_run_is_read_back_only_if_it_was_evicted(home, database, monkeypatch, cache_size, is_evicted):
    loaded_runs = []
    get_readings = read.get_readings

    def get_and_note_readings(database, runs):
        loaded_runs.extend(runs)
        return get_readings(database, runs)

    monkeypatch.setattr("playhead.recorder.analyzers._MAX_CACHED_ITEMS", cache_size)
    monkeypatch.setattr(read, "get_readings", get_and_note_readings)
    story = eventful_story("trip")
    recorder = Recorder(home, database, Config())
    for sent in story.exchanges:
        other_runs = [exchange(question(), completion("Hi"), labels=Labels(f"{sent.id} {n}")) for n in range(12)]
        for calls in ([sent], other_runs):
            write(home, *calls)
            recorder.take_batch()

    expected_loads = len(story.exchanges) if is_evicted else 1
    assert loaded_runs.count("trip") == expected_loads
    assert story.run().summary() in listed_runs(database, limit=200)


# Imports


def test_an_import_completes_an_interrupted_step_and_changes_no_other(home, database, drain):
    complete = exchange(question(), completion("Hi"))
    import_recordings(home, [recording_of(replace(complete, response=None))])
    drain()
    assert get_step(database, complete.id).error.kind == "interrupted"
    for response in (complete.response, Response(500), None):
        import_recordings(home, [recording_of(replace(complete, response=response))])
        drain()
        assert [(step.text, step.retry_of) for step in get_run(database, "trip").steps] == [("Hi", None)]


def test_imported_events_count_at_their_time_although_they_arrive_last(home, database, drain, monkeypatch):
    monkeypatch.setattr(MAX_BATCH_ENTRIES, 2)
    story = Story()
    talk = story.talk()
    talk.uses("search")
    story.check("parses", False)
    talk.uses("book", "Error: full")
    talk.says()
    import_recordings(home, [recording_of(*story.exchanges, events=story.events)])
    drain()
    assert listed_runs(database)[0].cause.kind == "gate_failed"


# Reindexing


def test_reindex_fills_in_what_an_older_store_lacks_and_moves_no_step(home, database, drain):
    # Two identical conversations take turns, so a second linking could mix them up.
    for calls in zip(eventful_story().exchanges, eventful_story().exchanges, strict=True):
        write(home, *calls)
    drain()
    run_ids = listed_ids(database)
    before = [get_run(database, run) for run in run_ids]

    changes = "facts = '', setup = '', ending = 'old'"
    database.execute(f"ALTER TABLE steps UPDATE {changes} WHERE 1 SETTINGS mutations_sync = 1")
    database.execute("TRUNCATE TABLE versions")
    assert get_run(database, run_ids[0]) != before[0]

    append_to_journal(home, ReindexEntry(run_ids, {}, None))
    drain()
    assert [get_run(database, run) for run in run_ids] == before
    assert [version.title for version in list_versions(database)] == ["You research.", "You book."]


def test_reindex_prices_an_unknown_cost_and_leaves_a_call_in_flight_alone(home, database, drain):
    story = Story()
    talk = story.talk()
    talk.body["model"] = "local"
    talk.send(completion("Hi", model="local"))
    in_flight = exchange(question(), labels=Labels("trip"))
    with JournalWriter(home) as journal:
        append(journal, *story.exchanges, in_flight)
        drain()
        journal.append(ReindexEntry(["trip"], {"local": Price(1, 1)}, Rules(tools={"a": ToolSettings(True)})))
        drain()
        steps = get_run(database, "trip").steps
        assert [(step.cost_usd, step.in_flight) for step in steps] == [(0.00011, False), (None, True)]
        append(journal, replace(in_flight, response=Response(500), latency_ms=1.0))
    drain()
    assert listed_runs(database)[0].status == "failed"
