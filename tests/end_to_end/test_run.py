"""`playhead run`, and the commands that read what it recorded."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.formats.tape import read_tape
from playhead.schemas.events import Exited
from support.http import JSON, PATIENCE
from support.processes import KEY, SMALL_AGENT
from support.provider import completion, question, says


def python(code):
    return [sys.executable, "-c", code]


def test_a_run_is_summarized_stored_priced_and_shown(workspace, upstream):
    provider = upstream(lambda request: (200, JSON, completion("Hi \x1b[2J", model="qwen-plus")))
    (workspace.folder / "mine.toml").write_text('[prices."qwen-*"]\ninput = 10\noutput = 100\n')
    options = ["--config", "mine.toml", "--tag", "tier=hard"]
    done = workspace.record(provider, *SMALL_AGENT, "One", "Two", options=options, exits=3, EXIT="3")
    run = workspace.show()
    assert done.stdout == "Hi \x1b[2J\n" * 2
    assert f"run {run['id']} failed (exit 3): 2 model calls" in done.stderr
    assert (run["title"], run["tags"], run["exit_code"], run["cost_usd"]) == ("One", {"tier": "hard"}, 3, 0.004)
    assert [request.path for request in provider.seen] == ["/v1/chat/completions"] * 2
    shown = workspace.cli("show", run["id"][:4]).stdout
    assert "user       Two\n   assistant  Hi \\x1b[2J" in shown
    assert workspace.cli("runs").stdout.splitlines()[1].split()[-2:] == ["$0.0040", "One"]


@pytest.mark.slow
def test_json_output_escapes_terminal_control_characters(workspace, upstream):
    workspace.record(upstream(says("\x9b2J\u202e好")), *SMALL_AGENT, "One")
    assert '"text":"\\u009b2J\\u202e好"' in workspace.cli("show", "last", "--json").stdout


@pytest.mark.slow
def test_export_and_import_keep_ids_and_bytes(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "One", "Two")
    run, tape = workspace.show(), (workspace.folder / "trip.jsonl").read_bytes()
    elsewhere = {"PLAYHEAD_HOME": str(workspace.folder / "elsewhere")}
    for _ in range(2):
        assert "warning" not in workspace.cli("import", "trip.jsonl", **elsewhere).stderr
    (workspace.folder / "edited.jsonl").write_bytes(tape.replace(b'"Two"', b'"Three"'))
    assert "differs in 1 step from" in workspace.cli("import", "edited.jsonl", **elsewhere).stderr
    assert json.loads(workspace.cli("show", "last", "--json", **elsewhere).stdout) == run
    workspace.cli("export", run["id"], "-o", "again.jsonl", **elsewhere)
    assert (workspace.folder / "again.jsonl").read_bytes() == tape


@pytest.mark.slow
def test_several_commands_can_record_and_read_at_once(workspace, upstream):
    provider = upstream(says("Hi"))

    def record_and_list(n):
        workspace.record(provider, *SMALL_AGENT, f"Task {n}")
        return f"Task {n}" in workspace.cli("runs").stdout

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(record_and_list, range(3)))


def test_a_run_with_no_calls_warns_and_keeps_an_earlier_tape(workspace, upstream):
    (workspace.folder / "trip.jsonl").write_text(earlier := '{"type": "playhead-tape"}')
    stderr = workspace.record(upstream(says("Hi")), "true").stderr
    assert "made no call" in stderr
    assert "base_url=" in stderr
    assert (workspace.folder / "trip.jsonl").read_text() == earlier


def test_calls_go_to_the_base_url_in_dotenv(workspace, upstream):
    provider = upstream(says("Hi"))
    (workspace.folder / ".env").write_text(f"OPENAI_BASE_URL={provider.url}/mine\nOPENAI_API_KEY={KEY}\n")
    loading = [sys.executable, "-m", "dotenv", "run", "--no-override", "--", *SMALL_AGENT, "One"]
    done = workspace.cli("run", "--", *loading)
    assert (done.stdout, [request.path for request in provider.seen]) == ("Hi\n", ["/mine/chat/completions"])
    assert f"OPENAI_BASE_URL is {provider.url}/mine, from " in done.stderr
    assert "1 model call" in done.stderr


@pytest.mark.slow
def test_a_call_that_also_passes_serve_is_recorded_once(workspace, upstream):
    provider = upstream(says("Hi"))
    serve = workspace.serve("--upstream", f"openai={provider.url}")
    workspace.record(provider, *SMALL_AGENT, "One", OPENAI_BASE_URL=f"http://127.0.0.1:{serve.port}/openai")
    serve.post("/openai/chat/completions", question("Two"), {"x-playhead-recorded": "a guess"})
    assert [(run["title"], run["exit_code"]) for run in serve.api("runs")["runs"]] == [("Two", None), ("One", 0)]
    assert [request.headers["x-playhead-recorded"] for request in provider.seen] == [None, None]


def test_a_file_that_is_not_a_tape_is_not_replaced(workspace):
    (workspace.folder / "agent.py").write_text("mine")
    for arguments in (["run", "--save", "agent.py", "--", "true"], ["export", "last", "-o", "agent.py"]):
        assert "is not a tape" in workspace.cli(*arguments, exits=2).stderr
    assert (workspace.folder / "agent.py").read_text() == "mine"


def test_a_mistyped_upstream_gets_a_warning(workspace):
    stderr = workspace.cli("run", "--upstream", f"opnai={workspace.nowhere}", "--", "true").stderr
    assert "no variable leads to the upstream 'opnai'" in stderr


def test_keys_in_arguments_prompts_and_stderr_are_not_written(workspace, upstream):
    other = "ghp_0123456789abcdef"
    script = ["sh", "-c", '"$@"; echo "failed with $OPENAI_API_KEY" >&2', "sh", *SMALL_AGENT, f"Use {other}"]
    done = workspace.record(upstream(says("Hi")), *script, GITHUB_TOKEN=other)
    assert f"failed with {KEY}" in done.stderr
    assert workspace.files_holding(KEY) == workspace.files_holding(other) == []
    assert (
        Exited.find_latest(read_tape(workspace.folder / "trip.jsonl").events).stderr
        == "failed with [playhead:redacted]\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name the command"),
        (["run", "--", "no-such-program"], "no such program"),
        (["run", "--save", "no/folder.jsonl", "--", "touch", "ran"], "no folder"),
        (["export", "last", "-o", "-"], "/dev/stdout"),
        (["run", "--tag", "x", "--", "touch", "ran"], "KEY=VALUE"),
        (["run", "--via", "UNSET", "--", "touch", "ran"], "not set"),
        (["replay", "missing.jsonl", "--", "touch", "ran"], "cannot read missing.jsonl"),
        (["replay", "missing.jsonl"], "name the command"),
        (["show", "last"], "no run has been recorded"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(workspace, arguments, message):
    stderr = workspace.cli(*arguments, exits=2).stderr
    assert message in stderr
    assert "Traceback" not in stderr
    assert not (workspace.folder / "ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_passed_on_and_the_run_is_kept(workspace, number):
    waiting = python(f"import signal; signal.signal({number}, signal.SIG_DFL); print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = workspace.start(["run", "--save", "trip.jsonl", "--", *waiting], **pipes)
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(PATIENCE) == 128 + number
    assert Exited.find_latest(read_tape(workspace.folder / "trip.jsonl").events).code == 128 + number


def test_a_child_that_outlives_the_command_does_not_hold_it_up(workspace):
    process = workspace.start(["run", "--", "sh", "-c", "sleep 600 & exit 5"])
    assert process.wait(PATIENCE) == 5
