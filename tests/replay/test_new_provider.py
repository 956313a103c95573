"""A new API needs one module and one line in the registry. This file is that module, for a toy API.

A toy request is `{"model", "turns": [...], "skills": [{"name", "schema"}], "nonce"}`. A turn is `{"who", "say"}`, and
the bot's may also have `"use": {"skill", "with"}`. A response is a turn of the bot with `spent` and `done`. A stream
sends the same fields in several events.
"""

import json
import re
from typing import ClassVar

import pytest
from msgspec.structs import replace

from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, TextPart, Tool, ToolCallPart, ToolResultPart
from playhead.schemas.steps import Usage
from playhead.wire.neutral import ModelResponse, RequestChanges
from playhead.wire.providers.base import Provider
from playhead.wire.providers.registry import PROVIDERS, detect_api, get_translation
from playhead.wire.responses import parse_response
from playhead.wire.translation.base import Translation
from playhead.wire.translation.translator import Translator
from playhead.wire.values import as_dict, as_str, drop_nulls, without_keys
from support.builders import CHAT, exchange, steps_of
from support.http import JSON, fetch
from support.provider import question, says, sse
from support.sdk_types import check_request

ROLES = {"boss": "system", "me": "user", "bot": "assistant", "skill": "tool"}


def parse_turn(value):
    turn = as_dict(value)
    role = ROLES.get(turn.get("who"), "assistant")
    text = as_str(turn.get("say"))
    if role == "tool":
        return [Message(role, (ToolResultPart(None, text),))]
    parts = [TextPart(text)] if text else []
    if use := turn.get("use"):
        parts.append(ToolCallPart(None, use["skill"], use["with"]))
    return [Message(role, tuple(parts))]


def parse_skill(value):
    return [Tool(value["name"], parameters=value["schema"])] if value else []


def write_turn(message):
    who = next(who for who, role in ROLES.items() if role == message.role)
    turn = {"who": who, "say": message.text + "".join(result.text for result in message.results)}
    for call in message.calls:
        turn["use"] = {"skill": call.name, "with": call.arguments}
    return turn


class ToyTranslation(Translation):
    history_field = "turns"
    parameter_paths: ClassVar = {"max_tokens": "budget"}

    def take_options(self, request, body):
        body.pop("nonce", None)
        return request

    def write_request(self, request, changes):
        skills = [{"name": tool.name, "schema": tool.parameters} for tool in request.tools]
        return drop_nulls(turns=self.write_items(request.messages, changes), skills=skills or None)

    def write_items(self, messages, changes):
        return [write_turn(message) for message in messages]

    def write_response(self, outgoing):
        usage = outgoing.response.usage
        spent = [usage.input_tokens, usage.output_tokens]
        return write_turn(outgoing.response.message) | {"spent": spent, "done": True}

    def write_events(self, outgoing):
        yield self.write_response(outgoing)


class ToyProvider(Provider):
    name = "toy"
    path_suffixes = ("/talk",)
    key_header = "x-toy-key"
    prompt_fields: ClassVar = {"turns": parse_turn, "skills": parse_skill}
    output_field = "say"
    terminal_pattern = re.compile(rb'"done"')
    translation_class = ToyTranslation

    def without_volatile_fields(self, body):
        return without_keys(body, "nonce")

    def parse_response(self, document):
        [message] = parse_turn(document)
        return ModelResponse(message=message, usage=Usage(*document.get("spent", ())), complete="done" in document)

    def parse_stream(self, events):
        document = {}
        for event in events:
            document |= event | {"say": document.get("say", "") + event.get("say", "")}
        return self.parse_response(document)

    def has_output(self, event):
        return "say" in event or "use" in event


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(PROVIDERS, "toy", ToyProvider())


CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
USE = {"skill": "look", "with": {"city": "Rome"}}
REQUEST = {"model": "m", "turns": [{"who": "me", "say": "Weather?"}], "skills": [{"name": "look", "schema": CITY}]}
RESPONSE = {"say": "Let me look.", "use": USE, "spent": [12, 5], "done": True}
STREAM = b"".join(sse({"say": "Let me "}, {"say": "look."}, {"use": USE}, {"spent": [12, 5], "done": True}))
ANSWER = {"say": "Sunny.", "spent": [20, 2], "done": True}
FOLLOW_UP = REQUEST | {
    "turns": [*REQUEST["turns"], {"who": "bot", "say": "Let me look.", "use": USE}, {"who": "skill", "say": "24C"}]
}


def test_its_calls_are_recognised_on_any_prefix():
    assert detect_api(Request("POST", "/v9/talk?x=1")) == "toy"


@pytest.mark.parametrize("response", [RESPONSE, STREAM], ids=["plain", "streamed"])
def test_its_calls_are_read_into_linked_steps(response):
    first, second = steps_of(exchange(REQUEST, response, path="/talk"), exchange(FOLLOW_UP, ANSWER, path="/talk"))
    assert (first.kind, first.api, first.error) == ("model", "toy", None)
    assert (first.task, first.text) == ("Weather?", "Let me look.")
    assert [(call.name, call.arguments) for call in first.tool_calls] == [("look", {"city": "Rome"})]
    assert first.usage == Usage(12, 5)
    assert first.streamed == (response is STREAM)
    assert second.parent == first.id


def test_a_replay_matches_its_calls_in_spite_of_a_volatile_field(bench):
    server = bench.serve(lambda request: (200, JSON, ANSWER))
    with bench.agent() as recorded:
        fetch(recorded.port, "POST", "/up/talk", REQUEST | {"nonce": 1}, JSON)
    with bench.agent(recorded.recording) as replayed:
        response = fetch(replayed.port, "POST", "/up/talk", REQUEST | {"nonce": 2}, JSON)
    assert response.json == ANSWER
    assert replayed.report.verdict == "same"
    assert len(server.seen) == 1


def test_its_requests_are_translated_to_another_api_and_back():
    request = without_keys(FOLLOW_UP, "model") | {"budget": 99}
    changes = RequestChanges()
    translated = Translator().translate_request("toy", "anthropic", request, False, changes).body
    check_request("anthropic", translated | {"model": "m"})
    assert Translator().translate_request("anthropic", "toy", translated, False, changes).body == request
    assert list(changes) == []


@pytest.mark.parametrize("framing", ["json", "sse"])
def test_a_response_is_written_in_it(framing):
    translator = Translator()
    original = translator.translate_request("toy", "anthropic", REQUEST, False, RequestChanges()).original
    response = parse_response("toy", json.dumps(RESPONSE).encode())
    outgoing = translator.translate_response(response, original, "id", 0, RequestChanges())
    written = get_translation("toy").encode_response(outgoing, framing)
    assert parse_response("toy", written) == replace(response, streamed=framing == "sse")


def test_a_replay_sends_another_apis_call_to_a_toy_model(bench):
    bench.serve(says("Sunny."), "openai")
    with bench.agent() as recorded:
        fetch(recorded.port, "POST", f"/openai{CHAT}", question("Weather?"), JSON)

    toy = bench.serve(lambda request: (200, JSON, ANSWER))
    bench.configure('upstreams.up = { api = "toy", api_key_env = "TOY_KEY" }')
    bench.env["TOY_KEY"] = "the-toy-key"
    with bench.agent(recorded.recording, model="up/m") as replayed:
        response = fetch(replayed.port, "POST", f"/openai{CHAT}", question("Weather?"), JSON)

    [sent] = toy.seen
    assert (sent.path, sent.headers["x-toy-key"]) == ("/talk", "the-toy-key")
    assert sent.json == {"model": "m", "turns": REQUEST["turns"]}
    assert response.json["choices"][0]["message"]["content"] == "Sunny."
