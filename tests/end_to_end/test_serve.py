import json
import os
import signal
import socket
import threading

import pytest

from support.clickhouse_server import ClickHouseServer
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


@pytest.mark.slow
def test_a_killed_proxy_leaves_no_orphan_and_an_interrupted_step(workspace, upstream):
    release = threading.Event()
    serve = workspace.serve("--upstream", f"up={upstream(held_stream(release)).url}")
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    assert serve.api(f"steps/{response.headers['x-playhead-step']}")["in_flight"]
    serve.process.kill()
    wait_for(lambda: not living(serve.process.pid))
    release.set()
    assert workspace.show()["steps"][0]["error"]["kind"] == "interrupted"


@pytest.mark.slow
def test_a_killed_recorder_is_started_again_and_loses_nothing(workspace, upstream):
    serve = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}")
    serve.api("runs")
    sent = [serve.post(f"/r/mine{CHAT}", question("before")).step]
    [recorder] = set(living(serve.process.pid)) - {serve.process.pid}
    os.kill(recorder, signal.SIGKILL)
    wait_for(lambda: recorder not in living(serve.process.pid))
    sent.append(serve.post(f"/r/mine{CHAT}", question("after")).step)
    assert [step["id"] for step in serve.api("runs/mine")["steps"]] == sent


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
    assert [path.name for path in workspace.home.iterdir() if path.is_dir() and path.stat().st_mode & 0o077] == []


@pytest.mark.slow
def test_a_store_that_is_down_touches_no_traffic_and_catches_up(workspace, upstream):
    with ClickHouseServer(workspace.folder / "server") as store:
        store.up = False
        serve = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}", PLAYHEAD_STORE_URL=store.url)
        sent = [serve.post(f"/r/mine{CHAT}", question(str(n))).step for n in range(5)]
        assert serve.get("/healthz").json == {"pending": 5, "dropped": 0}
        page = serve.get("/")
        assert (page.status, "wait in the journal" in page.text) == (503, True)
        store.up = True
        assert [step["id"] for step in serve.api("runs/mine")["steps"]] == sent

        store.up = False
        sent.append(serve.post(f"/r/mine{CHAT}", question("订\\酒店")).step)
        assert serve.stop() == 0
        store.up = True
        found = workspace.cli("runs", "-q", "订\\酒", "--json", PLAYHEAD_STORE_URL=store.url).stdout
        assert [run["step_count"] for run in json.loads(found)["runs"]] == [6]
        workspace.cli("reindex", PLAYHEAD_STORE_URL=store.url)
        figures = json.loads(workspace.cli("stats", "--json", PLAYHEAD_STORE_URL=store.url).stdout)
        assert [model["calls"] for model in figures["models"]] == [6]
