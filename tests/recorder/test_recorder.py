"""The journal into real embedded ClickHouse, in this process."""

import errno
from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.formats import pieces as cutter
from playhead.journal import writer
from playhead.journal.entries import UNRECORDED, EndEntry, EventEntry, ResponseEntry
from playhead.journal.folder import JournalFolder
from playhead.journal.writer import JournalWriter
from playhead.recorder import recorder
from playhead.recorder.on_demand import import_recordings
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import Labels, Response
from playhead.store import read as reading
from playhead.store import write as batch
from playhead.store.database import StoreError
from playhead.store.migrate import migrate, scripts
from playhead.store.runs import RunFilter, list_runs, resolve_run
from support.builders import START, exchange, recording_of
from support.journals import TABLES, append, write
from support.provider import call, chunk, completion, question, sse


def conversation(turns, **more):
    messages = question("Book a trip")["messages"]
    for n in range(turns):
        reply = completion(calls=[call(arguments={"n": n})])
        yield exchange(question(messages=messages), reply, **more)
        messages = [*messages, reply["choices"][0]["message"], {"role": "tool", "content": f"result {n}"}]


def ids(database, **wanted):
    return [run.id for run in list_runs(database, RunFilter(**wanted)).runs]


def test_each_message_is_stored_once_and_every_body_comes_back(home, database, drain):
    calls = list(conversation(20))
    write(home, *calls)
    drain()
    [run] = ids(database)
    assert database.query("SELECT count() FROM pieces") == [(39,)]
    assert [one.request for one in reading.get_recording(database, run).exchanges()] == [one.request for one in calls]
    assert reading.get_step(database, calls[6].id).n == 13


def test_a_run_that_passes_midnight_has_its_pieces_in_both_days(home, database, drain):
    first, second = conversation(2)
    write(home, first, replace(second, started_at=second.started_at + timedelta(days=1)))
    drain()
    assert database.query("SELECT count() FROM pieces GROUP BY day ORDER BY day") == [(1,), (3,)]


def test_links_survive_a_restart_and_small_batches(home, database, drain, monkeypatch):
    monkeypatch.setattr(recorder, "_BATCH_ENTRIES", 3)
    calls = list(conversation(4))
    for half in (calls[:2], calls[2:]):
        write(home, *half)
        drain()
    [summary] = list_runs(database, RunFilter()).runs
    steps = reading.get_run(database, summary.id).steps
    assert [step.parent for step in steps if not step.tool] == [None, *(c.id for c in calls[:3])]
    assert (summary.model_calls, summary.tool_calls, summary.usage.input_tokens) == (4, 4, 400)


@pytest.mark.parametrize("failing", TABLES)
def test_a_crash_between_two_inserts_changes_nothing(home, database, drain, monkeypatch, failing):
    reply = completion("Hi")
    more = question(
        messages=[*question()["messages"], reply["choices"][0]["message"], {"role": "user", "content": "x"}]
    )
    calls = [exchange(body, reply) for body in (question(), question(), more, more)]  # twins, so order decides
    write(home, *calls)
    insert = database.insert

    def crash(table, *rows):
        insert(table, *rows)
        if table == failing:
            raise StoreError("gone")

    with monkeypatch.context() as patch, pytest.raises(StoreError):  # noqa: PT012
        patch.setattr(database, "insert", crash)
        drain()
    drain()
    runs = [reading.get_run(database, id) for id in ids(database)]
    assert [[step.id for step in run.steps] for run in runs] == [[calls[1].id, calls[3].id], [calls[0].id, calls[2].id]]
    assert database.query("SELECT count() FROM steps FINAL") == [(4,)]


@pytest.mark.parametrize(("module", "function"), [(cutter, "cut"), (batch, "_step_row")])
def test_an_entry_that_meets_a_fault_of_ours_blocks_no_other(home, database, drain, monkeypatch, module, function):
    def failing(value, *more):
        if "poison" in repr(value):
            raise KeyError
        return original(value, *more)

    original = getattr(module, function)
    monkeypatch.setattr(module, function, failing)
    words = ["one", "two", "three", "poison", "four"]
    write(home, *(exchange(question(word), completion("Hi")) for word in words))
    drain()
    assert [run.title for run in list_runs(database, RunFilter()).runs] == ["four", "three", "two", "one"]
    kept = [path.read_bytes() for path in JournalFolder(home.journal).damaged.iterdir()]
    assert sorted((b"poison" in entry, b"chat.completion" in entry) for entry in kept) == [(False, True), (True, False)]


