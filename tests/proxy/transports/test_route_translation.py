"""Routes with `translate`, whose candidates speak other APIs than their callers."""

import gzip
import http.client
import itertools
import json
import threading
import zlib

import anthropic
import openai
import pytest
from google import genai

from playhead.policy.preview import preview_routes
from playhead.render.route_text import format_route_preview
from playhead.replay.sent_request import as_sent
from playhead.wire.translation.history import GEMINI_PLACEHOLDER
from support.api_requests import WRITABLE_APIS
from support.builders import CHAT, config_of, recording_of
from support.http import JSON, PATIENCE, SSE, wait_for
from support.processes import KEY
from support.provider import ANSWER, call, chunk, completion, failing, model, one_by_one, question, sse
from support.replies import candidate
from support.sdk_types import check_request
from support.stories import CITY, tool

MESSAGES = "/a/v1/messages"
OWN_KEY = "key-of-b-0123456789"
TWO = """
    [models]
    first = { upstream = "a", name = "m-a" }
    spare = { upstream = "b", name = "gpt-4o-mini", max_output = 4096 }
    [[routes]]
    name = "r"
    candidates = ["first", "spare"]
    retries = 0
    rest_seconds = 0
    translate = true
"""
STREAM = question(model="claude-opus-4-1", max_tokens=50, stream=True)


@pytest.fixture
def route(proxy_with, upstream):
    """Start a route whose first candidate takes any API and is down, and whose second speaks `api`."""

    def start(answer, api="openai-chat", first=failing(503), settings=TWO):  # noqa: B008
        a, b = upstream(first), upstream(answer)
        return proxy_with(settings, {"B_KEY": OWN_KEY}, a=a, b=(b, {"api": api, "api_key_env": "B_KEY"})), a, b

    return start


def ask_in_chat(url):
    messages = [{"role": "user", "content": "Rome?"}]
    with openai.OpenAI(base_url=url, api_key=KEY) as client:
        while True:
            with client.chat.completions.stream(model="m", messages=messages, tools=[tool("get_weather")]) as stream:
                message = stream.get_final_completion().choices[0].message
            if not message.tool_calls:
                return message.content
            messages += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "24"}]


def ask_in_responses(url):
    items = [{"role": "user", "content": "Rome?"}]
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY}]
    with openai.OpenAI(base_url=url, api_key=KEY) as client:
        while True:
            with client.responses.stream(model="m", input=items, tools=tools) as stream:
                response = stream.get_final_response()
            if response.output_text:
                return response.output_text
            [asked] = response.output
            items += [asked.to_dict(), {"type": "function_call_output", "call_id": asked.call_id, "output": "24"}]


def ask_in_messages(url):
    messages = [{"role": "user", "content": "Rome?"}]
    tools = [{"name": "get_weather", "input_schema": CITY}]
    with anthropic.Anthropic(base_url=url, api_key=KEY) as client:
        while True:
            with client.messages.stream(model="m", max_tokens=50, messages=messages, tools=tools) as stream:
                [block] = stream.get_final_message().content
            if block.type == "text":
                return block.text
            result = {"type": "tool_result", "tool_use_id": block.id, "content": "24"}
            messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]


def ask_in_gemini(url):
    def get_weather(city: str) -> str:
        return "24"

    with genai.Client(vertexai=False, api_key=KEY, http_options={"base_url": url}) as client:
        chat = client.chats.create(model="m", config={"tools": [get_weather]})
        events = list(chat.send_message_stream("Rome?"))
    return "".join(part.text or "" for event in events for part in event.candidates[0].content.parts)


AGENTS = {
    "openai-chat": ask_in_chat,
    "openai-responses": ask_in_responses,
    "anthropic": ask_in_messages,
    "gemini": ask_in_gemini,
}


@pytest.mark.slow
@pytest.mark.parametrize(("caller", "target"), list(itertools.permutations(WRITABLE_APIS, 2)))
def test_an_sdk_runs_its_tool_loop_on_a_fallback_with_another_api(route, caller, target):
    proxy, _, b = route(model, target)
    assert AGENTS[caller](f"http://127.0.0.1:{proxy.port}/a") == ANSWER
    for request in b.seen:
        check_request(target, request.json)
        assert KEY not in f"{request.path} {request.headers}"
        assert OWN_KEY in str(request.headers)
    first, second = [step for step in proxy.run().steps if step.kind == "model"]
    assert (second.api, second.attempts[-1].api, second.error) == (caller, target, None)
    assert (second.usage.input_tokens, second.usage.output_tokens) == (100, 10)
    assert [step.tool.name for step in proxy.run().steps if step.tool] == ["get_weather"]
    assert first.cost_usd > 0


