"""`kill -9`, and a journal that is torn or damaged, on real processes."""

import contextlib
import http.client
import os
import random
import signal
import sys
import threading

import pytest

from support.http import JSON, PATIENCE, begin, wait_for
from support.processes import living
from support.provider import ANSWER, chunk, model, question

pytestmark = pytest.mark.slow
CHAT = "/up/chat/completions"


def converse(serve, name, completed_calls, stopping):
    """Hold one unlabelled conversation, and note the name and step id of each call whose response was complete.

    Every other call is streamed. As SDKs do, this stops reading a stream at its terminal event.
    """
    messages = question(name)["messages"]
    with contextlib.suppress(OSError, http.client.HTTPException):
        while not stopping.is_set() and len(messages) < 200:
            is_streamed = len(messages) % 4 == 1
            with serve.begin(CHAT, question(messages=messages, stream=is_streamed)) as connection:
                response = connection.getresponse()
                if not is_streamed:
                    response.read()
                elif not any(line.startswith(b"data: [DONE]") for line in response):
                    return
            completed_calls.append((name, response.headers["x-playhead-step"]))
            messages = [*messages, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Go on"}]


def kill_under_load(serve, victim, name, completed_calls, calls_before_kill):
    """Run four conversations through `serve`, kill one or both of its processes, and wait until all are gone."""
    serve.api("runs")
    stopping = threading.Event()
    clients = [
        threading.Thread(target=converse, args=(serve, f"{name} {n}", completed_calls, stopping)) for n in range(4)
    ]
    enough = len(completed_calls) + calls_before_kill
    for client in clients:
        client.start()
    wait_for(lambda: serve.get("/healthz") and len(completed_calls) >= enough)  # /healthz makes the recorder write

    if victim == "recorder":
        os.kill(serve.recorder(), signal.SIGKILL)
        serve.settle()
    if victim == "proxy":
        serve.process.kill()
    else:
        serve.stop(signal.SIGKILL)

    stopping.set()
    for client in clients:
        client.join()
    wait_for(lambda: not living(serve.process.pid))


def test_whichever_process_is_killed_under_load_each_complete_response_is_stored_once(workspace, upstream):
    provider = upstream(model)
    rng = random.Random(9)
    completed_calls = []
    for number, victim in enumerate(["recorder", "proxy", "both"] * 2):
        serve = workspace.serve("--upstream", f"up={provider.url}")
        kill_under_load(serve, victim, number, completed_calls, calls_before_kill=rng.randrange(20, 250))

    rows = workspace.sql("SELECT id, run, text, error FROM steps")
    runs = {step: run for step, run, _, _ in rows}
    texts = {step: text for step, _, text, _ in rows}
    assert len(runs) == len(rows), "a step was stored twice"
    assert {texts[step] for _, step in completed_calls} == {ANSWER}
    conversations = {name for name, _ in completed_calls}
    assert len({(name, runs[step]) for name, step in completed_calls}) == len(conversations), "a conversation was split"
    assert {error for _, _, text, error in rows if text != ANSWER} <= {"interrupted"}
    assert workspace.sql("SELECT sum(step_count), countIf(status = 'running') FROM runs") == [(len(rows), 0)]


def test_a_killed_proxy_leaves_no_orphan_and_an_interrupted_step(workspace, upstream, stalling):
    serve = workspace.serve("--upstream", f"up={upstream(stalling(chunk(content='word'))).url}")
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    assert serve.api(f"steps/{response.headers['x-playhead-step']}")["in_flight"]
    serve.process.kill()
    wait_for(lambda: not living(serve.process.pid))
    assert workspace.show()["steps"][0]["error"]["kind"] == "interrupted"


def test_a_killed_recorder_is_started_again_and_a_stream_in_flight_never_notices(workspace, upstream, stalling):
    answer = stalling(chunk(content="word"))
    serve = workspace.serve("--upstream", f"up={upstream(answer).url}")
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    step = f"steps/{response.headers['x-playhead-step']}"
    assert serve.api(step)["in_flight"]
    recorder = serve.recorder()
    os.kill(recorder, signal.SIGKILL)
    wait_for(lambda: recorder not in living(serve.process.pid))
    answer.let_go()
    assert response.read().endswith(b"[DONE]\n\n")
    assert (serve.api(step)["text"], serve.api(step)["error"]) == ("word", None)
    assert (serve.stop(), living(serve.process.pid)) == (0, [])


def test_a_killed_playhead_run_leaves_a_failed_run_with_its_calls(workspace, upstream, stalling):
    server = upstream(stalling())
    script = "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', b'{}')"
    process = workspace.start(["run", "--", sys.executable, "-c", script], {"OPENAI_BASE_URL": server.url})
    wait_for(lambda: server.seen)
    process.kill()
    process.wait(PATIENCE)
    run = workspace.show()
    assert (run["status"], run["steps"][0]["error"]["kind"]) == ("failed", "interrupted")


def test_a_damaged_and_a_torn_entry_cost_only_themselves(workspace, upstream):
    serve = workspace.serve("--upstream", f"up={upstream(model).url}", PLAYHEAD_STORE_URL=workspace.nowhere)
    sent = [serve.post(f"/r/mine{CHAT}", question(f"Call {n}")).step for n in range(5)]
    serve.stop(signal.SIGKILL)
    for path in workspace.home.glob("journal/*/*.log"):
        data = path.read_bytes().replace(b"Call 1", b"Call X")
        if sent[4].encode() in data:
            data = data[: data.rindex(b"total_tokens")]  # tear the last response
        path.write_bytes(data)
    serve = workspace.serve()
    steps = [(step["id"], step["text"] or step["error"]["kind"]) for step in serve.api("runs/mine")["steps"]]
    assert steps == [(sent[0], ANSWER), (sent[2], ANSWER), (sent[3], ANSWER), (sent[4], "interrupted")]
    assert serve.metrics()["playhead_journal_damaged_entries"] == 3
    assert "3 damaged entries" in workspace.cli("doctor", "--offline").stdout