def test_a_fault_in_every_write_sets_nothing_aside(home, database, drain, monkeypatch):
    def broken(*arguments):
        raise RuntimeError

    write(home, *conversation(3))
    with monkeypatch.context() as patch:
        patch.setattr(database, "insert", broken)
        with pytest.raises(RuntimeError):
            drain()
    drain()
    assert [run.model_calls for run in list_runs(database, RunFilter()).runs] == [3]


def test_a_lost_position_moves_no_step(home, database, drain):
    failure = replace(exchange(question("Fail"), {}, status=500), latency_ms=1.0)
    with JournalWriter(home) as journal:
        append(journal, failure)
        drain()
        (home.journal / "acknowledged.json").write_bytes(b"")
        append(journal, retry := exchange(question("Fail"), completion("Hi")))
    drain()
    [run] = ids(database)
    assert [(step.id, step.retry_of) for step in reading.get_run(database, run).steps] == [
        (failure.id, None),
        (retry.id, failure.id),
    ]


def test_a_reply_that_met_a_full_disk_is_marked_and_its_run_ends(home, database, drain, monkeypatch):
    def full(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    streamed, plain = exchange(question(stream=True)), exchange(question("Other"))
    with JournalWriter(home) as journal:
        append(journal, streamed, plain)
        with monkeypatch.context() as patch:
            patch.setattr(writer, "_write_all", full)
            journal.append(ResponseEntry(streamed.id, 5.0, Response(200, (), b"data: [DONE]\n"), final=False))
            journal.append(ResponseEntry(plain.id, 5.0, Response(200, (), b"{}")))
        journal.append(ResponseEntry(streamed.id, 6.0, Response(200, (), b"\n"), offset=13))
        drain()
        assert [reading.get_step(database, one.id).error for one in (streamed, plain)] == [UNRECORDED] * 2


def test_a_journal_that_has_filled_its_disk_is_stored_and_so_makes_room(home, database, drain, monkeypatch):
    def with_no_room(folder, state):
        if len(list(home.journal.glob("*/*.log"))) >= files:
            raise PlayheadError("No space left on device")
        acknowledge(folder, state)

    monkeypatch.setattr(writer, "SEAL_BYTES", 1)
    write(home, *conversation(3))
    acknowledge, files = JournalFolder.acknowledge, len(list(home.journal.glob("*/*.log")))
    monkeypatch.setattr(JournalFolder, "acknowledge", with_no_room)
    drain()
    assert [run.model_calls for run in list_runs(database, RunFilter()).runs] == [3]


def test_a_reply_whose_start_was_damaged_is_not_stored_as_whole(home, database, drain):
    with JournalWriter(home) as journal:
        append(journal, opened := exchange(question(stream=True)))
        journal.append(ResponseEntry(opened.id, 6.0, Response(200, (), b"\n"), offset=13))
    drain()
    assert reading.get_step(database, opened.id).error == UNRECORDED


def test_an_open_stream_holds_no_file_and_ends_under_another_recorder(home, database, drain, monkeypatch):
    monkeypatch.setattr(writer, "SEAL_BYTES", 1)
    opened, body = exchange(question(stream=True)), b"".join(sse(chunk(content="Hi"), "[DONE]"))
    with JournalWriter(home) as journal:
        append(journal, opened)
        drain()
        assert (reading.get_step(database, opened.id).in_flight, list(home.journal.glob("*/*.log"))) == (True, [])
        assert len(ids(database, status="running")) == 1
        journal.append(ResponseEntry(opened.id, 5.0, Response(200, (), body[:-1]), final=False))
        drain()
        journal.append(ResponseEntry(opened.id, 6.0, Response(200, (), b"\n"), offset=len(body) - 1, final=False))
        journal.append(EndEntry(opened.id))
    drain()
    [run] = ids(database, status="clean")
    [stored] = reading.get_recording(database, run).exchanges()
    assert (stored.request, stored.response.body) == (opened.request, body)


def test_a_dead_writers_call_and_process_are_ended_for_it(home, database, drain):
    with JournalWriter(home) as journal:
        journal.append(EventEntry(Started(["agent"]).as_event("mine", START)))
        append(journal, exchange(question(), labels=Labels("mine")))
        journal.append(EventEntry(Started(["agent"]).as_event("idle", START)))
        drain()
        assert len(ids(database, status="running")) == 2
    drain()
    assert reading.get_run(database, "mine").steps[0].error.kind == "interrupted"
    assert (ids(database, status="failed"), ids(database, status="incomplete")) == (["mine"], ["idle"])


def test_an_import_changes_nothing_that_is_stored_but_completes_what_was_cut(home, database, drain):
    whole = exchange(question(), completion("Hi"))
    import_recordings(home, [recording_of(replace(whole, response=None))])
    drain()
    assert reading.get_step(database, whole.id).error.kind == "interrupted"
    for reply in (whole.response, Response(500), None):
        import_recordings(home, [recording_of(replace(whole, response=reply))])
        drain()
        assert [(step.text, step.retry_of) for step in reading.get_run(database, "trip").steps] == [("Hi", None)]


def test_runs_are_filtered_searched_and_paged(home, database, drain):
    odd = "o'clock \\n %_ {q:String}\tx"
    tools = [{"type": "function", "function": {"name": "f", "description": "Reads PDFs"}}]
    write(
        home,
        exchange(question("First\nStraße 整理会议"), completion("Zeppelin"), labels=Labels("a", tags={"tier": odd})),
        exchange(question(odd, tools=tools), {}, status=500, labels=Labels("ab")),
        exchange(question(), completion(calls=[call()]), labels=Labels("it's \\")),
    )
    drain()
    for words, found in [
        ("STRASSE", "a"),
        ("会议", "a"),
        ("zeppelin", "a"),
        (odd, "ab"),
        ("pdf", "ab"),
        ("rome", "it's \\"),
    ]:
        assert ids(database, q=words) == [found]
    assert ids(database, q="role") == ids(database, q="nstr") == ids(database, since="2100-01-01") == []
    assert ids(database, tags=[f"tier={odd}"]) == ids(database, tags=["tier"]) == ["a"]
    assert ids(database, status="failed", since="2026-01-01T00:00:00 01:00") == ["ab"]
    page = list_runs(database, RunFilter(limit=2))
    assert ([run.id for run in page.runs], ids(database, cursor=page.next)) == (["it's \\", "ab"], ["a"])
    assert [resolve_run(database, name) for name in ("a", "it", "last")] == ["a", "it's \\", "it's \\"]


def test_a_run_that_went_quiet_is_listed_as_incomplete(home, database, drain):
    long_ago = START - timedelta(days=400)
    write(home, exchange(question(), completion(calls=[call()]), started_at=long_ago))
    drain()
    assert [run.status for run in list_runs(database, RunFilter(status="incomplete")).runs] == ["incomplete"]
    assert ids(database, status="running") == []


@pytest.mark.parametrize(
    "wanted", [{"status": "ok"}, {"since": "soon"}, {"limit": 0}, {"cursor": "x"}, {"q": "x" * 3000}]
)
def test_a_wrong_filter_is_refused(database, wanted):
    with pytest.raises(PlayheadError, match=r"Use|Write|Follow|Pass"):
        ids(database, **wanted)


def test_a_lost_piece_is_an_error_and_never_a_wrong_body(home, database, drain):
    write(home, exchange(question(), completion("Hi"), labels=Labels("mine")))
    drain()
    database.execute("TRUNCATE TABLE pieces")
    with pytest.raises(StoreError, match="damaged"):
        reading.get_recording(database, "mine")


def test_migrating_twice_is_harmless_and_a_newer_store_is_refused(database):
    migrate(database)
    assert database.query("SELECT DISTINCT number FROM migrations ORDER BY number") == [
        (number,) for number in scripts()
    ]
    database.execute("INSERT INTO migrations (number) VALUES (9999)")
    with pytest.raises(PlayheadError, match="newer Playhead"):
        migrate(database)
    database.execute("DELETE FROM migrations WHERE number = 9999")
