"""Requests and replies in another API, as the providers' own SDKs read them."""

import itertools
import json

import pytest
from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.runs import Usage
from playhead.wire.neutral import Finish, ModelRequest, ModelResponse, RequestChanges
from playhead.wire.providers.gemini_translation import from_gemini_schema, to_gemini_schema
from playhead.wire.responses import parse_response
from playhead.wire.translation import edits, fitting
from playhead.wire.translation import fitting as refusals
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.translation.edits import find_authorship_marks, strip_foreign_output
from playhead.wire.translation.history import GEMINI_PLACEHOLDER
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import Translator, parse_request
from playhead.wire.translation.writers import WRITERS, write_reply
from support.provider import call
from support.sdk_types import check_request, read_by_sdk
from support.stories import CITY, tool

ROME, PNG = {"city": "Rome"}, "iVBO+w/K"
URL = f"data:image/png;base64,{PNG}"
ASKED = {
    "openai-chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Here?"}, {"type": "image_url", "image_url": {"url": URL}}],
            },
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call("look", id="c1")]},
            {"role": "tool", "tool_call_id": "c1", "content": '{"output":"24C"}'},
        ],
        "tools": [tool("look")],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": CITY}},
        "max_completion_tokens": 99,
    },
    "openai-responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "Here?"}, {"type": "input_image", "image_url": URL}],
            },
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"},
            {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "look", "arguments": json.dumps(ROME)},
            {"type": "function_call_output", "call_id": "c1", "output": '{"output":"24C"}'},
        ],
        "tools": [{"type": "function", "name": "look", "parameters": CITY}],
        "tool_choice": {"type": "function", "name": "look"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": CITY}},
        "max_output_tokens": 99,
    },
    "anthropic": {
        "system": "Be brief.",
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Here?"},
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "SIGNED"},
                    {"type": "tool_use", "id": "c1", "name": "look", "input": ROME},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"output":"24C"}'}]},
        ],
        "tools": [{"name": "look", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "look"},
        "output_config": {"format": {"type": "json_schema", "schema": CITY}},
        "max_tokens": 99,
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {
                "role": "user",
                "parts": [{"text": "Here?"}, {"inline_data": {"mime_type": "image/png", "data": "iVBO-w_K"}}],
            },
            {
                "role": "model",
                "parts": [{"functionCall": {"name": "look", "args": ROME}, "thoughtSignature": "SIGNED"}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": {"output": "24C"}}}]},
        ],
        "tools": [
            {
                "functionDeclarations": [
                    {"name": "look", "parameters": {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}}
                ]
            }
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]}},
        "generationConfig": {
            "max_output_tokens": 99,
            "responseMimeType": "application/json",
            "responseJsonSchema": CITY,
        },
    },
}
SAID = Message(
    "assistant", (ThinkingPart("Hm", "OWN+"), TextPart("Looking. ☀"), ToolCallPart(None, "look", ROME, "OWN+"))
)
REPLY = ModelResponse("r", "m", SAID, "STOP", usage=Usage(100, 30, 40, None, 20))


def listed(changes):
    return "\n".join(f"{change.kind} {change.what}" for change in changes)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WRITERS, 2)))
def test_a_request_says_the_same_in_any_other_api(source, target):
    body = Translator().request(source, target, ASKED[source] | {"odd": 1}, False, changes := RequestChanges()).body
    body = strip_foreign_output(target, body, "m", set(), changes)
    check_request(target, body if target == "gemini" else body | {"model": "m"})
    ask = parse_request(target, body, RequestChanges())
    system, user, asking, telling = ask.messages
    assert (system.text, user.parts) == ("Be brief.", (TextPart("Here?"), MediaPart("image/png", data=PNG)))
    assert [(one.name, one.arguments) for one in asking.calls] == [("look", ROME)]
    assert [(one.call_id, one.text) for one in telling.results] == [(asking.calls[0].id, '{"output":"24C"}')]
    assert ([(one.name, one.parameters) for one in ask.tools], ask.forced_tool) == ([("look", CITY)], "look")
    assert (ask.json_format.schema["properties"], ask.parameters) == (CITY["properties"], {"max_tokens": 99})
    assert ("SIGNED" in json.dumps(body), GEMINI_PLACEHOLDER in json.dumps(body)) == (False, target == "gemini")
    assert "dropped the field odd" in listed(changes)
    assert "of another model" in listed(changes)


