"""Deleting runs and expiring days, on the embedded engine."""

import os
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from playhead.evals.resume import read_progress
from playhead.journal.entries import EventEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.proxy.run_commands import RunCommand, RunCommandLog, append_run_command
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.interventions import append_to_journal
from playhead.replay.progress_file import append_progress
from playhead.schemas.events import Scored
from playhead.schemas.exchange import Event, Labels, Response, now
from playhead.store.database import StoreError
from playhead.store.read import get_recording, get_report
from playhead.store.runs import find_runs_to_delete
from support.builders import exchange
from support.journals import append, everything_in, write
from support.provider import completion, question
from support.store import listed_runs

ODD_RUN = "it's \\ {x:String} 字"


def chat(run, text, days_ago=0, system="Be brief.", **tags):
    """Return a model call that has this text in both its request and its response."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return exchange(
        question(messages=messages),
        completion(f"So, {text}"),
        labels=Labels(run, tags=tags),
        started_at=now() - timedelta(days=days_ago),
    )


def titles(database):
    return {run.id: run.title for run in listed_runs(database)}


def stored_requests(database, run):
    return [call.request for call in get_recording(database, run).exchanges()]


def count_pieces_on_disk(database):
    """Count the rows of every part that has a folder, whether or not the engine still reads it."""
    [(path,)] = database.query("SELECT data_paths[1] FROM system.tables WHERE name = 'pieces'")
    return sum(int(file.read_text()) for file in Path(path.decode()).glob("*/count.txt"))


def test_a_simulators_call_is_deleted_with_a_run_that_it_only_quotes(home, database, drain):
    tags = {"playhead.judge": "simulator", "playhead.judged_run": "kept", "playhead.judged_run.1": ODD_RUN}
    mentions = chat("mentions", "Hi", about=ODD_RUN)
    write(home, chat("kept", "Keep me"), chat(ODD_RUN, "Forget me"), chat("simulator", "Forget me", **tags), mentions)
    drain()
    delete_runs(home, database, [ODD_RUN])
    assert set(titles(database)) == {"kept", "mentions"}


def test_a_deleted_run_leaves_nothing_on_disk_and_takes_nothing_from_others(home, database, drain):
    kept = chat("kept", "Keep me")
    doomed = [chat(ODD_RUN, "Forget me", system="Forget this prompt"), chat(ODD_RUN, "Forget more", days_ago=3)]
    score = Scored(False, note="Forget this too").as_event(ODD_RUN, now())
    write(home, *doomed, kept, events=[score])
    drain()

    assert delete_runs(home, database, [ODD_RUN])
    assert b"forget" not in everything_in(database).lower()
    assert titles(database) == {"kept": "Keep me"}
    assert count_pieces_on_disk(database) == 2
    assert stored_requests(database, "kept") == [kept.request]
    assert database.query("SELECT count() FROM versions WHERE setup LIKE '%Be brief%'")[0][0]


def test_more_runs_can_be_deleted_than_one_statement_can_name(home, database, drain):
    runs = [f"{n} {'x' * 190}" for n in range(300)]
    write(home, *(chat(run, "Forget me", system="Forget this prompt") for run in runs))
    drain()
    delete_runs(home, database, runs)
    assert everything_in(database) == b""


def test_the_response_to_a_call_in_flight_is_dropped_with_its_run(home, database, drain):
    in_flight = replace(chat("mine", "Forget me"), response=None)
    with JournalWriter(home) as journal:
        append(journal, in_flight)
        drain()
        delete_runs(home, database, ["mine"])
        journal.append(ResponseEntry(in_flight.id, 1.0, Response(200, (), b"Forget this too")))
    drain()
    assert everything_in(database) == b""
    assert list(home.journal.glob("damaged/*")) == []


def test_reports_and_the_homes_other_files_lose_what_they_quote_of_a_deleted_run(home, database, drain):
    doomed = chat(ODD_RUN, "Forget me")
    write(home, doomed, chat("kept", "Keep me"))
    rows = [{"run": ODD_RUN, "title": "Forget me"}, {"run": "kept", "title": "Keep me"}]
    for days_ago in (2, 1):  # a report that was resumed is stored twice
        report = Event("c1", now() - timedelta(days=days_ago), None, "comparison", {"runs": 2, "results": rows})
        append_to_journal(home, EventEntry(report))
    drain()
    progress_file = home.comparisons / "one.jsonl"
    for row in rows:
        append_progress(progress_file, row)
    append_run_command(home.run_commands, RunCommand(ODD_RUN, "stop", now(), 'Forget "this"'))
    damaged = home.journal / "damaged"
    damaged.mkdir()
    (damaged / "doomed").write_text(f"id {doomed.id} Forget this")
    (damaged / "kept").write_text("another")

    delete_runs(home, database, [ODD_RUN])

    _, report = get_report(database, "comparison", "c1", dict)
    assert report == {"runs": 2, "results": rows[1:]}
    assert list(read_progress(progress_file, dict)) == rows[1:]
    all_files = b"".join(path.read_bytes() for path in home.path.rglob("*") if path.is_file())
    assert b"Forget" not in everything_in(database) + all_files
    commands = RunCommandLog(home.run_commands)
    commands.refresh()
    assert commands.stop_of(ODD_RUN).note == ""
    assert [path.name for path in damaged.iterdir()] == ["kept"]


def test_runs_are_chosen_by_any_steps_tag_and_by_when_they_ended(home, database, drain):
    write(
        home,
        chat("old", "a", days_ago=40, user="1"),
        chat("long", "b", days_ago=40, user="2"),
        chat("long", "c", days_ago=1, user="3"),
        chat("new", "d", user="1"),
    )
    drain()
    assert find_runs_to_delete(database, ["user=1"], "") == ["new", "old"]
    assert find_runs_to_delete(database, ["user=2"], "") == ["long"]
    assert find_runs_to_delete(database, ["user=3"], "") == ["long"]
    assert find_runs_to_delete(database, [], "30d") == ["old"]
    assert find_runs_to_delete(database, ["user=2"], "30d") == []


def test_days_expire_whole_and_a_longer_run_keeps_its_later_steps(home, database, drain):
    later_step = chat("long", "Later")
    write(
        home,
        chat("old", "Forget me", days_ago=9, system="Forget this prompt"),
        chat("long", "Forget my start", days_ago=9),
        chat("edge", "Edge", days_ago=6),
        later_step,
        events=[Scored(True, note="Forget this too").as_event("old", now())],
    )
    drain()
    old_damaged_entry = home.journal / "damaged" / "a"
    old_damaged_entry.parent.mkdir()
    old_damaged_entry.touch()
    os.utime(old_damaged_entry, (0, 0))

    assert [expire(home, database, keep_days) for keep_days in (None, 30, 7, 7)] == [False, False, True, False]
    assert b"forget" not in everything_in(database).lower()
    assert titles(database) == {"long": "Later", "edge": "Edge"}
    assert not old_damaged_entry.exists()
    assert count_pieces_on_disk(database) == 4
    assert stored_requests(database, "long") == [later_step.request]


def test_an_expiry_that_fails_is_logged_and_finished_later(home, database, drain, monkeypatch, caplog):
    execute_slow = database.execute_slow

    def refuse_to_alter_runs(sql):
        if "runs" in sql:
            raise StoreError("not enough privileges")
        execute_slow(sql)

    write(home, chat("old", "Forget me", days_ago=9))
    drain()
    with monkeypatch.context() as patch:
        patch.setattr(database, "execute_slow", refuse_to_alter_runs)
        expire(home, database, 7)
    assert "not enough privileges" in caplog.text
    expire(home, database, 7)
    assert everything_in(database) == b""
