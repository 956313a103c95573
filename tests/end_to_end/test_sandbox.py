"""Replays of an agent with a real shell tool, which leave its folder unchanged."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.coding_agents import (
    BROKEN,
    BWRAP,
    TASK,
    CodingModel,
    create_project,
    quiet_environment,
    skip_without_bubblewrap,
)
from support.http import PATIENCE
from support.provider import in_turns, says

pytestmark = pytest.mark.slow

AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": "Tidy up."}]
tools = [{"type": "function", "function": {"name": name}} for name in ("bash", "write_file")]
while True:
    body = {"model": "m", "messages": messages, "tools": tools}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode())
    message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    if not message.get("tool_calls"):
        break
    [call] = message["tool_calls"]
    done = subprocess.run(json.loads(call["function"]["arguments"])["command"], shell=True, capture_output=True)
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": done.stdout.decode()}]
subprocess.run(os.environ.get("THEN", ""), shell=True)
"""
NO_OVERLAY = f'case "$*" in *--overlay-src*) echo Unknown option >&2; exit 1;; esac; exec {BWRAP} "$@"'
COMMAND = [sys.executable, "-c", AGENT]
FILES = {"calc.py": "a - b\n", "same.txt": "same\n", "old/one.txt": "1\n", "made again/two.txt": "2\n"}
CHANGES = [
    {"path": "calc.py", "change": "modified"},
    {"path": "made again/two.txt", "change": "deleted"},
    {"path": "new/é.txt", "change": "added"},
    {"path": "old/one.txt", "change": "deleted"},
]


class Project:
    """A folder, and a recorded run whose shell tool changed it by absolute paths."""

    def __init__(self, workspace, upstream):
        self.workspace = workspace
        self.home = workspace.folder
        self.folder = workspace.folder = self.home / "project"
        self.settings = (workspace.home / "playhead.toml").read_text()
        self.tape = self.home / "run.jsonl"
        script = f"""cd '{self.folder}'; echo 'a + b' >> calc.py; cat calc.py; touch same.txt
            rm -r old 'made again'; mkdir new 'made again'; echo 3 > new/é.txt; ls"""
        self.reset()
        self.provider = upstream(in_turns([("bash", {"command": script})]))
        workspace.record(self.provider, *COMMAND)
        (self.folder / "trip.jsonl").rename(self.tape)
        shutil.rmtree(self.folder)
        self.reset()

    def reset(self):
        for name, text in FILES.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)

    def files(self):
        paths = [path for path in self.folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.folder)): path.read_text() for path in paths}

    def replay(self, *flags, **options):
        return self.workspace.cli("replay", self.tape, *flags, "--", *COMMAND, **options).stderr

    def path_with_bwrap(self, script):
        """Return a PATH whose bwrap is this shell script."""
        program = self.home / "bin" / "bwrap"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return f"{program.parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(autouse=True)
def needs_bubblewrap():
    skip_without_bubblewrap()


@pytest.fixture
def project(workspace, upstream):
    return Project(workspace, upstream)


@pytest.mark.parametrize("has_overlay", [True, False])
def test_a_replay_changes_only_its_layer_and_lists_the_changes(project, has_overlay):
    env = {}
    if not has_overlay:
        env["PATH"] = project.path_with_bwrap(NO_OVERLAY)
    report = project.home / "report.json"
    output = project.replay("--sandbox", "--repeat", 2, "--report", report, **env)
    assert "2 same, 0 different" in output
    assert f"discarded the changes to 4 files in {project.folder}\n          modified calc.py\n" in output
    assert "It does not protect temporary folders" in output
    assert json.loads(report.read_text())["sandbox"]["changed_files"] == CHANGES
    assert project.files() == FILES