@pytest.mark.parametrize("framing", ["json", "sse"])
@pytest.mark.parametrize("api", WRITERS)
def test_a_reply_is_read_by_each_sdk_and_by_playhead(api, framing):
    body = write_reply(api, Translator().answer(REPLY, ModelRequest(), "id", 1, RequestChanges()), framing)
    assert read_by_sdk(api, body, framing == "sse") == ("Looking. ☀", [("look", ROME)], (100, 30))
    read = parse_response(api, body)
    assert (read.complete, read.error, read.usage.cached_tokens, read.message.parts[0].text) == (True, None, 40, "Hm")
    assert b"OWN" not in body


@pytest.mark.parametrize("api", WRITERS)
def test_unknown_usage_stays_unknown_and_a_cut_off_reply_cut_off(api):
    reply = replace(REPLY, usage=Usage(), finish_reason="length")
    read = parse_response(
        api, write_reply(api, Translator().answer(reply, ModelRequest(), "id", 1, RequestChanges()), "sse")
    )
    assert (read.usage.input_tokens, read.usage.output_tokens, read.finish) == (None, None, Finish.TRUNCATED)


@pytest.mark.parametrize("target", ["anthropic", "gemini"])
def test_a_model_gets_its_own_signatures_back_through_an_api_that_has_none(target):
    translator, changes = Translator(), RequestChanges()
    reply = json.loads(write_reply("openai-chat", translator.answer(REPLY, ModelRequest(), "id", 1, changes), "json"))
    said = reply["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "24C"}
    body = translator.request(
        "openai-chat", target, {"messages": [{"role": "user", "content": "Hi"}, said, result]}, False, changes
    ).body
    assert "OWN+" in json.dumps(strip_foreign_output(target, body, "m", find_authorship_marks(SAID), changes))
    assert listed(changes) == ""


@pytest.mark.parametrize("api", WRITERS)
def test_within_one_api_only_another_models_thinking_goes(api):
    body = strip_foreign_output(api, ASKED[api], "m", set(), RequestChanges())
    assert [word for word in ("SIGNED", "Hm", "fc_1", "Here?") if word in json.dumps(body)] == ["Here?"]
    assert strip_foreign_output(api, ASKED[api], "m", {"SIGNED", "c1"}, RequestChanges()) == ASKED[api]


def test_tools_that_another_api_cannot_name_or_call_come_back_as_they_were():
    tools = [{"type": "custom", "name": "fs.patch"}, {"type": "web_search"}]
    translator, changes = Translator(), RequestChanges()
    asked = translator.request("openai-responses", "anthropic", {"input": "Hi", "tools": tools}, False, changes)
    [offered] = asked.body["tools"]
    said = Message("assistant", (ToolCallPart("toolu_0123", offered["name"], {"input": "*** patch"}),))
    reply = write_reply(
        "openai-responses", translator.answer(ModelResponse(message=said), asked.ask, "id", 1, changes), "json"
    )
    [item] = json.loads(reply)["output"]
    assert ("." in offered["name"], item["type"], item["name"], item["input"]) == (
        False,
        "custom_tool_call",
        "fs.patch",
        "*** patch",
    )
    assert "dropped the tool web_search" in listed(changes)


def test_a_schema_is_written_in_geminis_subset():
    point = {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}]}
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    properties = {
        "at": point,
        "const": {"const": "a"},
        "n": {"type": ["integer", "null"]},
        "node": {"$ref": "#/$defs/node"},
    }
    written = to_gemini_schema(
        {"type": "object", "properties": properties, "$defs": {"node": node}}, changes := RequestChanges()
    )
    assert written["properties"] == {
        "at": {"type": "ARRAY", "items": {"type": "NUMBER"}},
        "const": {"type": "STRING", "enum": ["a"]},
        "n": {"type": "INTEGER", "nullable": True},
        "node": {"type": "OBJECT", "properties": {"next": {"type": "OBJECT"}}},
    }
    assert "prefixItems" in listed(changes)
    assert from_gemini_schema(written)["properties"]["n"] == {"type": ["integer", "null"]}


