"""The same request in each API that Playhead can write, and a response to it, for tests of translation."""

import json

from playhead.schemas.messages import Message, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.neutral import ModelRequest, ModelResponse, RequestChanges
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.translator import Translator
from support.provider import call
from support.stories import CITY, tool

ROME = {"city": "Rome"}
PNG = "iVBO+w/K"
IMAGE_URL = f"data:image/png;base64,{PNG}"
REQUESTS = {
    "openai-chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Here?"}, {"type": "image_url", "image_url": {"url": IMAGE_URL}}],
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
                "content": [{"type": "input_text", "text": "Here?"}, {"type": "input_image", "image_url": IMAGE_URL}],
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
WRITABLE_APIS = list(REQUESTS)
OUTPUT = Message(
    "assistant", (ThinkingPart("Hm", "OWN+"), TextPart("Looking. ☀"), ToolCallPart(None, "look", ROME, "OWN+"))
)
RESPONSE = ModelResponse("r", "m", OUTPUT, "STOP", usage=Usage(100, 30, 40, None, 20))


def format_changes(changes):
    return "\n".join(f"{change.kind} {change.what}" for change in changes)


def write_response(api, response, framing="json", request=None, translator=None):
    """Translate a response for a caller that sent `request`, and write it with the id 1."""
    translator = translator or Translator()
    outgoing = translator.translate_response(response, request or ModelRequest(), "1", 1, RequestChanges())
    return get_translation(api).encode_response(outgoing, framing)
