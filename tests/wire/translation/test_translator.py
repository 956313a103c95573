"""Translating requests and responses between APIs, as judged by the providers' own SDKs."""

import itertools
import json

import pytest
from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, TextPart, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.neutral import Finish, ModelRequest, ModelResponse, RequestChanges
from playhead.wire.providers.registry import get_translation
from playhead.wire.responses import parse_response
from playhead.wire.translation.edits import find_authorship_marks, strip_foreign_output
from playhead.wire.translation.history import GEMINI_PLACEHOLDER
from playhead.wire.translation.translator import Translator, parse_request
from support.api_requests import OUTPUT, PNG, REQUESTS, RESPONSE, ROME, WRITABLE_APIS, format_changes, write_response
from support.replies import user
from support.sdk_types import check_request, read_by_sdk
from support.stories import CITY


def calling(call):
    return ModelResponse(model="m", message=Message("assistant", (call,)))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WRITABLE_APIS, 2)))
def test_a_request_means_the_same_in_every_other_api(source, target):
    changes = RequestChanges()
    body = Translator().translate_request(source, target, REQUESTS[source] | {"odd": 1}, False, changes).body
    body = strip_foreign_output(target, body, "m", set(), changes)
    check_request(target, body if target == "gemini" else body | {"model": "m"})

    request = parse_request(target, body, RequestChanges())
    system, question, turn, results = request.messages
    assert system.text == "Be brief."
    assert question.parts == (TextPart("Here?"), MediaPart("image/png", data=PNG))
    assert [(call.name, call.arguments) for call in turn.calls] == [("look", ROME)]
    assert [(result.call_id, result.text) for result in results.results] == [(turn.calls[0].id, '{"output":"24C"}')]
    assert [(tool.name, tool.parameters) for tool in request.tools] == [("look", CITY)]
    assert request.forced_tool == "look"
    assert request.json_format.schema["properties"] == CITY["properties"]
    assert request.parameters == {"max_tokens": 99}

    assert "SIGNED" not in json.dumps(body)
    assert (GEMINI_PLACEHOLDER in json.dumps(body)) == (target == "gemini")
    assert "dropped the field odd" in format_changes(changes)
    assert "of another model" in format_changes(changes)


@pytest.mark.parametrize("framing", ["json", "sse"])
@pytest.mark.parametrize("api", WRITABLE_APIS)
def test_a_written_response_is_read_by_its_sdk_and_by_playhead(api, framing):
    body = write_response(api, RESPONSE, framing)
    assert read_by_sdk(api, body, framing == "sse") == ("Looking. ☀", [("look", ROME)], (100, 30))
    parsed = parse_response(api, body)
    assert (parsed.complete, parsed.error) == (True, None)
    assert parsed.usage.cached_tokens == 40
    assert parsed.message.parts[0].text == "Hm"
    assert b"OWN" not in body


@pytest.mark.parametrize("api", WRITABLE_APIS)
def test_unknown_usage_and_truncation_survive_translation(api):
    response = replace(RESPONSE, usage=Usage(), finish_reason="length")
    parsed = parse_response(api, write_response(api, response, "sse"))
    assert (parsed.usage.input_tokens, parsed.usage.output_tokens) == (None, None)
    assert parsed.finish is Finish.TRUNCATED


@pytest.mark.parametrize("framing", ["json", "sse"])
@pytest.mark.parametrize("api", WRITABLE_APIS)
@pytest.mark.parametrize(
    ("reason", "finish"),
    [("UNEXPECTED_TOOL_CALL", Finish.FAILED), ("server_timeout", Finish.TRUNCATED), ("JAILBREAK", Finish.FILTERED)],
)
def test_a_bad_ending_survives_translation(api, framing, reason, finish):
    response = replace(calling(ToolCallPart(None, "look", {})), finish_reason=reason)
    assert parse_response(api, write_response(api, response, framing)).finish is finish


@pytest.mark.parametrize("target", ["anthropic", "gemini"])
def test_a_model_gets_its_own_signatures_back_through_an_api_that_has_none(target):
    translator = Translator()
    changes = RequestChanges()
    outgoing = translator.translate_response(RESPONSE, ModelRequest(), "id", 1, changes)
    turn = get_translation("openai-chat").write_response(outgoing)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "24C"}

    next_request = {"messages": [user("Hi"), turn, result]}
    body = translator.translate_request("openai-chat", target, next_request, False, changes).body
    assert "OWN+" in json.dumps(strip_foreign_output(target, body, "m", find_authorship_marks(OUTPUT), changes))
    assert list(changes) == []


def test_a_text_tool_with_an_unusual_name_comes_back_as_it_was():
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "fs.patch"}, {"type": "web_search"}]}
    translator = Translator()
    changes = RequestChanges()
    translated = translator.translate_request("openai-responses", "anthropic", body, False, changes)
    [offered] = translated.body["tools"]
    assert "." not in offered["name"]
    assert "dropped the tool web_search" in format_changes(changes)

    response = calling(ToolCallPart("toolu_0123", offered["name"], {"input": "*** patch"}))
    [item] = json.loads(write_response("openai-responses", response, "json", translated.original, translator))["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "fs.patch", "*** patch")


@pytest.mark.parametrize(
    ("namespaces", "flat_names"), [(["diary"], ["look"]), (["mail", "diary"], ["mail__look", "diary__look"])]
)
def test_a_tool_gets_its_namespace_back(namespaces, flat_names):
    look = {"type": "function", "name": "look"}
    call = {"type": "function_call", "call_id": "c1", "namespace": "diary", "name": "look", "arguments": "{}"}
    body = {
        "tools": [{"type": "namespace", "name": name, "tools": [look]} for name in namespaces],
        "input": [user("Hi"), call, {"type": "function_call_output", "call_id": "c1", "output": "ok"}],
    }
    translator = Translator()
    translated = translator.translate_request("openai-responses", "openai-chat", body, False, RequestChanges())
    assert [tool["function"]["name"] for tool in translated.body["tools"]] == flat_names
    assert translated.body["messages"][1]["tool_calls"][0]["function"]["name"] == flat_names[-1]

    response = calling(ToolCallPart("c2", flat_names[-1], {}))
    [item] = json.loads(write_response("openai-responses", response, "json", translated.original, translator))["output"]
    assert (item["namespace"], item["name"]) == ("diary", "look")


def test_a_compaction_is_sent_as_its_summary():
    blocks = [{"type": "compaction", "content": "A move with a piano."}, {"type": "text", "text": "Fine."}]
    body = {
        "system": "Be brief.",
        "messages": [user("Long ago"), {"role": "assistant", "content": blocks}, user("Size?")],
    }
    sent = Translator().translate_request("anthropic", "openai-chat", body, False, RequestChanges()).body
    last_lines = [message["content"].splitlines()[-1] for message in sent["messages"]]
    assert last_lines == ["Be brief.", "A move with a piano.", "Fine.", "Size?"]
