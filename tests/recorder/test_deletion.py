"""Deleting and expiring, on the embedded engine."""

import os
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from playhead.evals.resume import append_progress, read_progress
from playhead.journal.entries import EventEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.proxy.run_commands import RunCommand, RunCommandLog, give
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.on_demand import hand_over
from playhead.schemas.events import Scored
from playhead.schemas.exchange import Event, Labels, Response, now
from playhead.store import read as reading
from playhead.store.database import StoreError
from playhead.store.read import get_report
from playhead.store.runs import RunFilter, list_runs, runs_like
from support.builders import exchange
from support.journals import append, everything_in, write
from support.provider import completion, question

ODD = "it's \\ {x:String} 字"


def said(run, text, days_ago=0, system="Be brief.", **tags):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    more = {"labels": Labels(run, tags=tags), "started_at": now() - timedelta(days=days_ago)}
    return exchange(question(messages=messages), completion(f"So, {text}"), **more)


def titles(database):
    return {run.id: run.title for run in list_runs(database, RunFilter()).runs}


def parts_on_disk(database):
    """The rows of every part that has a folder, whether or not the engine still reads it."""
    [(path,)] = database.query("SELECT data_paths[1] FROM system.tables WHERE name = 'pieces'")
    counts = Path(path.decode()).glob("*/count.txt")
    return sum(int(count.read_text()) for count in counts)


def test_a_run_leaves_no_row_and_no_part_and_takes_nothing_of_others(home, database, drain):
    kept = said("kept", "Keep me")
    score = Scored(False, note="Forget this too").as_event(ODD, now())
    write(home, said(ODD, "Forget me", system="Forget this prompt"), said(ODD, "Forget more", 3), kept, events=[score])
    drain()
    assert delete_runs(home, database, [ODD])
    assert b"forget" not in everything_in(database).lower()
    assert (titles(database), parts_on_disk(database)) == ({"kept": "Keep me"}, 2)
    assert [one.request for one in reading.get_recording(database, "kept").exchanges()] == [kept.request]
    assert database.query("SELECT count() FROM versions WHERE setup LIKE '%Be brief%'")[0][0]


def test_more_runs_than_one_statement_can_name(home, database, drain):
    runs = [f"{n} {'x' * 190}" for n in range(300)]
    write(home, *(said(run, "Forget me", system="Forget this prompt") for run in runs))
    drain()
    delete_runs(home, database, runs)
    assert everything_in(database) == b""


def test_the_reply_to_a_call_in_flight_goes_with_its_run(home, database, drain):
    with JournalWriter(home) as journal:
        append(journal, opened := replace(said("mine", "Forget me"), response=None))
        drain()
        delete_runs(home, database, ["mine"])
        journal.append(ResponseEntry(opened.id, 1.0, Response(200, (), b"Forget this too")))
    drain()
    assert (everything_in(database), list(home.journal.glob("damaged/*"))) == (b"", [])


def test_reports_and_the_homes_other_files_lose_what_they_quote(home, database, drain):
    rows = [{"run": ODD, "title": "Forget me"}, {"run": "kept", "title": "Keep me"}]
    write(home, gone := said(ODD, "Forget me"), said("kept", "Keep me"))
    for ago in (2, 1):
        hand_over(
            home, EventEntry(Event("c1", now() - timedelta(days=ago), None, "comparison", {"runs": 2, "results": rows}))
        )
    drain()
    for row in rows:
        append_progress(home.comparisons / "one.jsonl", row)
    give(home.orders, RunCommand(ODD, "stop", now(), 'Forget "this"'))
    (home.journal / "damaged").mkdir()
    for name, entry in [("a", f"id {gone.id} Forget this"), ("b", "another")]:
        (home.journal / "damaged" / name).write_text(entry)
    delete_runs(home, database, [ODD])
    assert get_report(database, "comparison", "c1", dict)[1] == {"runs": 2, "results": rows[1:]}
    assert list(read_progress(home.comparisons / "one.jsonl", dict)) == rows[1:]
    files = [path for path in home.path.rglob("*") if path.is_file()]
    assert b"Forget" not in everything_in(database) + b"".join(path.read_bytes() for path in files)
    (book := RunCommandLog(home.orders)).refresh()
    assert (book.stop_of(ODD).note, [path.name for path in home.journal.glob("damaged/*")]) == ("", ["b"])


def test_runs_are_chosen_by_tag_and_by_when_they_ended(home, database, drain):
    write(
        home,
        said("old", "a", 40, user="1"),
        said("long", "b", 40, user="2"),
        said("long", "c", 1, user="3"),
        said("new", "d", user="1"),
    )
    drain()
    chosen = [runs_like(database, *wanted) for wanted in [(["user=1"], ""), ([], "30d"), (["user=2"], "30d")]]
    assert runs_like(database, ["user=3"], "") == runs_like(database, ["user=2"], "") == ["long"]
    assert chosen == [["new", "old"], ["old"], []]


def test_days_expire_whole_and_a_run_that_goes_on_keeps_its_later_steps(home, database, drain):
    late_score = Scored(True, note="Forget this too").as_event("old", now())
    calls = [
        said("old", "Forget me", 9, "Forget this prompt"),
        said("long", "Forget my start", 9),
        said("edge", "Edge", 6),
    ]
    write(home, *calls, later := said("long", "Later"), events=[late_score])
    drain()
    (home.journal / "damaged").mkdir()
    (damaged := home.journal / "damaged" / "a").touch()
    os.utime(damaged, (0, 0))
    assert [expire(home, database, days) for days in (None, 30, 7, 7)] == [False, False, True, False]
    assert b"forget" not in everything_in(database).lower()
    assert (titles(database), damaged.exists(), parts_on_disk(database)) == (
        {"long": "Later", "edge": "Edge"},
        False,
        4,
    )
    assert [one.request for one in reading.get_recording(database, "long").exchanges()] == [later.request]


def test_an_expiry_that_fails_is_logged_and_finished_later(home, database, drain, monkeypatch, caplog):
    def refuse(sql, patient=False):
        if "runs" in sql:
            raise StoreError("not enough privileges")
        execute(sql)

    write(home, said("old", "Forget me", 9))
    drain()
    with monkeypatch.context() as patch:
        execute = database.execute
        patch.setattr(database, "execute", refuse)
        expire(home, database, 7)
    assert "not enough privileges" in caplog.text
    expire(home, database, 7)
    assert everything_in(database) == b""
