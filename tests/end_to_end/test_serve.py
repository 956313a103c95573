import http.client
import json
import os
import signal
import socket
import threading

import pytest

from support.http import JSON, PATIENCE, SSE, begin, wait_for
from support.processes import KEY, SMALL_AGENT, living
from support.provider import chunk, question, says, sse

CHAT = "/up/chat/completions"
[WORD] = sse(chunk(content="word"))
END = b"".join(sse(chunk("stop"), "[DONE]"))


def held_stream(release):
    def answer(request):
        def stream():
            yield WORD
            release.wait(PATIENCE)
            yield END

        return 200, SSE, stream()

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_lets_streams_finish_drains_the_journal_and_ends_every_process(workspace, upstream, how):
    release = threading.Event()
    serve = workspace.serve("--upstream", f"up={upstream(held_stream(release)).url}")
    assert "No runs yet" in serve.get("/").text
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    os.killpg(serve.process.pid, how)
    wait_for(lambda: "finishing" in serve.log.read_text())
    release.set()
    assert response.read() == WORD + END
    assert (serve.process.wait(PATIENCE), living(serve.process.pid)) == (0, [])
    assert list(workspace.home.glob("journal/*/*.log")) == []
    assert "Traceback" not in serve.log.read_text()
    assert workspace.show()["steps"][0]["text"] == "word"


def test_serve_refuses_to_start_with_the_reason(workspace):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, other in [("--port", "--dashboard-port"), ("--dashboard-port", "--port")]:
            said = workspace.cli("serve", flag, port, other, 0, exits=2).stderr
            assert f"port {port} is in use" in said
            assert f"with {flag}." in said
    workspace.serve()
    assert "another `playhead serve`" in workspace.cli("serve", "--port", 0, "--dashboard-port", 0, exits=2).stderr


def test_commands_work_through_a_running_serve_and_no_key_is_written(workspace, upstream):
    refusal = {"error": {"message": f"Incorrect API key: {KEY}"}}
    provider = upstream(lambda request: (401, JSON | {"set-cookie": f"id={KEY}"}, refusal))
    serve = workspace.serve("--upstream", f"up={provider.url}")
    reply = serve.post(f"/r/mine{CHAT}?key={KEY}", question(f"My key is {KEY}"), {"authorization": f"Bearer {KEY}"})
    assert KEY in reply.text
    assert workspace.files_holding(KEY) == []
    assert workspace.show("mi") == serve.api("runs/mine")
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "Hello")
    assert json.loads(workspace.cli("runs", "--json").stdout) == serve.api("runs")
    assert len(serve.api("runs")["runs"]) == 2
    workspace.cli("export", "mine", "-o", "mine.jsonl")
    serve.stop()
    assert workspace.files_holding(KEY) == []
    assert [path.name for path in workspace.home.rglob("*") if path.stat().st_mode & 0o077] == ["playhead.toml"]


def test_beyond_loopback_it_needs_a_token_or_the_flag(workspace):
    assert "PLAYHEAD_TOKEN" in workspace.cli("serve", "--host", "0.0.0.0", exits=2).stderr
    serve = workspace.serve("--host", "0.0.0.0", PLAYHEAD_TOKEN="short")
    assert "can be guessed" in serve.log.read_text()
    page = serve.get("/", {"host": "playhead.example.com:7411", "authorization": "Bearer short"})
    assert f"OPENAI_BASE_URL=http://playhead.example.com:{serve.port}/openai" in page.text
    assert json.loads(workspace.cli("runs", "--json").stdout)["runs"] == []


@pytest.mark.slow
def test_a_stream_that_outlasts_the_grace_period_is_cut_and_stored_as_interrupted(workspace, upstream, stalling):
    workspace.configure("[proxy]\ngrace_seconds = 1\n")
    serve = workspace.serve("--upstream", f"up={upstream(stalling(chunk(content='word'))).url}")
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    assert serve.stop(signal.SIGTERM) == 0
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    [step] = workspace.show()["steps"]
    assert (step["text"], step["error"]["kind"]) == ("word", "interrupted")
