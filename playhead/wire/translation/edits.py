"""Takes out of a history what only the model that said it would accept: its thinking, signatures and items' ids.

Changes a request's words: its tools' descriptions, a user's message, or one text for another.

Where each API keeps a sampling parameter.

Takes tools out of their namespaces, for an API that has none, and puts their calls back in.

A request's history in its API's own JSON, for changes that must leave all the rest of the request as it is.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from playhead.schemas.apis import Api
from playhead.schemas.messages import Message, Part, ThinkingPart, Tool, ToolCallPart
from playhead.wire.providers.base import ModelRequest, RequestChanges
from playhead.wire.providers.gemini import camel
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.translation.history import FOREIGN_SIGNATURES, FOREIGN_THINKING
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


class Namespaces:
    """A tool keeps its own name unless another has the same."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._uses = Counter(tool.name for tool in tools)
        self._by_flat_name = {self._flat_name(tool): tool for tool in tools if tool.namespace}

    def _flat_name(self, named: Tool | ToolCallPart) -> str:
        if named.namespace and self._uses[named.name] > 1:
            return f"{named.namespace}__{named.name}"
        return named.name

    def flattened(self, ask: ModelRequest) -> ModelRequest:
        if not self._by_flat_name:
            return ask
        return replace(
            ask,
            forced=ask.forced and self._flat_name(Tool(ask.forced, namespace=ask.forced_namespace)),
            tools=tuple(replace(tool, name=self._flat_name(tool)) for tool in ask.tools),
            messages=tuple(Message(one.role, tuple(map(self._flat_call, one.parts))) for one in ask.messages),
        )

    def _flat_call(self, part: Part) -> Part:
        return replace(part, name=self._flat_name(part), namespace=None) if isinstance(part, ToolCallPart) else part

    def restored(self, part: Part) -> Part:
        if isinstance(part, ToolCallPart) and (tool := self._by_flat_name.get(part.name)):
            return replace(part, name=tool.name, namespace=tool.namespace)
        return part


SAMPLING = ("temperature", "top_p", "top_k")
_APIS: tuple[Api, ...] = ("openai-chat", "openai-responses", "anthropic", "gemini")
# For each of _APIS in turn: the dotted path, or None if it has no such parameter.
_PLACES: dict[str, tuple[str | None, ...]] = {
    "temperature": ("temperature", "temperature", "temperature", "generationConfig.temperature"),
    "top_p": ("top_p", "top_p", "top_p", "generationConfig.topP"),
    "top_k": (None, None, "top_k", "generationConfig.topK"),
    "max_tokens": ("max_tokens", "max_output_tokens", "max_tokens", "generationConfig.maxOutputTokens"),
    "stop": ("stop", None, "stop_sequences", "generationConfig.stopSequences"),
    "seed": ("seed", None, None, "generationConfig.seed"),
    "presence_penalty": ("presence_penalty", None, None, "generationConfig.presencePenalty"),
    "frequency_penalty": ("frequency_penalty", None, None, "generationConfig.frequencyPenalty"),
    "reasoning_effort": ("reasoning_effort", "reasoning.effort", None, None),
}
_NEWER_LIMIT = "max_completion_tokens"


def in_camel_case(body: Json) -> Json:
    """A Gemini request with one spelling of its own fields and of its generationConfig."""
    body = camel(body)
    return body | {"generationConfig": camel(body["generationConfig"])} if "generationConfig" in body else body


def take_parameters(api: Api, body: Json) -> dict[str, Any]:
    """Takes them out of the body."""
    found = {name: take(body, place) for name in _PLACES if (place := _place(api, name))}
    if api == "openai-chat":
        found["max_tokens"] = take(body, _NEWER_LIMIT) or found["max_tokens"]
    if isinstance(found.get("stop"), str):
        found["stop"] = [found["stop"]]
    return {name: value for name, value in found.items() if value not in (None, [])}


def set_parameter(api: Api, body: Json, name: str, value: Any, changes: RequestChanges) -> None:
    """None removes it. A name that is not known here is a path into the body, such as `thinking.type`."""
    if not (place := _place(api, name) if name in _PLACES else name):
        return None if value is None else changes.dropped(f"{name}, which {api} does not have")
    if name == "max_tokens" and body.get(_NEWER_LIMIT) is not None:
        place = _NEWER_LIMIT
    if value is None:
        take(body, place)
        return None
    *outer, last = place.split(".")
    for key in outer:
        body[key] = dict(obj(body.get(key)))
        body = body[key]
    body[last] = [value] if name == "stop" and isinstance(value, str) else value
    return None


def take(body: Json, place: str) -> Any:
    """Removes the value at a dotted path, and an object that this leaves empty."""
    outer, _, rest = place.partition(".")
    if not rest:
        return body.pop(outer, None)
    if not isinstance(body.get(outer), dict):
        return None
    inner = body[outer] = dict(body[outer])
    value = take(inner, rest)
    if not inner:
        del body[outer]
    return value


def _place(api: Api, name: str) -> str | None:
    return _PLACES[name][_APIS.index(api)]


