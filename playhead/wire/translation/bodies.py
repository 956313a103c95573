"""A request's history in its API's own JSON, for changes that must leave all the rest of the request as it is."""

import itertools
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from playhead.schemas.apis import Api
from playhead.schemas.messages import Message, ToolCallPart
from playhead.wire.apis import DIALECTS
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.writers import WRITERS
from playhead.wire.values import Json, items, obj, objects


def history_in(api: Api, body: Json) -> list[Any]:
    given = body.get(WRITERS[api].history_field)
    if isinstance(given, str):
        return [{"role": "user", "parts": [{"text": given}]} if api == "gemini" else {"role": "user", "content": given}]
    return [given] if isinstance(given, dict) else list(items(given))


def with_history(api: Api, body: Json, history: Sequence[Any]) -> Json:
    return body | {WRITERS[api].history_field: list(history)}


def split_head(history: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The system messages at its start, and the rest."""
    head = list(itertools.takewhile(lambda item: obj(item).get("role") in ("system", "developer"), history))
    return head, list(history[len(head) :])


def messages_of(api: Api, item: Any) -> list[Message]:
    read = DIALECTS[api].fields[WRITERS[api].history_field]
    return [message for message in read(item) if isinstance(message, Message)]


def items_of(api: Api, body: Json, messages: Sequence[Message]) -> list[Json]:
    """What this API's own model said, and the results for that, as `body` would go on with them."""
    if api == "openai-chat" and "functions" in body:
        return [item for message in messages for item in _as_functions(message)]
    written = WRITERS[api].items(messages, RequestChanges())
    text_tools = {tool.get("name") for tool in objects(body.get("tools")) if tool.get("type") == "custom"}
    if api != "openai-responses" or not text_tools:
        return written
    custom = {item["call_id"] for item in written if item.get("name") in text_tools}
    return [_as_custom(item) if item.get("call_id") in custom else item for item in written]


def _as_custom(item: Json) -> Json:
    renamed = {"input" if key == "arguments" else key: value for key, value in item.items()}
    return renamed | {"type": item["type"].replace("function", "custom_tool")}


def _as_functions(message: Message) -> list[Json]:
    if message.role == "tool":
        return [{"role": "function", "name": result.name, "content": result.text} for result in message.results]
    parts = tuple(replace(part, id="") if isinstance(part, ToolCallPart) else part for part in message.parts)
    [said] = WRITERS["openai-chat"].items([Message(message.role, parts)], RequestChanges())
    return [said | {"function_call": calls[0]["function"]} if (calls := said.pop("tool_calls", None)) else said]
