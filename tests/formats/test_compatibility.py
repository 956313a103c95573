"""Files of each released format must open with nothing lost. Never regenerate the numbered folders beside this file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from playhead.formats.tape import read_tape

FIRST = Path(__file__).with_name("1")
RUN = "4d033284b47cbc96"
RESTORE = """
import chdb, pathlib, sys
dump, engine = pathlib.Path(sys.argv[1]), chdb.connect(sys.argv[2])
engine.query((dump / "schema.sql").read_text("utf-8"))
for rows in dump.glob("*.native"):
    engine.query(f"INSERT INTO {rows.stem} FROM INFILE '{rows}' FORMAT Native")
engine.close()
"""


def from_the_tape(workspace):
    workspace.cli("import", FIRST / "tape.jsonl")


def from_the_journal(workspace):
    (folder := workspace.home / "journal" / "writer-0123456789abcdef").mkdir(parents=True)
    shutil.copy(FIRST / "journal.log", folder / "00000001.log")


def from_the_store(workspace):
    (engine := workspace.home / "store" / "engine").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", RESTORE, FIRST / "store", engine], check=True, env=workspace.env)


@pytest.mark.parametrize("restore", [from_the_tape, from_the_journal, from_the_store])
def test_files_of_format_1_open_with_nothing_lost(workspace, restore):
    restore(workspace)
    run = workspace.show(RUN)
    assert [(step["kind"], step["tool"]["result"] if step["tool"] else step["text"]) for step in run["steps"]] == [
        ("model", ""),
        ("tool", '{"sky":"晴","degrees":24}'),
        ("model", "Rome is 24°C."),
        ("model", "Rome is 24°C."),
        ("tool", "no rooms"),
        ("http", ""),
    ]
    assert run["status"] == "failed"
    assert run["exit_code"] == 1
    assert run["cause"]["tool"] == "book_hotel"
    assert run["cost_usd"] == 0.00036
    assert [(one["target"], one["status"]) for one in run["steps"][0]["attempts"]] == [("first", 503), ("second", 200)]
    assert run["gates"][0]["evidence"] == "too short"
    assert run["attention"]["message"] == "no room"
    workspace.cli("export", RUN, "-o", "again.jsonl")
    old = read_tape(FIRST / "tape.jsonl")
    new = read_tape(workspace.folder / "again.jsonl")
    assert list(new.exchanges()) == list(old.exchanges())
    assert new.events == old.events
    assert [step.request.body for step in new.exchanges()][-1] == b"\xff\x00"
    [listed] = json.loads(workspace.cli("runs", "-q", "晴", "--json").stdout)["runs"]
    assert listed == {name: run[name] for name in listed}
    rows = json.loads(workspace.cli("sql", "SELECT cost_usd, duration_ms, user FROM runs", "--json").stdout)["rows"]
    assert rows == [{"cost_usd": 0.00036, "duration_ms": run["duration_ms"], "user": None}]


@pytest.mark.slow
def test_deleting_by_user_waits_until_an_old_store_is_reindexed(workspace):
    from_the_store(workspace)
    assert "playhead reindex" in workspace.cli("delete", "--user", "ann", "--yes", exits=2).stderr
    workspace.cli("reindex")
    assert "No run matches" in workspace.cli("delete", "--user", "ann", "--yes").stderr
