"""The real `ollama` and `google-genai` clients: recorded, replayed, edited, and sent to a model of another API."""

from collections.abc import Callable
from typing import NamedTuple

import ollama
import pytest

from playhead.analysis.runs import read_run
from playhead.schemas.settings import Config
from support.builders import CHAT, START, exchange, recording_of
from support.http import JSON, fetch
from support.interactions_server import (
    MODEL,
    OUTPUT,
    connect,
    interaction,
    interactions_agent,
    scripted_interactions,
)
from support.ollama_server import ANSWER, NDJSON, TASK, chat_stream, ollama_agent, scripted_ollama
from support.provider import question, says

pytestmark = pytest.mark.slow


class Client(NamedTuple):
    upstream: str
    variable: str
    server: Callable
    agent: Callable


CLIENTS = {
    "ollama": Client("ollama", "OLLAMA_HOST", scripted_ollama, ollama_agent),
    "gemini-interactions": Client("gemini", "GOOGLE_GEMINI_BASE_URL", scripted_interactions, interactions_agent),
}
each_api = pytest.mark.parametrize("api", CLIENTS)
each_framing = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def play(bench, api, stream, recording=None, **options):
    client = CLIENTS[api]
    with bench.agent(recording, **options) as run:
        assert client.agent(stream, run.env[client.variable]) == ANSWER
    return run


def record(bench, api, stream):
    server = bench.serve(CLIENTS[api].server, CLIENTS[api].upstream)
    return server, play(bench, api, stream).recording


def serve_other(bench, api):
    bench.configure(f'upstreams.up = {{ api = "{api}" }}')
    return bench.serve(CLIENTS[api].server)


@each_api
@each_framing
def test_a_tool_loop_is_recorded_and_replays_offline(bench, api, stream):
    server, recording = record(bench, api, stream)
    run = read_run(recording, Config(), START.replace(year=2030))
    asking, tool, answering = run.steps
    assert (run.title, run.status, tool.tool.result) == (TASK, "clean", "24C")
    assert (asking.api, asking.streamed, asking.reasoning) == (api, stream, "I need the weather.")
    assert (answering.text, answering.parent) == (ANSWER, asking.id)

    assert play(bench, api, stream, recording).report.verdict == "same"
    assert len(server.seen) == 2


@each_framing
@pytest.mark.parametrize(("api", "other_api"), [tuple(CLIENTS), tuple(reversed(CLIENTS))])
def test_each_client_works_with_a_model_of_the_other_api(bench, api, other_api, stream):
    _, recording = record(bench, api, stream)
    other = serve_other(bench, other_api)
    play(bench, api, stream, recording, model="up/other")
    assert len(other.seen) == 2
    assert other.seen[1].json["model"] == "other"
    for text in ("Be brief.", TASK, "Rome", "24C"):
        assert text in other.seen[1].text


@each_api
@pytest.mark.parametrize("other_api", CLIENTS)
def test_a_run_is_replayed_without_its_agent_on_a_new_prompt(bench, api, other_api):
    _, recording = record(bench, api, stream=True)
    other = serve_other(bench, other_api)
    report = bench.engine(recording, system="Be kind.")
    assert report.verdict == "same"
    for text in ("Be kind.", TASK, "24C"):
        assert text in other.seen[1].text
    assert "Be brief." not in other.seen[1].text


@each_framing
def test_generate_goes_to_a_chat_model(bench, stream):
    def generate(run):
        with ollama.Client(run.env["OLLAMA_HOST"]) as client:
            reply = client.generate("qwen3:4b", TASK, system="Be brief.", stream=stream)
            return "".join(piece.response for piece in reply) if stream else reply.response

    bench.serve(scripted_ollama, "ollama")
    with bench.agent() as recorded:
        assert generate(recorded) == ANSWER
    other = serve_other(bench, "ollama")
    with bench.agent(recorded.recording, model="up/other", system="Be kind.") as replayed:
        assert generate(replayed) == ANSWER
    assert other.seen[0].json["messages"] == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": TASK},
    ]


def test_an_upstream_at_ollamas_v1_keeps_the_callers_api(bench):
    bench.serve(says("Sunny."), "openai")
    with bench.agent() as recorded:
        fetch(recorded.port, "POST", f"/openai{CHAT}", question("Weather?"), JSON)
    local = bench.serve(says("Sunny."), "ollama")
    bench.urls["ollama"] += "/v1"
    bench.engine(recorded.recording, model="ollama/qwen3:4b")
    assert [request.path for request in local.seen] == ["/v1/chat/completions"]


def test_ollamas_client_shows_why_a_replay_missed(bench):
    _, recording = record(bench, "ollama", stream=True)
    with (
        bench.agent(recording) as run,
        ollama.Client(run.env["OLLAMA_HOST"]) as client,
        pytest.raises(ollama.ResponseError, match=r"^playhead: .*not on the tape"),
    ):
        client.chat("qwen3:4b", [{"role": "user", "content": "Is Oslo warm?"}])


def test_a_background_interaction_replays_with_its_polls(bench):
    def agent(run):
        with connect(run.env["GOOGLE_GEMINI_BASE_URL"]) as client:
            reply = client.interactions.create(model=MODEL, input=TASK, background=True)
            while reply.status == "in_progress":
                reply = client.interactions.get(reply.id)
            return reply.output_text

    pending = {"id": "v1_first", "status": "in_progress"}
    replies = [pending, pending, interaction(OUTPUT)]
    bench.serve(lambda request: (200, JSON, replies.pop(0)), "gemini")
    with bench.agent() as recorded:
        assert agent(recorded) == ANSWER
    with bench.agent(recorded.recording) as replayed:
        assert agent(replayed) == ANSWER
    assert replayed.report.verdict == "same"


def test_results_without_ids_or_names_go_to_their_own_calls(bench):
    calls = [{"function": {"name": "get_weather", "arguments": {"city": city}}} for city in ("Rome", "Oslo")]
    asking = {"model": "m", "messages": [{"role": "user", "content": TASK}]}
    results = [{"role": "tool", "content": text} for text in ("24C", "3C")]
    answering = asking | {"messages": [*asking["messages"], {"role": "assistant", "tool_calls": calls}, *results]}
    recording = recording_of(
        exchange(asking, chat_stream({"tool_calls": calls}), path="/api/chat"),
        exchange(answering, chat_stream({"content": ANSWER}), path="/api/chat"),
    )
    replies = [chat_stream({"tool_calls": calls[::-1]}), chat_stream({"content": ANSWER})]
    other = bench.serve(lambda request: (200, NDJSON, replies.pop(0)))
    bench.engine(recording)
    assert [message["content"] for message in other.seen[1].json["messages"][-2:]] == ["3C", "24C"]


def test_generate_is_replayed_without_its_agent(bench):
    request = {"model": "m", "prompt": TASK, "images": ["iVBORw0KGgo="], "stream": False}
    recording = recording_of(exchange(request, {"response": ANSWER, "done": True}, path="/api/generate"))
    other = bench.serve(scripted_ollama)
    assert bench.engine(recording, system="Be kind.").verdict == "same"
    assert other.seen[0].json == request | {"model": "other", "system": "Be kind."}