def test_a_request_is_fitted_to_what_its_model_takes():
    long = "c" * 41
    messages = [{"role": "assistant", "tool_calls": [call(id=long)]}, {"role": "tool", "tool_call_id": long}]
    body = fitting.fitted(
        "openai-chat", {"messages": messages, "max_tokens": 9}, "gpt-5", "", changes := RequestChanges()
    )
    asking, telling = body.pop("messages")
    assert (len(telling["tool_call_id"]), body) == (29, {"max_completion_tokens": 9})
    assert asking["tool_calls"][0]["id"] == telling["tool_call_id"]
    assert fitting.fitted("anthropic", {"temperature": 0}, "m", "2026-10-21", changes) == {"max_tokens": 8192}
    assert fitting.fitted("anthropic", {"temperature": 2}, "m", "2023-06-01", changes)["temperature"] == 1
    assert len(list(changes)) == 5


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.", "max_tokens"),
        ("temperature: Extra inputs are not permitted", "temperature"),
        ("Unknown model; stop and check its name", None),
        ("max_tokens is too large", None),
    ],
)
def test_only_a_field_that_an_error_refuses_is_given_up(message, field):
    assert refusals.refused_in({"max_tokens": 9, "temperature": 0, "stop": ["x"]}, message) == field


def test_kept_history_is_rebuilt_or_refused():
    kept, answer = (
        HistoryCache(),
        Translator().answer(REPLY, ModelRequest(wants_thinking=False), "1", 1, RequestChanges()),
    )
    first = {
        "system": "Be brief.",
        "tools": [],
        "messages": [{"role": "user", "content": "Hi"}],
        "thread": {"type": "create"},
    }
    kept.learn("anthropic", json.dumps(first).encode(), write_reply("anthropic", answer, "sse"))
    kept.learn("openai-responses", b'{"input": "Hi"}', write_reply("openai-responses", answer, "sse"))
    more = [{"role": "user", "content": "More"}]

    body = kept.rebuilt("anthropic", {"messages": more, "thread": {"previous_message_id": "msg_1"}}, RequestChanges())
    assert (body.keys(), [one["role"] for one in body["messages"]]) == (
        {"system", "tools", "messages"},
        ["user", "assistant", "user"],
    )
    body = kept.rebuilt("openai-responses", {"input": more, "previous_response_id": "resp_1"}, RequestChanges())
    assert [one.get("content") or one["name"] for one in body["input"]] == ["Hi", "Looking. ☀", "look", "More"]
    named = {"input": [{"type": "item_reference", "id": "msg_1_0"}]}
    assert kept.rebuilt("openai-responses", named, RequestChanges())["input"][0]["content"] == "Looking. ☀"
    with pytest.raises(UnknownHistoryError, match="resp_0"):
        kept.rebuilt("openai-responses", {"previous_response_id": "resp_0"}, RequestChanges())


@pytest.mark.parametrize("api", WRITERS)
def test_edits_change_the_words_and_no_attachment(api):
    body = edits.replace_text(
        edits.replace_text(with_system(api, ASKED[api], "Be kind."), "Here", "There"), "iVBO", "x"
    )
    system, user, *_ = parse_request(api, body, RequestChanges()).messages
    assert (system.text, user.text, user.parts[1].data[:4]) == ("Be kind.", "There?", "iVBO")


def test_what_only_one_provider_refuses_is_adapted_for_it():
    turn = [
        {"role": "assistant", "tool_calls": [call(id="call_0")]},
        {"role": "tool", "tool_call_id": "call_0", "content": "x"},
    ]
    schema = {"type": "object", "properties": {"a": {"type": "array", "minItems": 3, "items": {"oneOf": [CITY]}}}}
    body = {
        "messages": [{"role": "user", "content": "Hi"}, *turn, *turn],
        "tools": [tool("get_weather", {"anyOf": [CITY]})],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "stop": "\n",
    }

    def sent(api, model):
        written = Translator().request("openai-chat", api, body, False, changes := RequestChanges()).body
        return fitting.fitted(api, written, model, "", changes)

    anthropic = sent("anthropic", "claude")
    ids = [block.get("id") or block["tool_use_id"] for one in anthropic["messages"][1:] for block in one["content"]]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert [word for word in ("stop_sequences", "minItems", "oneOf") if word in json.dumps(anthropic)] == []
    assert anthropic["tools"][0]["input_schema"] == CITY
    assert ["responseMimeType" in json.dumps(sent("gemini", one)) for one in ("gemini-2.5-flash", "gemini-3-pro")] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ("max_tokens is too large: 64000. This model supports at most 16384 completion tokens", 16384),
        ("max_tokens: 64000 > 8192, which is the maximum for claude-3-5-haiku-20241022", 8192),
        ("The context has 4096 tokens, and max_tokens with the prompt is over that", None),
    ],
)
def test_a_limit_that_an_error_names_is_taken(message, limit):
    assert refusals.limit_named_in({"max_tokens": 64000}, message) == limit