_NOT_WORDS = frozenset(
    {"model", "type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "previous_response_id"}
    | {"data", "signature", "thoughtSignature", "thought_signature", "encrypted_content", "thinking"}
)
_HOLD_TOOLS = ("function", "custom", "tools", "functionDeclarations", "function_declarations")


def replaced(value: Any, old: str, new: str) -> Any:
    """In every text but ids, signed thinking and attachments."""
    if isinstance(value, dict):
        return {
            key: one if key in _NOT_WORDS and isinstance(one, str) else replaced(one, old, new)
            for key, one in value.items()
        }
    if isinstance(value, list):
        return [replaced(one, old, new) for one in value]
    return value.replace(old, new) if isinstance(value, str) and not value.startswith("data:") else value


def with_descriptions(body: Json, descriptions: Mapping[str, str]) -> Json:
    """`descriptions` are by the tool's name."""

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return [described(one) for one in value]
        if not isinstance(value, dict):
            return value
        if isinstance(name := value.get("name"), str) and name in descriptions:
            return value | {"description": descriptions[name]}
        return {key: described(one) if key in _HOLD_TOOLS else one for key, one in value.items()}

    return body | {key: described(body[key]) for key in ("tools", "functions") if key in body and descriptions}


def times_said(api: Api, body: Json, text: str) -> int:
    """How many of the user's texts are just that."""
    found: list[str] = []

    def note(said: str) -> str:
        found.append(said)
        return said

    _with_user_texts(api, body, note)
    return found.count(text)


def with_message(api: Api, body: Json, old: str, new: str, nth: int) -> Json:
    """Changes one of the user's texts, the nth of those that are just `old`."""
    places = itertools.count(1)
    return _with_user_texts(api, body, lambda said: new if said == old and next(places) == nth else said)


def _with_user_texts(api: Api, body: Json, change: Callable[[str], str]) -> Json:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(one) for one in value]
        if isinstance(value, dict) and value.get("type") != "tool_result":
            return {key: changed(one) if key in ("content", "parts", "text") else one for key, one in value.items()}
        return change(value) if isinstance(value, str) else value

    history = (changed(one) if obj(one).get("role", "user") == "user" else one for one in history_in(api, body))
    return with_history(api, body, list(history))


GEMINI_PLACEHOLDER = "skip_thought_signature_validator"

_PLACED = "another model's calls carry Gemini's placeholder for a thought signature"
_THOUGHTS = ("reasoning_content", "reasoning", "reasoning_details")


def marks_of(message: Message) -> set[str]:
    """What a message is known by when it comes back. Google's SDK writes a signature in another alphabet."""
    parts = (part for part in message.parts if isinstance(part, ThinkingPart | ToolCallPart))
    marks = (mark for one in parts for mark in (one.signature, one.text if isinstance(one, ThinkingPart) else one.id))
    return {mark.replace("-", "+").replace("_", "/").rstrip("=") for mark in marks if mark}


def without_foreign(api: Api, body: Json, model: str, own: set[str], changes: RequestChanges) -> Json:
    """`own` are the marks of what this model has said."""
    history, kept = history_in(api, body), []
    for item in history:
        said = [message for message in messages_of(api, item) if message.role == "assistant"]
        if not said or not isinstance(item, dict) or any(marks_of(message) & own for message in said):
            kept.append(item)
        elif api == "openai-chat":
            kept.append(_of_chat(item, model, changes))
        elif api == "openai-responses":
            kept += _of_responses(item, changes)
        else:
            kept += _of_anthropic(item, changes) if api == "anthropic" else _of_gemini(item, changes)
    return body if kept == history else with_history(api, body, kept)


def _of_chat(message: Json, model: str, changes: RequestChanges) -> Json:
    if any(map(message.get, _THOUGHTS)):
        changes.dropped(FOREIGN_THINKING)
    kept = {name: value for name, value in message.items() if name not in (*_THOUGHTS, "extra_content")}
    if not (calls := objects(message.get("tool_calls"))):
        return kept
    unsigned = [{name: value for name, value in call.items() if name != "extra_content"} for call in calls]
    if model.removeprefix("models/").startswith("gemini"):
        changes.adapted(_PLACED)
        unsigned[0]["extra_content"] = {"google": {"thought_signature": GEMINI_PLACEHOLDER}}
    elif unsigned != calls:
        changes.dropped(FOREIGN_SIGNATURES)
    return kept | {"tool_calls": unsigned}


def _of_responses(item: Json, changes: RequestChanges) -> list[Any]:
    """A call that keeps its id is refused without the reasoning that led to it."""
    if item.get("type") == "reasoning":
        changes.dropped(FOREIGN_THINKING)
        return []
    is_a_call = item.get("type") in ("function_call", "custom_tool_call")
    if is_a_call or "id" not in item:
        return [{name: value for name, value in item.items() if name != "id"}]
    if item.get("role") == "assistant":
        return [{"type": "message", "role": "assistant", "content": messages_of("openai-responses", item)[0].text}]
    return [item]


def _of_anthropic(message: Json, changes: RequestChanges) -> list[Any]:
    blocks = objects(message.get("content"))
    kept = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking")]
    if kept == blocks:
        return [message]
    changes.dropped(FOREIGN_THINKING)
    return [message | {"content": kept}] * bool(kept)


def _of_gemini(content: Json, changes: RequestChanges) -> list[Any]:
    kept, is_placed = [], False
    for part in map(camel, objects(content.get("parts"))):
        if part.pop("thoughtSignature", None) or part.get("thought"):
            changes.dropped(FOREIGN_THINKING)
        if obj(part.get("functionCall")) and not is_placed:
            changes.adapted(_PLACED)
            part["thoughtSignature"], is_placed = GEMINI_PLACEHOLDER, True
        if not part.get("thought") and part != {"text": ""}:
            kept.append(part)
    return [content | {"parts": kept}] * bool(kept)
