"""`kill -9`, and a journal that is torn or damaged, on real processes."""

import contextlib
import http.client
import os
import random
import signal
import sys
import threading
from collections import Counter

import pytest

from support.http import JSON, PATIENCE, begin, wait_for
from support.processes import living
from support.provider import ANSWER, chunk, model, question

pytestmark = pytest.mark.slow
CHAT = "/up/chat/completions"


def talk(serve, name, answered, stopping):
    """One conversation with no label. As SDKs do, it stops reading a stream at its terminal event."""
    messages = question(name)["messages"]
    with contextlib.suppress(OSError, http.client.HTTPException):
        while not stopping.is_set() and len(messages) < 200:
            streams = len(messages) % 4 == 1
            with serve.begin(CHAT, question(messages=messages, stream=streams)) as connection:
                response = connection.getresponse()
                if streams and not any(line.startswith(b"data: [DONE]") for line in response):
                    return
                response.read(0 if streams else None)
            answered.append((name, response.headers["x-playhead-step"]))
            messages = [*messages, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Go on"}]


def test_whichever_process_is_killed_under_load_each_whole_reply_is_stored_once(workspace, upstream):
    flag, answered, chance = f"up={upstream(model).url}", [], random.Random(9)
    for life, victim in enumerate(["recorder", "proxy", "both"] * 2):
        serve, stopping = workspace.serve("--upstream", flag), threading.Event()
        serve.api("runs")
        clients = [threading.Thread(target=talk, args=(serve, f"{life} {n}", answered, stopping)) for n in range(4)]
        enough = len(answered) + chance.randrange(20, 250)
        for client in clients:
            client.start()
        wait_for(lambda: serve.get("/healthz") and len(answered) >= enough)  # noqa: B023 - it hurries the recorder
        if victim == "recorder":
            os.kill(serve.recorder(), signal.SIGKILL)
            serve.settle()
        serve.process.kill() if victim == "proxy" else serve.stop(signal.SIGKILL)
        stopping.set()
        for client in clients:
            client.join()
        wait_for(lambda: not living(serve.process.pid))  # noqa: B023
    rows = workspace.sql("SELECT id, run, text, error FROM steps")
    assert max(Counter(id for id, *_ in rows).values()) == 1
    stored = {id: (run, text) for id, run, text, _ in rows}
    assert {stored[id][1] for _, id in answered} == {ANSWER}
    assert len({(name, stored[id][0]) for name, id in answered}) == len({name for name, _ in answered})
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
    serve = workspace.serve("--upstream", f"up={upstream(answer := stalling(chunk(content='word'))).url}")
    response = begin(serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    step = f"steps/{response.headers['x-playhead-step']}"
    assert serve.api(step)["in_flight"]
    os.kill(recorder := serve.recorder(), signal.SIGKILL)
    wait_for(lambda: recorder not in living(serve.process.pid))
    answer.let_go()
    assert response.read().endswith(b"[DONE]\n\n")
    assert (serve.api(step)["text"], serve.api(step)["error"]) == ("word", None)
    assert (serve.stop(), living(serve.process.pid)) == (0, [])


def test_a_killed_run_leaves_its_calls_and_an_end(workspace, upstream, stalling):
    server, script = (
        upstream(stalling()),
        "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', b'{}')",
    )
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
        path.write_bytes(data[: data.rindex(b"total_tokens")] if data.count(sent[4].encode()) else data)
    serve = workspace.serve()
    steps = [(step["id"], step["text"] or step["error"]["kind"]) for step in serve.api("runs/mine")["steps"]]
    assert steps == [(sent[0], ANSWER), (sent[2], ANSWER), (sent[3], ANSWER), (sent[4], "interrupted")]
    assert serve.metrics()["playhead_journal_damaged_entries"] == 3
    assert "3 damaged entries" in workspace.cli("doctor", "--offline").stdout
