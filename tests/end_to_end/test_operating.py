"""`delete`, `keep_days`, backups, `sql` and `doctor`, from a terminal."""

import json
import os
import pty
import socket
import zipfile
from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.recorder.interventions import append_to_journal
from playhead.schemas.events import Started
from playhead.schemas.exchange import Event, Labels, now
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.builders import exchange
from support.http import PATIENCE
from support.journals import write
from support.processes import KEY, Workspace
from support.provider import completion, question, says

pytestmark = pytest.mark.slow
CHAT = "/up/chat/completions"


def store(workspace, run, text="Hello", days_ago=0, events=(), **tags):
    call = exchange(question(text), completion("Hi"), labels=Labels(run, tags=tags))
    write(Home(workspace.home), replace(call, started_at=now() - timedelta(days=days_ago)), events=events)


def runs_in(workspace):
    return [id for (id,) in workspace.sql("SELECT id FROM runs ORDER BY id")]


def test_a_run_that_is_deleted_under_serve_is_in_no_file_and_can_be_imported_again(workspace, upstream):
    serve, secret = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}"), os.urandom(400).hex()
    serve.post(f"/r/other{CHAT}", question())
    step = serve.post(f"/r/mine{CHAT}", body := json.dumps(question(secret)).encode()).step
    workspace.cli("export", "mine", "-o", tape := workspace.folder.with_suffix(".jsonl"))
    assert "--yes" in workspace.cli("delete", "mine", exits=2).stderr
    assert workspace.cli("delete", "mine", "--yes").stderr == "Deleted run mine.\n"
    assert (serve.get("/api/runs/mine").status, serve.get(f"/api/steps/{step}").status) == (404, 404)
    assert (workspace.files_holding(secret[:20]), runs_in(workspace)) == ([], ["other"])
    workspace.cli("import", tape)
    assert serve.get(f"/api/steps/{step}/request").body == body


def test_runs_are_deleted_by_tag_or_age_and_never_by_an_empty_filter(workspace):
    workspace.configure('[redact]\npresets = ["email"]\n')
    store(workspace, "ann", user="1")
    store(workspace, "old", days_ago=40)
    store(workspace, "bob", user="2")
    store(workspace, "copy", events=[Started([], replay_of="ann").as_event("copy", now())])
    for wrong in (
        [],
        ["--tag", ""],
        ["--older-than", ""],
        ["bob", "--tag", "user"],
        ["--older-than", "30"],
        ["nobody"],
        ["bo"],
        ["--tag", "user=ann@example.com"],
    ):
        workspace.cli("delete", *wrong, "--yes", exits=2)
    assert "No run matches" in workspace.cli("delete", "--tag", "user=3").stderr
    assert "1 replay with copies" in workspace.cli("delete", "--tag", "user=1", exits=2).stderr
    stdout = workspace.cli("delete", "--tag", "user=1", "--replays", "--yes", "--json").stdout
    assert json.loads(stdout) == {"deleted": ["ann", "copy"], "replays_kept": []}
    for answer, code in [(b"\n", 2), (b"y\n", 0)]:
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        assert workspace.start(["delete", "--older-than", "30d"], stdin=terminal).wait(PATIENCE) == code
        os.close(keyboard)
        os.close(terminal)
    assert runs_in(workspace) == ["bob"]


def test_keep_days_applies_to_commands_and_to_serve(workspace):
    for run, days_ago in [("old", 40), ("middle", 10), ("new", 0)]:
        store(workspace, run, days_ago=days_ago)
    assert runs_in(workspace) == ["middle", "new", "old"]
    workspace.configure("[store]\nkeep_days = 30\n")
    assert runs_in(workspace) == ["middle", "new"]
    assert [run["id"] for run in workspace.serve(PLAYHEAD_STORE_KEEP_DAYS="7").api("runs")["runs"]] == ["new"]
    assert "KEEP_DAYS has a wrong value" in workspace.cli("runs", exits=2, PLAYHEAD_STORE_KEEP_DAYS="0").stderr


