"""Checks requests and responses with the providers' own SDKs."""

import functools
import json
from collections.abc import Iterator

import anthropic
import httpx2
import openai
from anthropic.types import message_create_params
from google import genai
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from pydantic import TypeAdapter

_REQUESTS = {
    "openai-chat": completion_create_params.CompletionCreateParamsBase,
    "openai-responses": response_create_params.ResponseCreateParamsBase,
    "anthropic": message_create_params.MessageCreateParamsBase,
}
_NOT_IN_THE_TYPES = {"stream", "temperature", "top_p", "top_k"}  # Anthropic's older version has the last three
_GEMINI = {
    "contents": list[genai.types.Content],
    "systemInstruction": genai.types.Content,
    "tools": list[genai.types.Tool],
    "toolConfig": genai.types.ToolConfig,
    "generationConfig": genai.types.GenerationConfig,
}
_adapter = functools.cache(TypeAdapter)


def check_request(api, body):
    """Fail unless the SDK's types accept a request and know all of its fields."""
    if api == "gemini":
        for name, value in body.items():
            _adapter(_GEMINI[name]).validate_json(json.dumps(value))
        return
    # The types leave out what they do not know, so a field that is gone afterwards is none of the API's.
    kept = _with_lists(_adapter(_REQUESTS[api]).validate_python(body))
    assert {name: value for name, value in body.items() if name in kept or name not in _NOT_IN_THE_TYPES} == kept


def _with_lists(value):
    """Turn the lazy iterators that pydantic returns into lists, which also validates their items."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | Iterator) else value


def read_by_sdk(api, body, streams):
    """Parse a response with its SDK. Returns the text, the calls, and the input and output tokens."""
    kind = {"content-type": "text/event-stream" if streams else "application/json"}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=kind, content=body))
    if api == "gemini":
        documents = [line[6:] for line in body.splitlines() if line] if streams else [body]
        responses = list(map(genai.types.GenerateContentResponse.model_validate_json, documents))
        parts = [part for response in responses for part in response.candidates[0].content.parts]
        text = "".join(part.text for part in parts if part.text and not part.thought)
        response = responses[-1]
        usage = response.usage_metadata
        tokens = usage and (usage.prompt_token_count, usage.candidates_token_count + (usage.thoughts_token_count or 0))
        return text, [(call.name, call.args) for call in response.function_calls or ()], tokens
    options = {"base_url": "http://127.0.0.1:1", "api_key": "dummy", "http_client": httpx2.Client(transport=transport)}
    if api == "anthropic":
        return _read_messages(anthropic.Anthropic(**options, _strict_response_validation=b"_tokens" in body), streams)
    client = openai.OpenAI(**options, _strict_response_validation=True)
    return (_read_chat if api == "openai-chat" else _read_responses)(client, streams)


def _read_messages(client, streams):
    request = {"model": "m", "max_tokens": 9, "messages": []}
    if streams:
        with client.messages.stream(**request) as stream:
            response = stream.get_final_message()
    else:
        response = client.messages.create(**request)
    usage = response.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return (
        "".join(block.text for block in response.content if block.type == "text"),
        [(block.name, block.input) for block in response.content if block.type == "tool_use"],
        None if usage.input_tokens is None else (usage.input_tokens + cached, usage.output_tokens),
    )


def _read_chat(client, streams):
    if streams:
        with client.chat.completions.stream(model="m", messages=[]) as stream:
            response = stream.until_done().current_completion_snapshot
    else:
        response = client.chat.completions.create(model="m", messages=[])
    message = response.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return (
        message.content or "",
        calls,
        response.usage and (response.usage.prompt_tokens, response.usage.completion_tokens),
    )


def _read_responses(client, streams):
    if streams:
        with client.responses.stream(model="m", input="") as stream:
            events = list(stream)
        response = events[-1].response
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta")
            == response.output_text
        )
    else:
        response = client.responses.create(model="m", input="")
    calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
    return response.output_text, calls, response.usage and (response.usage.input_tokens, response.usage.output_tokens)
