"""Stops and limits on a real `serve`, including for runs that have no label."""

import json
import subprocess

import pytest

from support.http import wait_for
from support.processes import PLAYHEAD, support_program
from support.provider import question, says

pytestmark = pytest.mark.slow


def send_turn(serve, body):
    """Send a conversation, and extend it for its next turn if the call succeeds."""
    response = serve.post("/openai/chat/completions", body)
    if response.status == 200:
        body["messages"] += [response.json["choices"][0]["message"], {"role": "user", "content": "Go on"}]
    return response


def test_a_conversation_with_no_label_is_stopped_and_resumed(workspace, upstream):
    serve = workspace.serve("--upstream", f"openai={upstream(says('And so on')).url}")
    runaway, other = question("Tell me all"), question("Tell me a little")
    run = serve.api(f"steps/{send_turn(serve, runaway).step}")["run"]
    send_turn(serve, other)
    workspace.cli("stop", run, "--note", "enough")
    refusal = wait_for(lambda: (response := send_turn(serve, runaway)).status == 400 and response)
    assert f"(enough). To let it go on: playhead resolve --resume --note WHY {run}" in refusal.text
    assert (send_turn(serve, other).status, serve.api(f"runs/{run}")["stopped"]) == (200, True)
    workspace.cli("resolve", run, "--resume", "--note", "go on")
    assert send_turn(serve, runaway).status == 200


def test_a_conversation_with_no_label_is_still_at_its_limit_after_a_restart(workspace, upstream):
    workspace.configure("[limits]\nrun_steps = 1000\n")
    flag, body = f"--upstream=openai={upstream(says('And so on')).url}", question()
    serve = workspace.serve(flag)
    run = serve.api(f"steps/{send_turn(serve, body).step}")["run"]
    send_turn(serve, body)
    serve.stop()
    (workspace.folder / "playhead.toml").write_text("[limits]\nrun_steps = 2\n")
    serve = workspace.serve(flag)
    serve.settle()
    send_turn(serve, body)
    assert wait_for(lambda: f"--note WHY {run}" in send_turn(serve, body).text)


def test_a_stopped_runs_stdio_server_gets_no_call(workspace):
    serve = workspace.serve()
    shim = [*PLAYHEAD, "mcp", "lines", "--", *support_program("line_server")]
    env = {"PLAYHEAD_URL": f"http://127.0.0.1:{serve.port}/r/job"}
    process = workspace.spawn(shim, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call_server(id, method, **params):
        print(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}), file=process.stdin, flush=True
        )
        return json.loads(process.stdout.readline())

    assert "result" in call_server(1, "tools/call", name="echo")
    workspace.cli("stop", "job")
    refusal = call_server(2, "tools/call", name="die")
    assert refusal["id"] == 2
    assert "a person stopped this run" in refusal["error"]["message"]
    assert "result" in call_server(3, "tools/list")
