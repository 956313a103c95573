"""The help and the advice that commands give to a new user."""

import json
import os
import shlex
from datetime import timedelta

from playhead.cli import checks
from playhead.config.home import Home
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from support.processes import support_program
from support.provider import in_turns, model

AGENT = support_program("trip_agent")


def test_the_help_shows_every_commands_summary_in_full(workspace):
    listed = workspace.cli("--help").stdout.partition("Commands:")[2]
    assert "doctor" in listed
    assert "..." not in listed


def test_show_prints_a_tape_like_its_run_without_a_store(workspace, upstream):
    workspace.record(upstream(model), *AGENT)
    elsewhere = workspace.folder / "elsewhere"
    assert (
        workspace.cli("show", "trip.jsonl", PLAYHEAD_HOME=str(elsewhere)).stdout == workspace.cli("show", "last").stdout
    )
    assert not elsewhere.exists()
    assert json.loads(workspace.cli("show", "trip.jsonl", "--json").stdout)["status"] == "clean"


def test_compare_refuses_a_second_model_rather_than_drop_the_first(workspace):
    refused = workspace.cli("compare", "--model", "openai/a", "--model", "openai/b", exits=2)
    assert "one --model" in refused.stderr


def test_a_tool_call_with_no_recorded_result_suggests_steps_mode(workspace, upstream):
    workspace.record(upstream(model), *AGENT)
    other = upstream(in_turns([("get_weather", {"city": "Oslo"})]))
    flags = ("trip.jsonl", "--model", "openai/other", f"--upstream=openai={other.url}/v1")
    assert "--mode steps" in workspace.cli("replay", *flags, exits=3).stderr
    assert "--mode steps" in workspace.cli("compare", *flags, exits=3).stdout
    workspace.cli("compare", *flags, "--mode", "steps", exits=1)


def test_the_export_of_a_failure_prints_a_command_that_can_be_pasted(workspace, upstream):
    command = ["sh", "-c", f"{shlex.join(AGENT)}; exit 1"]
    workspace.record(upstream(model), *command, exits=1)
    stderr = workspace.cli("export", "last", "--suite", "suite.toml", "-o", "tapes/a b.jsonl").stderr
    words = shlex.split(stderr.splitlines()[-1])
    assert words == [
        "playhead",
        "replay",
        "tapes/a b.jsonl",
        "--live-from",
        "miss",
        "--save",
        "tapes/a b.jsonl",
        "--",
        *command,
    ]


def test_doctor_takes_the_flags_of_serve(workspace):
    flags = ("doctor", "--offline", "--port", 0, "--dashboard-port", 0, "--allow-host")
    workspace.cli(*flags, "playhead.example.com")
    assert "--allow-host takes one name" in workspace.cli(*flags, "*", exits=1).stdout


def test_doctor_gives_a_new_serve_time_to_store_old_entries(workspace, upstream, monkeypatch):
    workspace.record(upstream(model), *AGENT)
    home, later = Home(workspace.home), now() + timedelta(hours=1)
    monkeypatch.setattr(checks, "now", lambda: later)
    home.proxy_file.touch()
    assert [check.state for check in checks.check_journal(home, Config(), is_served=True)] == ["ok", "problem"]
    os.utime(home.proxy_file, (later.timestamp(),) * 2)
    assert [check.state for check in checks.check_journal(home, Config(), is_served=True)] == ["ok"]