@pytest.mark.slow
@pytest.mark.parametrize("caller", WRITABLE_APIS)
@pytest.mark.parametrize("ending", ["error", "cut"])
def test_an_sdk_raises_for_a_stream_that_fails(route, caller, ending):
    target = "gemini" if caller == "openai-chat" else "openai-chat"
    opening = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]} | chunk(content="Hi")
    events = sse(opening, {"error": {"message": "it broke"}})[: 2 if ending == "error" else 1]
    proxy, _, _ = route(lambda request: (200, SSE, b"".join(events)), target)
    words = "spare said: it broke" if ending == "error" else "incomplete chunked read|Connection error"
    with pytest.raises(Exception, match=words):
        AGENTS[caller](f"http://127.0.0.1:{proxy.port}/a")


def test_the_step_lists_the_changes_and_has_the_price_of_the_model_that_answered(route):
    proxy, _, b = route(model)
    reply = proxy.post(MESSAGES, question(model="claude-opus-4-1", max_tokens=64000, top_k=5))
    step = proxy.step(reply)
    assert (reply.json["content"][0]["text"], step.model, step.cost_usd) == (
        ANSWER,
        "gpt-4o-mini",
        pytest.approx(21e-6),
    )
    assert [f"{change.kind} {change.what}" for change in step.attempts[-1].changes] == [
        "adapted anthropic is translated to openai-chat",
        "dropped top_k, which openai-chat does not have",
        "adapted the limit on output is lowered to 4,096 tokens, the most that the model allows",
    ]
    config = config_of(TWO, a={"url": "http://a"}, b={"url": b.url})
    assert json.loads(as_sent(proxy.entries.exchanges()[0], config).request.body) == b.seen[0].json


def test_the_first_words_arrive_before_the_last_and_a_client_that_leaves_closes_the_upstream(route):
    is_closed = threading.Event()

    def endless():
        try:
            while not is_closed.wait(0.01):
                yield from sse(chunk(content="Hi"))
        finally:
            is_closed.set()

    proxy, _, _ = route(lambda request: (200, SSE, endless()))
    connection = proxy.begin(MESSAGES, STREAM)
    response = connection.getresponse()
    assert any(b'"text":"Hi"' in line for line in response)
    response.close()
    connection.close()
    assert is_closed.wait(PATIENCE)
    assert proxy.only_call()[0].fault.kind == "abandoned"


@pytest.mark.slow
def test_a_stream_that_stays_open_after_its_terminal_event_still_ends(route):
    has_replied = threading.Event()

    def lingering():
        yield from sse(chunk(content="Hi"), chunk("stop"), "[DONE]")
        has_replied.wait(2 * PATIENCE)  # longer than the client waits

    proxy, _, _ = route(lambda request: (200, SSE, lingering()))
    reply = proxy.post(MESSAGES, STREAM)
    has_replied.set()
    assert reply.body.endswith(b'{"type":"message_stop"}\n\n')


def test_a_cut_stream_breaks_the_clients_stream_after_what_had_arrived(route):
    proxy, _, _ = route(lambda request: (200, SSE, sse(chunk(content="Hi"))[0]))
    with pytest.raises(http.client.IncompleteRead) as raised:
        proxy.post(MESSAGES, STREAM)
    assert b'"text":"Hi"' in raised.value.partial
    _, step = proxy.only_call()
    assert (step.error.kind, step.cost_usd) == ("stream_cut", None)


def test_a_compressed_stream_is_translated(route):
    def compressed():
        compressor = zlib.compressobj(wbits=31)
        for event in sse(chunk(content="Hi"), chunk("stop"), "[DONE]"):
            yield compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH)
        yield compressor.flush()

    proxy, _, _ = route(lambda request: (200, SSE | {"content-encoding": "gzip"}, compressed()))
    reply = proxy.post(MESSAGES, gzip.compress(json.dumps(STREAM).encode()), {"content-encoding": "gzip"})
    assert (reply.headers["content-encoding"], proxy.step(reply).text) == (None, "Hi")


