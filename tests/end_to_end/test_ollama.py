"""The real `ollama` client, in a process of its own, behind `run`, `replay` and `serve`."""

import json
import sys
import threading

import ollama
import pytest

from support import ollama_server
from support.http import PATIENCE, wait_for
from support.ollama_server import ANSWER, MODEL, NDJSON, TASK, chat_line, line, scripted_ollama

pytestmark = pytest.mark.slow

AGENT = (sys.executable, "-P", ollama_server.__file__)


def test_a_host_without_a_scheme_is_recorded_found_and_replayed(workspace, upstream):
    server = upstream(scripted_ollama)
    host = f"127.0.0.1:{server.server_port}"
    recorded = workspace.cli("run", "--save", "t.jsonl", "--", *AGENT, OLLAMA_HOST=host)
    assert recorded.stdout == f"{ANSWER}\n"
    assert "clean: 2 model calls, 1 tool call, 2 other calls" in recorded.stderr
    run = workspace.show()
    assert (run["title"], run["status"], run["model_calls"], run["tool_calls"]) == (TASK, "clean", 2, 1)
    assert (run["usage"]["input_tokens"], run["cost_usd"]) == (62, None)
    assert run["id"][:8] in workspace.cli("runs", "--search", "24C", "--json").stdout

    calls = len(server.seen)
    replayed = workspace.cli("replay", "t.jsonl", "--via", "OLLAMA_HOST", "--", *AGENT, OLLAMA_HOST=host)
    assert (replayed.stdout, len(server.seen)) == (f"{ANSWER}\n", calls)
    workspace.cli("replay", "t.jsonl", "--live-from", "1", "--", *AGENT, OLLAMA_HOST=host)
    assert len(server.seen) > calls


def test_settings_that_use_the_name_for_v1_keep_their_meaning(workspace, upstream):
    server = upstream(scripted_ollama)
    (workspace.folder / "playhead.toml").write_text(f'upstreams.ollama.url = "{workspace.nowhere}/v1"')
    host = f":{server.server_port}"
    workspace.cli("run", "--", *AGENT, OLLAMA_HOST=host)
    assert {step["upstream"] for step in workspace.show()["steps"] if step["kind"] == "model"} == {"via-ollama-host"}

    server.seen.clear()
    experiment = f'command = {json.dumps(AGENT)}\ntasks = "tasks.csv"\nmatch = "contains"\n[variants.plain]\n'
    (workspace.folder / "tasks.csv").write_text("input,expected\nRome?,warm\n")
    (workspace.folder / "trial.toml").write_text(experiment)
    workspace.cli("experiment", "trial.toml", OLLAMA_HOST=host)
    assert "/api/chat" in [seen.path for seen in server.seen]


def test_a_stopped_run_ends_its_stream_with_an_error_that_the_client_shows(workspace, upstream):
    has_ended = threading.Event()
    workspace.callback(has_ended.set)

    def stall():
        yield line(chat_line(content="It"))
        has_ended.wait(PATIENCE)

    server = upstream(lambda request: (200, NDJSON, stall()))
    served = workspace.serve("--upstream", f"ollama=127.0.0.1:{server.server_port}")
    with ollama.Client(f"127.0.0.1:{served.port}/r/trip/ollama") as client:
        pieces = client.chat(MODEL, [{"role": "user", "content": TASK}], stream=True)
        assert next(pieces).message.content == "It"
        wait_for(lambda: served.api("runs")["runs"])
        workspace.cli("stop", "trip")
        with pytest.raises(ollama.ResponseError, match=r"^playhead: .*stopped"):
            next(pieces)