def test_python_replays_in_the_sandbox(project):
    script = (
        f"import playhead; print(playhead.read_tape({str(project.tape)!r}).replay({COMMAND!r}, sandbox=True).verdict)"
    )
    process = project.workspace.spawn([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
    assert process.communicate(timeout=3 * PATIENCE)[0] == "same\n"
    assert project.files() == FILES


def test_a_proof_may_offer_an_edit_tool_that_the_recording_never_called(project):
    recorded_calls = len(project.provider.seen)
    flags = ["--prove", "--sandbox", "--check", "false", "--max-replays", 2, "--", *COMMAND]
    output = project.workspace.cli("why", "last", *flags, exits=3, OPENAI_BASE_URL=f"{project.provider.url}/v1").stdout
    assert "on 2 replays" in output
    assert len(project.provider.seen) > recorded_calls
    assert project.files() == FILES


def test_a_project_too_large_to_copy_is_refused(project):
    with (project.folder / "large").open("wb") as file:
        file.truncate(3 * 10**9)
    output = project.replay("--sandbox", exits=2, PATH=project.path_with_bwrap(NO_OVERLAY))
    assert "which is over 2 GB" in output
    assert "Unknown option" in output


def test_parallel_cases_each_get_a_layer_of_their_own(project):
    suite = project.home / "suite.toml"
    cases = '[[case]]\ntape = "run.jsonl"\n' * 3
    suite.write_text(f'command = {json.dumps(COMMAND)}\ncwd = "project"\nsandbox = true\n{cases}')
    output = project.workspace.cli("test", suite, "--jobs", 3).stdout
    assert "3 cases: 3 passed" in output
    assert output.count("modified calc.py") == 3
    assert project.files() == FILES


def test_other_folders_are_read_only_and_the_network_guard_holds(project, upstream):
    (project.home / "other").mkdir()
    provider = upstream(says("Hi"))
    connect = f"import urllib.request; urllib.request.urlopen('{provider.url}')"
    then = f'touch ~/other/file; touch ~/.state; {sys.executable} -c "{connect}"'
    output = project.replay("--sandbox", exits=3, THEN=then, OPENAI_BASE_URL=provider.url)
    assert "Read-only file system" in output
    assert f"tried to reach {provider.url.removeprefix('http://')}" in output
    assert provider.seen == []
    assert not (project.home / "other" / "file").exists()
    assert (project.home / ".state").exists()


def test_the_real_claude_code_edits_only_the_layer(workspace, upstream, npm_clients):
    root = workspace.folder
    workspace.folder = create_project(root / "calc")
    file = workspace.folder / "calc.py"
    env = quiet_environment(root / "user", workspace.nowhere)
    env["ANTHROPIC_BASE_URL"] = upstream(CodingModel(workspace.folder)).url
    command = [npm_clients.claude, "-p", TASK, "--allowedTools", "Bash,Edit,Read,Agent"]
    workspace.cli("run", "--save", root / "run.jsonl", "--", *command, **env)
    file.write_text(BROKEN)

    output = workspace.cli("replay", root / "run.jsonl", "--sandbox", "--", *command, **env).stderr
    assert "modified calc.py" in output
    assert file.read_text() == BROKEN


def test_allowing_a_shell_tool_offers_the_sandbox_and_a_marked_tool_stays_refused(project):
    project.workspace.configure("[tools.bash]\nside_effects = true\n")
    assert "add --allow-tool bash" in project.replay("--sandbox", exits=2)
    (project.workspace.home / "playhead.toml").write_text(project.settings)
    assert "To keep them unchanged, add --sandbox" in project.replay("--allow-tool", "bash")
    assert project.files() != FILES


def test_a_replay_that_cannot_be_protected_does_not_start(project):
    assert "To run bash without changing your folder, add --sandbox." in project.replay(exits=2)
    assert "there is no bwrap on PATH" in project.replay("--sandbox", exits=2, PATH=str(project.home))
    assert "the temporary folder is inside it" in project.replay("--sandbox", exits=2, TMPDIR=str(project.folder))
    refusing = project.path_with_bwrap("echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    assert "No permissions to create new namespace" in project.replay("--sandbox", exits=2, PATH=refusing)
    assert project.files() == FILES
