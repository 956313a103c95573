"""Recognising and parsing requests."""

import json

import pytest

from playhead.formats.pieces import split_body
from playhead.schemas.exchange import Request
from playhead.schemas.messages import MediaPart, Message, OtherPart, TextPart, Tool, ToolCallPart, ToolResultPart
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader
from support.provider import call

SCHEMA = {"type": "object"}
TOOL = {"name": "get_weather", "description": "Now."}
CITY = {"city": "Rome"}
PICTURE = "data:image/png;base64,AAAA"

REQUESTS = {
    "/chat/completions": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Here?"}, {"type": "image_url", "image_url": {"url": PICTURE}}],
            },
            {"role": "assistant", "content": None, "tool_calls": [call(id="1")]},
            {"role": "tool", "tool_call_id": "1", "content": '{"c":24}'},
        ],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
    },
    "/responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "Here?"}, {"type": "input_image", "image_url": PICTURE}],
            },
            {"type": "function_call", "call_id": "1", "name": "get_weather", "arguments": json.dumps(CITY)},
            {"type": "function_call_output", "call_id": "1", "output": '{"c":24}'},
        ],
        "tools": [{"type": "function", "parameters": SCHEMA} | TOOL],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Here?"},
                    {"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}},
                ],
            },
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "get_weather", "input": CITY}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": '{"c":24}'}]},
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
    },
    "/v1beta/models/m:generateContent": {
        "system_instruction": {"parts": {"text": "Be brief."}},
        "contents": [
            {"role": "user", "parts": [{"text": "Here?"}, {"inline_data": {"mime_type": "image/png", "data": "AAAA"}}]},
            {"role": "model", "parts": [{"functionCall": {"id": "1", "name": "get_weather", "args": CITY}}]},
            {"role": "user", "parts": [{"function_response": {"id": "1", "response": {"c": 24}}}]},
        ],
        "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}],
    },
}


def parse(path, body):
    request = Request("POST", path)
    return PromptReader().read(detect_api(request), request, split_body(json.dumps(body).encode()))


@pytest.mark.parametrize("path", REQUESTS)
def test_every_api_is_parsed_into_the_same_messages(path):
    prompt = parse(path, REQUESTS[path])
    assert prompt.messages[:3] == (
        Message("system", (TextPart("Be brief."),)),
        Message("user", (TextPart("Here?"), MediaPart("image/png", data="AAAA"))),
        Message("assistant", (ToolCallPart("1", "get_weather", CITY),)),
    )
    assert prompt.messages[3].parts == (ToolResultPart("1", '{"c":24}'),)
    assert (prompt.tools, prompt.task) == ((Tool("get_weather", "Now.", SCHEMA),), "Here?")


def test_an_unknown_block_is_kept():
    block = {"type": "hologram", "x": 1}
    [message] = parse("/v1/messages", {"messages": [{"role": "user", "content": [block]}]}).messages
    assert message.parts == (OtherPart("hologram", block),)


def test_a_lone_surrogate_survives():
    assert parse("/responses", {"input": "half \ud83d"}).task == "half \ud83d"


@pytest.mark.parametrize(
    ("method", "path", "api"),
    [
        ("POST", "/openai/deployments/d/chat/completions?api-version=1", "openai-chat"),
        ("POST", "/v1/responses/", "openai-responses"),
        ("POST", "/v1/embeddings", "openai-embeddings"),
        ("POST", "/v1/messages?beta=true", "anthropic"),
        ("POST", "/messages", "anthropic"),
        ("POST", "/v1/projects/p/publishers/anthropic/models/c:streamRawPredict", "anthropic"),
        ("POST", "/v1beta/models/g%3AstreamGenerateContent?alt=sse", "gemini"),
        ("GET", "/v1/chat/completions", None),
        ("POST", "/v1/messages/count_tokens", None),
        ("POST", "/v1/threads/t/messages", None),
        ("POST", "/v1/completions", None),
    ],
)
def test_the_end_of_the_path_tells_the_api(method, path, api):
    assert detect_api(Request(method, path)) == api