@pytest.mark.parametrize(
    "answer",
    [
        failing(429, message="slow down"),
        lambda request: (429, JSON | {"content-encoding": "gzip"}, gzip.compress(b'{"error": "slow down"}')),
        lambda request: (200, SSE, sse({"error": {"message": "slow down", "code": 429}})[0]),
    ],
)
def test_an_error_comes_back_in_the_callers_shape(route, answer):
    proxy, _, _ = route(answer)
    reply = proxy.post(MESSAGES, STREAM)
    error = {"type": "rate_limit_error", "message": "playhead: spare said: slow down"}
    assert (reply.status, reply.headers["x-should-retry"]) == (429, "false")
    assert reply.json == {"type": "error", "error": error}


def test_a_chat_caller_sees_the_usage_only_if_it_asks(route):
    proxy, _, _ = route(model, "anthropic")
    reply = proxy.post(f"/a{CHAT}", question(stream=True))
    assert (b"usage" in reply.body, proxy.step(reply).usage.output_tokens) == (False, 10)
    assert b"usage" in proxy.post(f"/a{CHAT}", question(stream=True, stream_options={"include_usage": True})).body


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, question(n=2), "anthropic would lose the field n"),
        (CHAT, question(functions=[{"name": "f"}]), "the field functions"),
        (CHAT, question([{"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}]), "audio/wav"),
        ("/responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "the tool web_search"),
        ("/responses", {"input": "Hi", "previous_response_id": "resp_1"}, "its previous_response_id"),
    ],
)
def test_a_request_that_would_lose_something_rules_the_candidate_out(route, path, body, words):
    proxy, _, b = route(model, "anthropic")
    reply = proxy.post(f"/a{path}", body)
    reason = proxy.step(reply).route.candidates[1].reason
    assert (reply.status, b.seen, reason.partition(":")[0]) == (503, [], "translate")
    assert words in reason


@pytest.mark.parametrize(
    ("api", "body", "words"),
    [
        ("ollama-generate", question(tools=[tool("get_weather")]), "the tools"),
        ("ollama", question([{"type": "image_url", "image_url": {"url": "https://x.test/a.png"}}]), "an attachment"),
    ],
)
def test_ollama_is_ruled_out_if_it_would_lose_tools_or_an_attachment(route, api, body, words):
    proxy, _, b = route(model, api)
    reply = proxy.post(f"/a{CHAT}", body)
    assert (reply.status, b.seen) == (503, [])
    assert words in proxy.step(reply).route.candidates[1].reason


def test_a_call_never_falls_back_past_its_guardrail(route):
    proxy, _, b = route(model)
    path = "/a/model/anthropic.claude-haiku-4-5-20251001-v1:0/invoke"
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 50, "messages": question()["messages"]}
    guarded = proxy.post(path, body, {"x-amzn-bedrock-guardrailidentifier": "gr1"})
    assert b.seen == []
    assert "the header x-amzn-bedrock-guardrailidentifier" in proxy.step(guarded).route.candidates[1].reason
    assert proxy.post(path, body).status == 200


def test_tools_that_an_item_of_the_history_offers_are_translated(route):
    proxy, _, b = route(model)
    offer = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "get_weather"}]}
    reply = proxy.post("/a/responses", {"input": [offer, {"role": "user", "content": "Hi"}]})
    assert (len(b.seen[0].json["messages"]), reply.json["output"][0]["name"]) == (1, "get_weather")


def test_without_translate_the_refusal_suggests_it(route):
    proxy, _, b = route(model, settings=TWO.replace("translate = true", "").replace('"first", ', ""))
    reply = proxy.post(MESSAGES, STREAM)
    assert (reply.status, b.seen) == (400, [])
    assert "set translate = true on the route" in reply.json["error"]["message"]


def test_a_candidate_with_the_callers_api_gets_the_callers_bytes(route):
    proxy, a, _ = route(model, first=model)
    body = b'{ "model": "m-a", "max_tokens": 5, "x": 1e0, "messages": [{"role": "user", "content": "Hi"}]}'
    assert proxy.step(proxy.post(MESSAGES, body)).attempts[0].changes == ()
    assert a.seen[0].body == body


def test_the_upstream_that_the_caller_named_gets_its_key_in_the_header_of_its_own_api(proxy_with, upstream):
    a = upstream(model)
    proxy = proxy_with(TWO, a=(a, {"api": "openai-chat"}), b=a)
    assert proxy.post(MESSAGES, STREAM, {"x-api-key": KEY}).status == 200
    assert (a.seen[0].headers["authorization"], a.seen[0].headers["x-api-key"]) == (f"Bearer {KEY}", None)


