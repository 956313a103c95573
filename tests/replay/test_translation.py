"""Replays that translate a stream, and replays of a run that a route translated."""

import contextlib

from support.http import JSON, SSE, begin, fetch
from support.provider import Stalling, chunk, model, question, says, sse

MESSAGES = "/anthropic/v1/messages"
STREAM = question(max_tokens=50, stream=True)
CHAT_UPSTREAM = 'upstreams.up = { api = "openai-chat" }\n'


def record(bench):
    bench.serve(model, "anthropic")
    with bench.agent() as recorded:
        fetch(recorded.port, "POST", MESSAGES, STREAM, JSON)
    return recorded.recording


def test_a_swapped_model_is_heard_before_it_has_finished(bench):
    recording = record(bench)
    stalling = Stalling(chunk(content="Hi"))
    bench.serve(stalling)
    bench.configure(CHAT_UPSTREAM)
    with (
        bench.agent(recording, model="up/m") as run,
        contextlib.closing(begin(run.port, "POST", MESSAGES, STREAM, JSON)) as connection,
    ):
        response = connection.getresponse()
        start = response.read1()
        stalling.let_go()
        rest = response.read()
    assert (b'"text":"Hi"' in start, b"message_stop" in start, b"message_stop" in rest) == (True, False, True)


def test_an_error_before_any_output_gets_a_real_status(bench):
    recording = record(bench)
    events = sse(chunk(role="assistant"), {"error": {"message": "busy", "code": 503}})
    bench.serve(lambda request: (200, SSE, b"".join(events)))
    bench.configure(CHAT_UPSTREAM)
    with bench.agent(recording, model="up/m") as run:
        reply = fetch(run.port, "POST", MESSAGES, STREAM, JSON)
    assert (reply.status, reply.json["error"]["message"]) == (503, "playhead: up/m said: busy")


def test_a_call_that_a_route_translated_replays_offline_and_on_its_recorded_model(bench):
    bench.serve(says("Not asked"), "anthropic")
    routed = bench.serve(model)
    route = 'routes = [{ name = "r", candidates = ["m"], translate = true }]'
    bench.configure(f'{CHAT_UPSTREAM}models.m = {{ upstream = "up", name = "m" }}\n{route}')
    with bench.agent() as recorded:
        live = fetch(recorded.port, "POST", MESSAGES, STREAM, JSON)

    bench.configure("")
    with bench.agent(recorded.recording) as offline:
        assert fetch(offline.port, "POST", MESSAGES, STREAM, JSON).body == live.body
    assert len(routed.seen) == 1
    bench.engine(recorded.recording, model="recorded")
    assert [request.path for request in routed.seen] == ["/chat/completions"] * 2
