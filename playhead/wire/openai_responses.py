"""OpenAI's Responses API."""

import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from playhead.schemas.messages import Message, Text, Thinking, ToolCall
from playhead.schemas.runs import Usage
from playhead.wire.dialect import Billing, Dialect, Reply
from playhead.wire.errors import error_in
from playhead.wire.openai_content import read_content, read_result, read_tool, role_of
from playhead.wire.values import Json, arguments, count, obj, objects, other, text, word

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled", "response.done")
_CLIENT_CALLS = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")


def _read_instructions(value: Any) -> list[Message]:
    return [Message("system", (Text(value),))] if text(value) else []


def read_item(value: Any) -> list[Message]:
    if isinstance(value, str):
        return [Message("user", (Text(value),))]
    item = obj(value)
    kind = text(item.get("type")) or "message"
    call_id, by_client = word(item.get("call_id")), item.get("execution") == "client"
    part: ToolCall | Thinking
    if kind == "message":
        return [Message(role_of(item.get("role")), tuple(read_content(item.get("content"))))] if item else []
    if kind.endswith("_call_output") or (kind.endswith("_output") and by_client):
        return [read_result(call_id, item.get("output", item.get("tools")))]
    if kind == "function_call":
        part = ToolCall(call_id, text(item.get("name")), arguments(item.get("arguments")))
    elif kind == "custom_tool_call":
        part = ToolCall(call_id, text(item.get("name")), text(item.get("input")))
    elif kind in _CLIENT_CALLS or (kind.endswith("_call") and by_client):
        given = next((item[name] for name in ("action", "actions", "operation", "arguments") if item.get(name)), None)
        part = ToolCall(call_id, kind.removesuffix("_call"), arguments(given))
    elif kind == "reasoning":
        blocks = objects(item.get("content")) or objects(item.get("summary"))
        part = Thinking("\n\n".join(text(block.get("text")) for block in blocks), word(item.get("encrypted_content")))
    else:
        return [Message(role_of(item.get("role", "assistant")), (other(item),))]
    return [Message("assistant", (part,))]


def _read_reply(document: Json) -> Reply:
    usage, output = obj(document.get("usage")), objects(document.get("output"))
    sent = obj(usage.get("input_tokens_details"))
    messages = [message for item in output for message in read_item(item)]
    failure = {"error": "the response failed"} if document.get("status") == "failed" else {}
    return Reply(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=Message("assistant", tuple(part for message in messages for part in message.parts)),
        finish_reason=word(document.get("status")),
        unfinished_because=word(obj(document.get("incomplete_details")).get("reason")),
        usage=Usage(
            input_tokens=count(usage.get("input_tokens")),
            output_tokens=count(usage.get("output_tokens")),
            cached_tokens=count(sent.get("cached_tokens")),
            cache_write_tokens=count(sent.get("cache_write_tokens")),
            reasoning_tokens=count(obj(usage.get("output_tokens_details")).get("reasoning_tokens")),
        ),
        billing=Billing(
            {"web_searches": sum(item.get("type") == "web_search_call" for item in output)},
            word(document.get("service_tier")),
        ),
        conversation=word(obj(document.get("conversation")).get("id")),
        error=error_in(document) or error_in(failure),
    )


def _read_stream(events: list[Json]) -> Reply:
    """The terminal event repeats the whole response. The others matter when it is missing, or has no output."""
    response: Json = {}
    error, complete = None, False
    for event in events:
        response = obj(event.get("response")) or response
        complete = complete or event.get("type") in _ENDINGS
        error = error or error_in(event)
    if not (complete and response.get("output")):
        response = response | {"output": _items_so_far(events)}
    reply = _read_reply(response)
    return replace(reply, error=reply.error or error, complete=complete)


def _items_so_far(events: list[Json]) -> list[Json]:
    opened: dict[int, Json] = {}
    done: dict[int, Json] = {}
    deltas: defaultdict[int, list[str]] = defaultdict(list)
    index = -1
    for event in events:
        kind = text(event.get("type"))
        given = count(event.get("output_index"))  # llama.cpp leaves it out
        index = given if given is not None else index + (kind == "response.output_item.added")
        if kind == "response.output_item.added":
            opened[index] = obj(event.get("item"))
        elif kind == "response.output_item.done":
            done[index] = obj(event.get("item"))
        elif kind.endswith(".delta") and "audio" not in kind:
            deltas[index].append(text(event.get("delta")))
    for index in deltas.keys() - done.keys():
        item, said = opened.get(index, {"role": "assistant"}), "".join(deltas[index])
        opened[index] = item | {"content": [{"type": "output_text", "text": said}], "arguments": said, "input": said}
    return [item for _, item in sorted((opened | done).items())]


def _has_token(event: Json) -> bool:
    kind = text(event.get("type"))
    is_call = kind == "response.output_item.added" and obj(event.get("item")).get("type") == "function_call"
    return is_call or (kind.endswith(".delta") and bool(event.get("delta"))) or kind == "response.completed"


DIALECT = Dialect(
    fields={"instructions": _read_instructions, "input": read_item, "tools": read_tool},
    answer_field="output",
    read_reply=_read_reply,
    read_stream=_read_stream,
    has_token=_has_token,
    terminal=re.compile(rb'"response\.(?:completed|incomplete|failed|cancelled|done)"'),
)
