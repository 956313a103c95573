"""Parsing responses, including those of servers that bend their API."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.formats.pieces import split_body
from playhead.schemas.exchange import Fault, Request
from playhead.schemas.messages import RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.providers.registry import PROVIDERS
from playhead.wire.requests import PromptReader
from playhead.wire.responses import first_token_offset, parse_response
from support.provider import chunk, completion, sse


def parse_streamed(api, *events):
    return parse_response(api, b"".join(sse(*events)))


def parse_plain(api, document):
    return parse_response(api, json.dumps(document).encode())


def fragment(arguments, name=None, **identity):
    function = {"arguments": arguments}
    if name:
        function["name"] = name
    return chunk(tool_calls=[identity | {"function": function}])


TWO_CALLS = {
    "same id": [fragment('{"x":1}', "a", index=0, id="1"), fragment('{"y":2}', "b", index=0, id="1")],
    "same id, own index": [fragment('{"x":1}', "a", index=0, id="0"), fragment('{"y":2}', "b", index=1, id="0")],
    "id before name": [
        fragment('{"x":1}', "a", index=0, id="1"),
        fragment("", index=0, id="2"),
        fragment('{"y":2}', "b", index=0),
    ],
    "alternating": [
        fragment('{"x"', "a", index=0, id="1"),
        fragment("{", "b", index=1, id="2"),
        fragment(":1}", index=0),
        fragment('"y":2}', index=1),
    ],
    "both index 0": [
        fragment('{"x"', "a", index=0, id="1"),
        fragment(":1}", index=0),
        fragment("{", "b", index=0, id="2"),
        fragment('"y":2}', index=0),
    ],
    "both index 0, alternating": [
        fragment('{"x"', "a", index=0, id="1"),
        fragment("{", "b", index=0, id="2"),
        fragment(":1}", index=0, id="1"),
        fragment('"y":2}', index=0, id="2"),
    ],
    "no index": [fragment('{"x"', "a", id="1"), fragment(":1}"), fragment("{", "b", id="2"), fragment('"y":2}', id="")],
    "no index and no id": [fragment('{"x":1}', "a"), fragment('{"y":2}', "b")],
    "repeated name": [
        fragment('{"x"', "a", index=0, id="1"),
        fragment(":1}", "a", index=0, id="1"),
        fragment('{"y":2}', "b", index=1, id="2"),
    ],
}


@pytest.mark.parametrize("fragments", TWO_CALLS.values(), ids=TWO_CALLS)
def test_the_fragments_of_two_calls_are_told_apart(fragments):
    calls = parse_streamed("openai-chat", *fragments, "[DONE]").message.calls
    assert [(call.name, call.arguments) for call in calls] == [("a", {"x": 1}), ("b", {"y": 2})]


def test_the_fields_that_other_providers_add_to_chat_are_read():
    usage = {"prompt_tokens": 5, "completion_tokens": 9, "prompt_cache_hit_tokens": 8}
    usage["completion_tokens_details"] = {"thinking_tokens": 4}
    response = parse_streamed(
        "openai-chat",
        chunk(reasoning_content="Hm", function_call={"name": "", "arguments": ""}),
        chunk(reasoning="m.", content=[{"type": "text", "text": "Hi"}]),
        chunk(refusal="No"),
        chunk(function_call={"name": "old", "arguments": "{"}),
        chunk(function_call={"arguments": "}"}),
        chunk("function_call") | {"x_groq": {"usage": usage}},
    )
    assert response.message.parts == (
        ThinkingPart("Hmm."),
        TextPart("Hi"),
        RefusalPart("No"),
        ToolCallPart(None, "old", {}),
    )
    assert response.usage == Usage(5, 9, cached_tokens=8, reasoning_tokens=4)
    assert response.complete


def test_an_empty_legacy_call_is_no_call_and_bad_arguments_stay_text():
    document = completion(calls=[{"id": "1", "function": {"name": "a", "arguments": '{"x": '}}])
    document["choices"][0]["message"]["function_call"] = {"name": "", "arguments": ""}
    assert parse_plain("openai-chat", document).message.calls == [ToolCallPart("1", "a", '{"x": ')]


def test_only_the_first_choice_is_read():
    other = chunk(content="two")
    other["choices"][0]["index"] = 1
    assert parse_streamed("openai-chat", other, chunk(content="one"), other, "[DONE]").message.text == "one"


def test_events_with_no_blank_line_between_them_are_read():
    response = parse_response(
        "openai-chat", b"".join(sse(chunk(content="a"), chunk(content="b"), "[DONE]")).replace(b"\n\n", b"\n")
    )
    assert (response.message.text, response.complete) == ("ab", True)


ANTHROPIC_START = {
    "type": "message_start",
    "message": {
        "usage": {
            "input_tokens": 3,
            "cache_read_input_tokens": 50,
            "cache_creation_input_tokens": 7,
            "output_tokens": 1,
        }
    },
}


def test_anthropics_last_usage_wins_and_input_includes_the_cache():
    response = parse_streamed(
        "anthropic",
        ANTHROPIC_START,
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "sig"}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "server_tool_use", "name": "search"}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 15, "input_tokens": None},
        },
        {"type": "message_stop"},
    )
    assert response.usage == Usage(60, 15, cached_tokens=50, cache_write_tokens=7)
    assert (response.message.parts[0], response.message.calls) == (ThinkingPart("Hm", "sig"), [])


def test_a_cut_anthropic_stream_has_unknown_output():
    response = parse_streamed("anthropic", ANTHROPIC_START)
    assert (response.complete, response.usage.input_tokens, response.usage.output_tokens) == (False, 60, None)


def gemini_chunk(part, **candidate):
    return {"candidates": [{"content": {"parts": [part]}, **candidate}]}


def test_geminis_thoughts_count_as_output_in_either_framing():
    usage = {"usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 20, "thoughtsTokenCount": 100}}
    chunks = [gemini_chunk({"text": "Hm", "thought": True}), gemini_chunk({"text": "罗"})]
    chunks.append(gemini_chunk({"text": "马"}, finishReason=1) | usage)
    response = parse_plain("gemini", chunks)
    assert response == parse_streamed("gemini", *chunks)
    assert (response.message.parts, response.finish_reason) == ((ThinkingPart("Hm"), TextPart("罗马")), "STOP")
    assert response.usage == Usage(7, 120, reasoning_tokens=100)

    cut_short = parse_response("gemini", json.dumps(chunks).encode()[:-30])
    assert (cut_short.message.text, cut_short.complete) == ("罗", False)


def test_a_prompt_that_gemini_blocked_is_a_complete_response():
    response = parse_streamed("gemini", {"promptFeedback": {"blockReason": "SAFETY"}})
    assert (response.finish_reason, response.complete, response.error) == ("SAFETY", True, None)


def test_a_cut_responses_stream_keeps_its_partial_output():
    response = parse_streamed(
        "openai-responses",
        {"type": "response.created", "response": {"id": "r1", "status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "message", "role": "assistant"}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "Half"},
        {"type": "response.output_item.added", "output_index": 1, "item": {"type": "function_call", "name": "f"}},
        {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": '{"a'},
    )
    assert (response.message.parts, response.complete) == ((TextPart("Half"), ToolCallPart(None, "f", '{"a')), False)


def test_only_calls_that_the_client_runs_are_tool_calls():
    output = [
        {"type": "web_search_call", "id": "w"},
        {"type": "custom_tool_call", "call_id": "1", "name": "sql", "input": "SELECT 1"},
        {"type": "local_shell_call", "call_id": "2", "action": {"command": ["ls"]}},
    ]
    assert parse_plain("openai-responses", {"status": "completed", "output": output}).message.calls == [
        ToolCallPart("1", "sql", "SELECT 1"),
        ToolCallPart("2", "local_shell", {"command": ["ls"]}),
    ]


@pytest.mark.parametrize(
    ("api", "body", "error"),
    [
        ("openai-chat", b'data: {"error": {"message": "m", "code": 429}}\n\n', Fault("rate_limited", "m")),
        ("openai-chat", b"event: error\ndata: it broke\n\n", Fault("provider_error", "it broke")),
        ("openai-chat", b'{"error": "m"}', Fault("provider_error", "m")),
        ("openai-chat", b'{"code": 500}', Fault("provider_error", 'the reply holds no answer: {"code": 500}')),
        ("openai-chat", b"<html>", Fault("unreadable", "the reply is not a JSON object: <html>")),
        ("anthropic", b'data: {"type": "error", "error": {"message": "m"}}\n\n', Fault("provider_error", "m")),
        ("openai-responses", b'data: {"type": "error", "message": "m"}\n\n', Fault("provider_error", "m")),
        (
            "openai-responses",
            b'data: {"type": "response.failed", "response": {"error": {"message": "m"}}}\n\n',
            Fault("provider_error", "m"),
        ),
        ("gemini", b'data: {}\r\n\r\n{\n  "error": {"message": "m"}\n}\n', Fault("provider_error", "m")),
    ],
)
def test_an_error_inside_a_200_is_found(api, body, error):
    assert parse_response(api, body).error == error


def test_the_first_token_is_in_the_first_event_with_output():
    opening = b": waiting\n\n" + b"".join(sse(chunk(role="assistant", content="")))
    [word] = sse(chunk(content="Hi"))
    assert first_token_offset("openai-chat", opening) is None
    assert first_token_offset("openai-chat", opening + word + word) == len(opening + word) - 2


# Real field names and words in any arrangement: the shapes on which a parser that trusts its input fails.
WORDS = """choices message delta content tool_calls function name arguments index id type text usage error output input
    response item role parts candidates functionCall functionResponse args finishReason usageMetadata messages tools
    content_block source thinking system contents model thread conversation output_index image_url data tool_use
    tool_result message_start content_block_start content_block_delta message_delta response.completed image
    response.output_item.added response.output_text.delta function_call function_call_output reasoning tool"""
words = st.sampled_from(WORDS.split())
shapes = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words | st.just("\ud83d\0"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=5),
    max_leaves=20,
)


@given(st.lists(st.dictionaries(words, shapes, max_size=6), min_size=1, max_size=3))
def test_no_shape_of_json_breaks_a_parser(documents):
    whole = json.dumps(documents[0]).encode()
    stream = b"".join(sse(*map(json.dumps, documents)))
    for api in PROVIDERS:
        assert not parse_response(api, whole).streamed
        assert parse_response(api, stream).streamed
        assert (first_token_offset(api, stream) or 0) <= len(stream)
        prompt = PromptReader().read(api, Request("POST", "/"), split_body(whole))
        assert all(message.digest is not None for message in prompt.messages)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], "holds no answer"),
        ([chunk(content="Hi"), {"code": "InvalidParameter", "message": "bad input"}], "bad input"),
        ([chunk(content="Hi"), '{"choices": [{"del', chunk("stop")], "not valid JSON"),
    ],
)
def test_a_stream_that_ends_properly_can_still_be_an_error(events, expected):
    assert expected in parse_streamed("openai-chat", *events, "[DONE]").error.message


def test_a_keep_alive_is_no_error_and_half_an_event_is_a_cut():
    assert parse_streamed("openai-chat", "ping", chunk("stop", content="Hi"), "[DONE]").error is None
    response = parse_streamed("openai-chat", chunk(content="Hi"), '{"choices": [{"del')
    assert (response.error, response.complete) == (None, False)


def test_a_success_code_is_no_error_and_a_trailing_newline_no_call():
    fragments = [fragment("{}", "a", index=0, id="1"), fragment("\n", index=0, id="2")]
    response = parse_streamed("openai-chat", *fragments, {"code": 200, "message": "success"}, "[DONE]")
    assert (response.error, [call.name for call in response.message.calls]) == (None, ["a"])