def test_a_backup_includes_reports_and_a_damaged_tape_loses_only_its_run(workspace, tmp_path):
    for run in ("../one", "two", "three"):
        store(workspace, run)
    append_to_journal(Home(workspace.home), EventEntry(Event("e1", now(), None, "later-kind", {"a": 1})))
    with zipfile.ZipFile(tmp_path / "budget.xlsx", "w") as sheet:
        sheet.writestr("sheet.xml", "mine")
    assert "not a backup" in workspace.cli("export", "--all", "-o", "budget.xlsx", exits=2).stderr
    workspace.cli("export", "--all", "-o", whole := tmp_path / "all.zip")
    assert whole.stat().st_mode & 0o077 == 0
    (tmp_path / "cut.zip").write_bytes(whole.read_bytes()[:-100])
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "again.zip", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b"\n", b"\r\n")
            new.writestr(f"all/{name}", data[:-50] if "two" in name else data)
            new.writestr(f"__MACOSX/all/{name}", b"")
    with Workspace(tmp_path / "other") as other:
        assert "has no runs" in other.cli("export", "--all", "-o", whole, exits=2).stderr
        assert "cut short" in other.cli("import", tmp_path / "cut.zip", exits=2).stderr
        assert "two.jsonl" in other.cli("import", tmp_path / "again.zip", exits=2).stderr
        assert runs_in(other) == ["../one", "three"]
        other.cli("import", whole)
        assert other.show("two") == workspace.show("two")
        assert other.sql("SELECT DISTINCT id, data FROM events") == [("e1", '{"a":1}')]


def test_sql_prints_a_table_and_writes_csv_for_a_spreadsheet(workspace):
    store(workspace, "mine", '=HYPERLINK("x") 整理 \x1b[2J')
    query = "SELECT title, -1 AS n, exit_code FROM runs"
    assert "\x1b" not in workspace.cli("sql", query).stdout
    expected = 'title,n,exit_code\r\n"\'=HYPERLINK(""x"") 整理 \x1b[2J",-1,\r\n'
    assert workspace.cli("sql", query, "--csv").stdout == expected.replace("\r", "")
    workspace.serve()
    workspace.cli("sql", query, "-o", "runs.csv")
    assert (workspace.folder / "runs.csv").read_bytes() == expected.encode("utf-8-sig")


def test_doctor_reports_each_problem_and_sends_no_key(workspace, upstream):
    def checks(*options, exits, **env):
        stdout = workspace.cli(
            "doctor", "--json", "--port", 0, "--dashboard-port", 0, *options, exits=exits, **env
        ).stdout
        assert KEY not in stdout
        return [(row["state"], row["message"]) for row in json.loads(stdout)["checks"] if row["state"] != "ok"]

    server = upstream(lambda request: (404, {}, b""))
    working = [f"--upstream={name}={server.url}/v1?key={KEY}" for name in BUILT_IN_UPSTREAMS]
    assert checks(*working, exits=0) == []
    assert {(sent.method, sent.path, sent.headers["authorization"]) for sent in server.seen} == {("GET", "/", None)}
    env = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_URL": f"{server.url}?key={KEY}", "HTTP_PROXY": workspace.nowhere}
    env |= {"PLAYHEAD_STORE_URL": workspace.nowhere, "OTEL_EXPORTER_OTLP_ENDPOINT": workspace.nowhere}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = checks(*working[1:], "--port", taken.getsockname()[1], exits=1, **env)
    expected = ["is in use", "the store at", "openai at", "the collector at"]
    expected += ["OPENAI_BASE_URL is not set", "ANTHROPIC_API_URL points to", "NO_PROXY"]
    assert [state for state, _ in found] == ["problem"] * 4 + ["warning"] * 3
    for words, (_, message) in zip(expected, found, strict=True):
        assert words in message
    workspace.configure("[proxy]\nmax_conections = 1\n")
    assert "max_connections?" in checks("--offline", exits=1)[0][1]
