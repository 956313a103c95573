import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.schemas.process import Exited
from playhead.schemas.tape_reader import read_tape
from support.http import JSON, PATIENCE, wait_for
from support.processes import KEY, PLAYHEAD, SMALL_AGENT
from support.provider import completion, says


def python(code):
    return [sys.executable, "-c", code]


def test_a_run_is_told_stored_priced_and_shown(workspace, upstream):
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


def test_export_and_import_keep_ids_and_bytes(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "One", "Two")
    run, tape = workspace.show(), (workspace.folder / "trip.jsonl").read_bytes()
    elsewhere = {"PLAYHEAD_HOME": str(workspace.folder / "elsewhere")}
    for _ in range(2):
        workspace.cli("import", "trip.jsonl", **elsewhere)
    assert json.loads(workspace.cli("show", "last", "--json", **elsewhere).stdout) == run
    workspace.cli("export", run["id"], "-o", "again.jsonl", **elsewhere)
    assert (workspace.folder / "again.jsonl").read_bytes() == tape


def test_several_runs_and_readers_at_once(workspace, upstream):
    provider = upstream(says("Hi"))

    def record_and_list(n):
        workspace.record(provider, *SMALL_AGENT, f"Task {n}")
        return f"Task {n}" in workspace.cli("runs").stdout

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(record_and_list, range(3)))


def test_no_traffic_is_warned_of_and_spares_an_earlier_tape(workspace, upstream):
    (workspace.folder / "trip.jsonl").write_text("earlier")
    said = workspace.record(upstream(says("Hi")), "true").stderr
    assert "made no call" in said
    assert "base_url=" in said
    assert (workspace.folder / "trip.jsonl").read_text() == "earlier"


def test_keys_in_arguments_prompts_and_stderr_are_not_written(workspace, upstream):
    other = "ghp_0123456789abcdef"
    script = ["sh", "-c", '"$@"; echo "failed with $OPENAI_API_KEY" >&2', "sh", *SMALL_AGENT, f"Use {other}"]
    done = workspace.record(upstream(says("Hi")), *script, GITHUB_TOKEN=other)
    assert f"failed with {KEY}" in done.stderr
    assert workspace.files_holding(KEY) == workspace.files_holding(other) == []
    assert Exited.among(read_tape(workspace.folder / "trip.jsonl").events).stderr == "failed with [playhead:redacted]\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run"], "name the command"),
        (["run", "--", "no-such-program"], "no such program"),
        (["run", "--save", "no/folder.jsonl", "--", "touch", "ran"], "no folder"),
        (["run", "--tag", "x", "--", "touch", "ran"], "KEY=VALUE"),
        (["run", "--via", "UNSET", "--", "touch", "ran"], "not set"),
        (["replay", "missing.jsonl", "--", "touch", "ran"], "cannot read missing.jsonl"),
        (["replay", "missing.jsonl"], "name the command"),
        (["show", "last"], "no run has been recorded"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(workspace, arguments, said):
    stderr = workspace.cli(*arguments, exits=2).stderr
    assert said in stderr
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
    assert Exited.among(read_tape(workspace.folder / "trip.jsonl").events).code == 128 + number


def test_a_child_that_outlives_the_command_does_not_hold_it_up(workspace):
    process = workspace.start(["run", "--", "sh", "-c", "sleep 600 & exit 5"])
    assert process.wait(PATIENCE) == 5


TERMINAL_USER = """
import os, signal, sys
heard = []
signal.signal(signal.SIGINT, lambda *_: (heard.append(1), os.write(1, b"interrupted\\n")))
print("terminals", *map(os.isatty, range(3)), os.get_terminal_size(2).columns, file=sys.stderr)
typed = input()
print("typed", typed, "after", len(heard))
"""
TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)


def test_the_command_keeps_the_terminal_and_gets_one_ctrl_c(workspace):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 123))
    os.set_blocking(screen, False)
    command = [*python(TAKE_TERMINAL), *PLAYHEAD, "run", "--", *python(TERMINAL_USER)]
    process = workspace.spawn(command, stdin=terminal, stdout=terminal, stderr=terminal)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 4096))
        return text in shown

    wait_for(lambda: shows(b"terminals True True True 123\r\n"))
    os.write(screen, b"\x03")
    wait_for(lambda: shows(b"interrupted"))
    os.write(screen, b"yes\n")
    wait_for(lambda: shows(b"model calls"))
    assert (b"typed yes after 1" in shown, process.wait(PATIENCE)) == (True, 0)
    os.close(screen)
    os.close(terminal)
