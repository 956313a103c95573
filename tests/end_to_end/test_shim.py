"""`playhead mcp`, with the test as its client."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.http import PATIENCE, wait_for
from support.processes import KEY, PLAYHEAD, living, support_program

pytestmark = pytest.mark.slow

SHIM = [*PLAYHEAD, "mcp", "lines", "--", *support_program("line_server")]
BARE_SHIM = ["sh", "-c", 'exec env -i HOME="$HOME" PATH="$PATH" TMPDIR=/nowhere "$@"', "sh", *SHIM]


class Client:
    def __init__(self, workspace, command, **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = workspace.spawn(list(map(str, command)), env, **pipes)

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, id, tool, token=None, **arguments):
        meta = {"_meta": {"progressToken": token, "trace": id}} if token else {}
        self.send(id=id, method="tools/call", params={"name": tool, "arguments": arguments, **meta})

    def read(self):
        return json.loads(self.process.stdout.readline())

    def read_result(self):
        response = self.read()
        return response["id"], response["result"]["content"][0]["text"]

    def close(self):
        rest, self.stderr = self.process.communicate(timeout=PATIENCE)
        assert rest == b""
        return self.process.returncode


def recording(workspace, command=BARE_SHIM, **env):
    return Client(workspace, [*PLAYHEAD, "run", "--save", "trip.jsonl", "--", *command], **env)


def replaying(workspace):
    return Client(workspace, [*PLAYHEAD, "replay", "trip.jsonl", "--report", "report.json", "--", *BARE_SHIM])


def report(workspace):
    return json.loads((workspace.folder / "report.json").read_text())


def test_responses_out_of_order_are_paired_and_replayed_with_new_ids_and_tokens(workspace):
    big = "x" * 5_000_000
    client = recording(workspace)
    client.call(1, "slow", token="a")
    assert client.read()["params"]["progressToken"] == "a"
    client.call("1", "release", text=big)
    assert [client.read_result(), client.read_result()] == [("1", big), (1, "slow")]
    client.call(2, "fail")
    failure = client.read()
    assert client.close() == 3
    assert b"the server is up" in client.stderr
    assert [step["tool"]["result"] for step in workspace.show()["steps"]] == [
        "slow",
        big,
        "MCP error -32000: backend down",
    ]

    client = replaying(workspace)
    client.call(7, "release", text=big)
    assert client.read_result() == (7, big)
    client.call(8, "slow", token=99)
    assert client.read()["params"] == {"progressToken": 99, "progress": 1}
    assert client.read() == {
        "jsonrpc": "2.0",
        "id": 8,
        "result": {"content": [{"type": "text", "text": "slow"}], "_meta": {"by": "line"}},
    }
    client.send(id=9, method="ping")
    assert client.read() == {"jsonrpc": "2.0", "id": 9, "result": {}}
    client.call(10, "fail")
    assert client.read() == failure | {"id": 10}
    client.call(11, "release", text="other")
    miss = client.read()
    assert miss["id"] == 11
    assert "arguments.text differs" in miss["error"]["message"]
    assert client.close() == 1
    assert b"the server is up" not in client.stderr
    assert report(workspace)["unused"] == 0
    assert [miss["tool"] for miss in report(workspace)["misses"]] == ["release"]


def test_a_cancellation_a_notification_and_a_server_exit_are_replayed(workspace):
    for start in (recording, replaying):
        client = start(workspace)
        client.call(1, "slow")
        client.send(method="notifications/cancelled", params={"requestId": 1})
        client.call(2, "unlock")
        assert client.read_result() == (2, "unlock")
        assert client.read()["method"] == "notifications/tools/list_changed"
        client.call(3, "die")
        assert client.process.stdout.readline() == b""
        assert client.close() == (7 if start is recording else 0)
    assert report(workspace)["verdict"] == "same"
    assert report(workspace)["exit_code"] == 7
    errors = [step["error"] for step in workspace.show()["steps"] if step["tool"]]
    assert [error and error["kind"] for error in errors] == ["abandoned", None, "tool_error"]
    assert errors[2]["message"] == "the server exited with 7 before it had answered"


def test_with_no_proxy_the_shim_writes_the_journal_without_the_servers_keys(workspace):
    client = Client(workspace, SHIM, HOTELS_TOKEN=KEY)
    client.call(1, "getenv", name="HOTELS_TOKEN")
    assert client.read_result() == (1, KEY)
    client.process.send_signal(signal.SIGUSR1)
    assert client.process.wait(PATIENCE) == client.close() == 41
    assert workspace.files_holding(KEY) == []
    run = workspace.show()
    assert run["title"] == "MCP server lines"
    assert run["status"] == "clean"
    assert [step["tool"]["result"] for step in run["steps"]] == ["[playhead:redacted]"]


def test_under_run_the_keys_that_only_the_server_was_given_are_scrubbed(workspace):
    (workspace.folder / "start.sh").write_text('HOTELS_TOKEN=$(echo "$PARTS" | tr -d " ") exec "$@"')
    client = recording(workspace, ["sh", "start.sh", *SHIM], PARTS=f"{KEY[:9]} {KEY[9:]}")
    client.call(1, "getenv", name="HOTELS_TOKEN")
    assert client.read_result() == (1, KEY)
    client.close()
    assert workspace.files_holding(KEY) == []


@pytest.mark.parametrize("trouble", ["home", "proxy"])
def test_the_tool_works_when_recording_fails(workspace, trouble):
    (workspace.folder / "file").touch()
    env = {"PLAYHEAD_HOME": "file/home"} if trouble == "home" else {"PLAYHEAD_URL": workspace.nowhere}
    client = Client(workspace, SHIM, **env)
    client.call(1, "echo", text="still here")
    assert client.read_result() == (1, "still here")
    client.process.terminate()
    assert client.process.wait(PATIENCE) == client.close() == -signal.SIGTERM
    assert (b"is not fully recorded" if trouble == "home" else b"is recorded in the journal") in client.stderr


def test_a_replay_that_cannot_be_reached_never_starts_the_server(workspace):
    client = Client(workspace, SHIM, PLAYHEAD_REPLAY=workspace.nowhere)
    client.call(1, "echo")
    assert "the server was not started" in client.read()["error"]["message"]
    client.close()
    assert b"the server is up" not in client.stderr


def test_a_client_in_the_background_is_still_below_its_run(workspace):
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    client = f"while [ ! -e orphaned ]; do sleep 0.01; done; echo '{call}' | {shlex.join(BARE_SHIM)}; touch done"
    script = f"(sh -c {shlex.quote(client)} &); touch orphaned; while [ ! -e done ]; do sleep 0.01; done"
    assert "1 other call" in workspace.cli("run", "--", "sh", "-c", script).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a child to its parent")
def test_a_kill_reaches_the_server(workspace):
    client = Client(workspace, [*PLAYHEAD, "mcp", "deaf", "--", "sh", "-c", "echo up; exec sleep 600"])
    assert client.process.stdout.readline() == b"up\n"
    client.process.kill()
    wait_for(lambda: not living(client.process.pid))


def test_the_shim_starts_its_server_before_importing_anything_heavy(workspace):
    spy = (
        "import subprocess, sys\n"
        "def spy(*args, **more): sys.exit(' '.join(sys.modules))\n"
        "subprocess.Popen.__init__ = spy\n"
        "from playhead.cli.app import main; main()"
    )
    process = workspace.spawn([sys.executable, "-c", spy, "mcp", "lines", "--", "x"], stderr=subprocess.PIPE, text=True)
    imported = set(process.communicate(timeout=PATIENCE)[1].split())
    assert "playhead.client.shim.live" in imported
    assert imported.isdisjoint({"typer", "msgspec", "asyncio", "http.client", "aiohttp"})


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["lines"], "its command after --"),
        (["my server", "--", "true"], "only letters"),
        (["lines", "--", "no-such-server"], "cannot run 'no-such-server'"),
    ],
)
def test_bad_usage_is_reported_on_stderr(workspace, arguments, expected_text):
    done = workspace.cli("mcp", *arguments, exits=2)
    assert done.stdout == ""
    assert expected_text in done.stderr


def test_a_run_leaves_no_note_behind(workspace):
    client = recording(workspace)
    notes = lambda: list(Path("/tmp").glob(f"playhead-*/{client.process.pid}"))  # noqa: E731
    wait_for(notes)
    client.close()
    assert notes() == []
