"""The real Claude Code and Codex, recorded against a scripted model and then replayed."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from playhead.formats.tape import read_tape
from support.coding_agents import ANSWER, BROKEN, FIXED, TASK, CodingModel, create_project, quiet_environment
from support.http import Upstream
from support.processes import Workspace

pytestmark = pytest.mark.slow

# These zones are 25 hours apart, so they never have the same date.
RECORDING_ZONE, REPLAY_ZONE = "Pacific/Pago_Pago", "Pacific/Kiritimati"
TOOLS = {"claude": ["Bash", "Edit"], "codex": ["exec"]}


def command_of(client, npm_clients, task=TASK):
    if client == "claude":
        return [npm_clients.claude, "-p", task, "--allowedTools", "Bash,Edit,Read,Agent"]
    return [npm_clients.codex, "exec", "--sandbox", "danger-full-access", "-c", 'approval_policy="never"', task]


@dataclass
class Recorded:
    client: str
    tape: Path
    project: Path
    errors: str


@pytest.fixture(scope="module", params=["claude", "codex"])
def recorded(request, tmp_path_factory, npm_clients):
    root = tmp_path_factory.mktemp(request.param)
    project = create_project(root / "calc")
    with Workspace(root) as workspace, Upstream(CodingModel(project)) as provider:
        workspace.folder = project
        env = quiet_environment(root / "user", workspace.nowhere)
        env |= {"TZ": RECORDING_ZONE, "ANTHROPIC_BASE_URL": provider.url, "OPENAI_BASE_URL": f"{provider.url}/v1"}
        done = workspace.cli("run", "--save", root / "t.jsonl", "--", *command_of(request.param, npm_clients), **env)
    assert (project / "calc.py").read_text() == FIXED
    (project / "calc.py").write_text(BROKEN)
    return Recorded(request.param, root / "t.jsonl", project, done.stderr)


@pytest.fixture
def replay(recorded, workspace, npm_clients):
    """Replays on another day, with another home and no key, in a project that has a file more."""
    root = workspace.folder

    def run(*options, task=TASK, exits=0, folder="another-folder", **project):
        workspace.folder = create_project(root / folder, **project)
        (workspace.folder / "notes.txt").touch()
        env = quiet_environment(root / f"user-{folder}", workspace.nowhere) | {"TZ": REPLAY_ZONE}
        env = {name: value for name, value in env.items() if not name.endswith("_API_KEY")}
        allowed = [f"--allow-tool={tool}" for tool in TOOLS[recorded.client]]
        command = command_of(recorded.client, npm_clients, task)
        arguments = ["replay", recorded.tape, "--report", root / "report.json", *allowed, *options, "--", *command]
        done = workspace.cli(*arguments, exits=exits, **env)
        return done, json.loads((root / "report.json").read_text())

    return run


def date_on(tape):
    _, body = next(iter(read_tape(tape).calls()))
    return re.search(rb"(?:date is |<current_date>)([\d-]+)", body.join())[1]


def test_a_task_with_a_sub_agent_replays_on_another_day_in_another_folder(recorded, replay, workspace, tmp_path):
    assert "recovered: 8 model calls, 6 tool calls" in recorded.errors
    assert workspace.show(recorded.tape)["title"] == TASK
    done, report = replay("--save", tmp_path / "again.jsonl")

    assert (report["verdict"], report["recorded"], done.stdout.strip()) == ("same", 8, ANSWER)
    assert date_on(tmp_path / "again.jsonl") != date_on(recorded.tape)
    assert (workspace.folder / "calc.py").read_text() == FIXED
    assert (recorded.project / "calc.py").read_text() == BROKEN
    [(agent, ignored)] = report["ignored_by_default"].items()
    own_values = {"Claude Code": {"git status", "agentId", "duration_ms"}, "Codex": {"create_time", "message ids"}}
    assert {"date", "folder", *own_values[agent]} <= set(ignored)
    assert f"ignored {agent}'s date" in done.stderr
    workspace.cli("diff", recorded.tape, tmp_path / "again.jsonl", "--exit-code")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": "Delete the failing test"}, "Delete the failing test"),
        ({"instructions": "Keep functions long."}, "Keep functions long."),
        ({"failure": "1 error"}, "1 error"),
    ],
    ids=["task", "instructions", "result"],
)
def test_a_real_change_misses_and_is_explained_once(replay, change, words):
    done, report = replay(exits=1, **change)
    [miss] = report["misses"]
    assert words in miss["received"]
    assert (miss["other_paths"], miss["ignore"], miss["ignore_paths"]) == ([], None, [])
    assert (done.stdout + done.stderr).count("If the change is intended") == 1


def test_the_remedy_for_a_number_in_a_commands_output_works_when_pasted(replay):
    done, _ = replay(exits=1, failure="1 failed in 12.5s")
    remedy = re.search(r"If this is expected, add (.*)\. To continue", done.stderr)[1]
    replay(*shlex.split(remedy), folder="third-folder", failure="1 failed in 0.07s")


@pytest.mark.parametrize("client", ["claude", "codex"])
def test_a_gateway_in_the_clients_own_settings_still_gets_the_calls(client, workspace, upstream, npm_clients):
    home = workspace.folder / "user"
    env = quiet_environment(home, workspace.nowhere)
    workspace.folder = create_project(workspace.folder / "calc")
    gateway = upstream(CodingModel(workspace.folder))
    if client == "claude":
        file = home / ".claude" / "settings.json"
        file.parent.mkdir()
        settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": gateway.url}})
    else:
        file = home / ".codex" / "config.toml"
        provider = f'{{ name = "Ours", base_url = "{gateway.url}/v1", env_key = "CODEX_API_KEY" }}'
        settings = f'{file.read_text()}model_provider = "ours"\nmodel_providers.ours = {provider}\n'
    file.write_text(settings)

    done = workspace.cli("run", "--", *command_of(client, npm_clients), **env)
    assert "8 model calls" in done.stderr
    assert file.read_text().startswith(settings)
