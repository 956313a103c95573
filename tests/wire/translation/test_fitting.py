"""Fitting a request to what its model is known to accept, or has said that it refuses."""

import json

import pytest

from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.edits import find_allowed_limit, find_refused_field
from playhead.wire.translation.translator import Translator
from support.provider import call
from support.replies import user
from support.stories import CITY, tool


def test_a_long_call_id_and_the_old_name_of_the_limit_are_adapted_for_gpt_5():
    long_id = "c" * 41
    messages = [{"role": "assistant", "tool_calls": [call(id=long_id)]}, {"role": "tool", "tool_call_id": long_id}]
    changes = RequestChanges()
    body = get_translation("openai-chat").fit_request({"messages": messages, "max_tokens": 9}, "gpt-5", (), changes)
    turn, result = body.pop("messages")
    assert len(result["tool_call_id"]) == 29
    assert turn["tool_calls"][0]["id"] == result["tool_call_id"]
    assert body == {"max_completion_tokens": 9}
    assert len(list(changes)) == 2


def test_anthropic_gets_a_limit_and_the_temperature_that_its_version_allows():
    changes = RequestChanges()

    def fit(body, version):
        return get_translation("anthropic").fit_request(body, "m", (("anthropic-version", version),), changes)

    assert fit({"temperature": 0}, "2026-10-21") == {"max_tokens": 8192}
    assert fit({"temperature": 2}, "2023-06-01")["temperature"] == 1
    assert len(list(changes)) == 3


def translate_and_fit(api, model):
    """Send a chat request that has repeated call ids, rich schemas and a blank stop sequence."""
    turn = [
        {"role": "assistant", "tool_calls": [call(id="call_0")]},
        {"role": "tool", "tool_call_id": "call_0", "content": "x"},
    ]
    schema = {"type": "object", "properties": {"a": {"type": "array", "minItems": 3, "items": {"oneOf": [CITY]}}}}
    body = {
        "messages": [user("Hi"), *turn, *turn],
        "tools": [tool("get_weather", {"anyOf": [CITY]})],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "stop": "\n",
    }
    translated = Translator().translate_request("openai-chat", api, body, False, RequestChanges()).body
    return get_translation(api).fit_request(translated, model, (), RequestChanges())


def test_what_only_anthropic_refuses_is_adapted_for_it():
    body = translate_and_fit("anthropic", "claude")
    [first_call], [first_result], [second_call], [second_result] = (item["content"] for item in body["messages"][1:])
    assert first_call["id"] == first_result["tool_use_id"] != second_call["id"] == second_result["tool_use_id"]
    assert [word for word in ("stop_sequences", "minItems", "oneOf") if word in json.dumps(body)] == []
    assert body["tools"][0]["input_schema"] == CITY


def test_only_gemini_3_gets_json_mode_beside_tools():
    assert "responseMimeType" not in json.dumps(translate_and_fit("gemini", "gemini-2.5-flash"))
    assert "responseMimeType" in json.dumps(translate_and_fit("gemini", "gemini-3-pro"))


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
    assert find_refused_field({"max_tokens": 9, "temperature": 0, "stop": ["x"]}, message) == field


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ("max_tokens is too large: 64000. This model supports at most 16384 completion tokens", 16384),
        ("max_tokens: 64000 > 8192, which is the maximum for claude-3-5-haiku-20241022", 8192),
        ("The context has 4096 tokens, and max_tokens with the prompt is over that", None),
    ],
)
def test_the_allowed_output_limit_is_read_from_an_error(message, limit):
    assert find_allowed_limit({"max_tokens": 64000}, message) == limit
