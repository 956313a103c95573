"""The commands that select runs by user, session or time, and `score`, through real processes."""

import json
import tomllib

import pytest
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.recorder.interventions import record_score
from playhead.schemas.events import Scored
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import RedactSettings
from support.journals import write
from support.stories import Story

pytestmark = pytest.mark.slow


def record_chat(workspace, run, user):
    """Record a finished chat of two turns."""
    story = Story(run)
    talk = story.talk("Hi", "You help.")
    talk.says("How can I help?")
    talk.hears(f"Where is order {run}?")
    talk.says("It has shipped.")
    story.exits(0)
    calls = [replace(call, labels=Labels(run, user=user, session=f"chat-{run}")) for call in story.exchanges]
    write(Home(workspace.home), *calls, events=story.events)


def listed(workspace, *flags):
    return sorted(run["id"] for run in json.loads(workspace.cli("runs", "--json", *flags).stdout)["runs"])


def test_runs_and_delete_select_by_user_and_session(workspace):
    for run, user in (("r1", "ann"), ("r2", "ann"), ("r3", "bob")):
        record_chat(workspace, run, user)
    assert listed(workspace, "--user", "ann") == ["r1", "r2"]
    assert listed(workspace, "--session", "chat-r3") == ["r3"]
    assert listed(workspace, "--until", "2001-01-01") == []

    assert "--user is empty" in workspace.cli("delete", "--user", "", "--yes", exits=2).stderr
    workspace.cli("delete", "--user", "ann", "--yes")
    assert listed(workspace) == ["r3"]


def test_export_adds_each_matching_run_to_a_suite_once(workspace):
    for run, user in (("r1", "ann"), ("r2", "ann"), ("r3", "bob")):
        record_chat(workspace, run, user)
    workspace.cli("export", "--user", "ann", "--suite", "suite.toml", "--", "python", "agent.py")
    workspace.cli("export", "--all", "--suite", "suite.toml", "--", "python", "agent.py")

    suite = tomllib.loads((workspace.folder / "suite.toml").read_text())
    assert sorted(case["tape"] for case in suite["case"]) == ["tapes/r1.jsonl", "tapes/r2.jsonl", "tapes/r3.jsonl"]
    refused = workspace.cli("export", "--user", "nobody", "--suite", "other.toml", exits=2)
    assert "no finished run matches" in refused.stderr
    assert not (workspace.folder / "other.toml").exists()


def test_export_adds_tasks_and_keeps_those_in_the_file(workspace):
    record_chat(workspace, "r1", "ann")
    tasks = workspace.folder / "tasks.jsonl"
    tasks.write_text('\ufeff{"id": "mine", "input": "Hello"}', "utf-8")
    workspace.cli("export", "--user", "ann", "--tasks", "tasks.jsonl")
    assert "is unchanged" in workspace.cli("export", "--user", "ann", "--tasks", "tasks.jsonl").stderr
    assert [json.loads(line) for line in tasks.read_text("utf-8").splitlines()] == [
        {"id": "mine", "input": "Hello"},
        {"id": "r1", "input": "Hi", "turns": ["Hi", "Where is order r1?"]},
    ]


def test_a_person_scores_a_step_overrules_an_evaluator_and_removes_both(workspace):
    record_chat(workspace, "r1", "ann")
    record_score(Home(workspace.home), "r1", Scored(False, "policy", source="evaluator"), RedactSettings())

    def passed_after(*flags):
        return json.loads(workspace.cli("score", "r1", "--json", *flags).stdout)["passed"]

    assert passed_after("--name", "policy", "--pass") is True
    assert passed_after("--name", "stars", "--value", "2") is True
    assert passed_after("--step", "2", "--fail") is False
    assert passed_after("--step", "2", "--remove") is True
    assert passed_after("--name", "policy", "--remove") is False
    assert "has no step '9'" in workspace.cli("score", "r1", "--step", "9", "--fail", exits=2).stderr
    assert "no such score" in workspace.cli("score", "r1", "--name", "tone", "--remove", exits=2).stderr