def test_a_refused_field_is_dropped_and_remembered(route):
    refusal = failing(400, message="Unsupported parameter: 'temperature'")
    proxy, _, b = route(lambda request: (refusal if "temperature" in request.json else model)(request))
    replies = [proxy.post(MESSAGES, question(temperature=0.5)) for _ in range(2)]
    assert ([reply.status for reply in replies], len(b.seen)) == ([200, 200], 3)
    assert proxy.step(replies[1]).attempts[-1].changes[-1].what == "temperature, which the model refused"


def test_each_provider_gets_only_its_own_signatures_back(route):
    asked = {"functionCall": {"name": "get_weather", "args": {}}, "thoughtSignature": "SIGNED"}
    signed = candidate({"text": "Hm", "thought": True}, asked)
    down = failing(503)
    proxy, a, b = route(lambda request: (200, JSON, signed), "gemini", one_by_one(down, down, down, model))
    body = question(max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 1024})
    content = proxy.post(MESSAGES, body).json["content"]
    assert [block["type"] for block in content] == ["thinking", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": content[1]["id"], "content": "24"}
    body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]

    proxy.post(MESSAGES, body)
    assert b"SIGNED" in b.seen[1].body
    proxy.post(MESSAGES, json.dumps(body).replace(content[1]["id"], "toolu_of_another_caller").encode())
    assert (b"SIGNED" in b.seen[2].body, GEMINI_PLACEHOLDER in b.seen[2].text) == (False, True)
    step = proxy.step(proxy.post(MESSAGES, body))
    assert a.seen[3].json["messages"][1]["content"] == content[1:]
    assert [change.kind for change in step.attempts[0].changes] == ["dropped"]


def test_gemini_gets_its_placeholder_for_a_translated_call(route):
    proxy, a, _ = route(lambda request: (200, JSON, completion(calls=[call()])))
    path = "/a/v1beta/models/m:generateContent"
    contents = [{"role": "user", "parts": [{"text": "Hi"}]}]
    contents.append(proxy.post(path, {"contents": contents}).json["candidates"][0]["content"])
    proxy.post(path, {"contents": contents})
    assert a.seen[1].json["contents"][1]["parts"][0]["thoughtSignature"] == GEMINI_PLACEHOLDER


@pytest.mark.parametrize("style", ["previous_response_id", "item_reference", "items"])
def test_openai_is_never_sent_the_ids_of_a_translated_response(route, style):
    proxy, a, b = route(model, "anthropic")
    first = proxy.post("/a/responses", {"input": "Hi"}).json
    [item] = first["output"]
    follow_up = {
        "previous_response_id": {"previous_response_id": first["id"], "input": "More"},
        "item_reference": {"input": [{"type": "item_reference", "id": item["id"]}]},
        "items": {"input": [item]},
    }
    assert proxy.post("/a/responses", follow_up[style]).status == 200
    for sent in (a.seen[1], b.seen[1]):
        assert "Rome is" in sent.text
        assert first["id"].removeprefix("resp_") not in sent.text

    config = config_of(TWO, a={"url": a.url}, b={"url": b.url, "api": "anthropic"})
    assert preview_routes(config, [recording_of(*proxy.entries.exchanges())]).changed == 0


def test_the_preview_lists_what_a_translation_would_change(route):
    proxy, a, b = route(model, first=model)
    proxy.post(MESSAGES, question(max_tokens=5, top_k=5))
    wait_for(lambda: proxy.entries.exchanges()[0].response)
    config = config_of(TWO.replace('"first", ', ""), a={"url": a.url}, b={"url": b.url, "api": "openai-chat"})
    text = format_route_preview(preview_routes(config, [recording_of(*proxy.entries.exchanges())]))
    assert "spare (gpt-4o-mini on b, translated to openai-chat)" in text
    assert "dropped  top_k, which openai-chat does not have" in text


def test_a_limit_counts_the_cost_of_the_model_that_answered(route):
    proxy, _, _ = route(model, settings=TWO + "[limits]\nrun_cost_usd = 0.00003")
    statuses = [proxy.post(MESSAGES, STREAM, {"x-playhead-run": "one"}).status for _ in range(3)]
    assert statuses == [200, 200, 400]
