"""Chat Completions, as OpenAI and the many providers that imitate it speak it."""

import re
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.wire.billing import updated_usage
from playhead.wire.errors import error_in
from playhead.wire.providers.base import Dialect, ModelResponse
from playhead.wire.providers.openai_content import (
    read_billing,
    read_content,
    read_result,
    read_tool,
    read_usage,
    role_of,
)
from playhead.wire.values import Json, arguments, as_text, count, obj, objects, text, word

_SEARCH_MODEL = re.compile(r"gpt-.*-search-(?:preview|api)")  # each call to one is billed for a search
_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call", "audio")


def _read_message(value: Any) -> list[Message]:
    message = obj(value)
    if message.get("role") in ("tool", "function"):
        return [read_result(message.get("tool_call_id"), message.get("content"), message.get("name"))]
    return [Message(role_of(message.get("role")), (*_said(message), *_calls(message)))] if message else []


def _said(message: Json) -> list[Part]:
    parts: list[Part] = []
    details = objects(message.get("reasoning_details"))
    thought = text(message.get("reasoning_content")) or text(message.get("reasoning"))
    if thought := thought or "".join(text(detail.get("text")) or text(detail.get("summary")) for detail in details):
        parts.append(ThinkingPart(thought))
    parts += read_content(message.get("content"))
    if refusal := text(message.get("refusal")):
        parts.append(RefusalPart(refusal))
    if sound := word(obj(message.get("audio")).get("data")):
        parts.append(MediaPart("audio", data=sound))
    return parts


def _calls(message: Json) -> list[ToolCallPart]:
    calls = []
    for call in objects(message.get("tool_calls")):
        function, custom = obj(call.get("function")), obj(call.get("custom"))
        if custom.get("name") and not function.get("name"):
            calls.append(ToolCallPart(word(call.get("id")), text(custom["name"]), text(custom.get("input"))))
        else:
            given = arguments(function.get("arguments"))
            calls.append(ToolCallPart(word(call.get("id")), text(function.get("name")), given, _signature(call)))
    legacy = obj(message.get("function_call"))
    if name := text(legacy.get("name")):
        calls.append(ToolCallPart(None, name, arguments(legacy.get("arguments"))))
    return calls


def _signature(call: Json) -> str | None:
    return word(obj(obj(call.get("extra_content")).get("google")).get("thought_signature"))


def _first_choice(document: Json) -> Json:
    return next((choice for choice in objects(document.get("choices")) if not choice.get("index")), {})


def _reported_usage(document: Json) -> Json:
    """Groq and Moonshot put a stream's usage in places of their own."""
    places = (document, obj(document.get("x_groq")), _first_choice(document))
    return next((usage for place in places if (usage := obj(place.get("usage")))), {})


def _read_reply(document: Json) -> ModelResponse:
    choice, usage = _first_choice(document), _reported_usage(document)
    message = obj(choice.get("message"))
    billing = read_billing(usage, document.get("service_tier"))
    if _SEARCH_MODEL.search(text(document.get("model"))):
        billing = replace(billing, units=billing.units | {"web_searches": 1})
    failure = choice if choice.get("finish_reason") != "error" else {"error": "the reply ended in an error"} | choice
    return ModelResponse(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=Message("assistant", (*_said(message), *_calls(message))),
        finish_reason=word(choice.get("finish_reason")),
        usage=read_usage(usage, word(document.get("model"))),
        billing=billing,
        error=error_in(document) or error_in(failure),
    )


@dataclass
class _Draft:
    """A tool call that is still arriving."""

    index: int | None
    id: str | None = None
    name: str = ""
    is_custom: bool = False
    signature: str | None = None
    fragments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        closes = bool(self.fragments) and self.fragments[-1].rstrip().endswith("}")
        return closes and isinstance(arguments("".join(self.fragments)), dict)

    def finish(self) -> ToolCallPart:
        given = "".join(self.fragments)
        return ToolCallPart(self.id, self.name, given if self.is_custom else arguments(given), self.signature)


class _Calls:
    """Tells calls apart by index and id together: providers leave out either, or repeat it."""

    def __init__(self) -> None:
        self.drafts: list[_Draft] = []
        self._by_index: dict[int | None, _Draft] = {}
        self._by_id: dict[str, _Draft] = {}

    def add(self, fragment: Json) -> None:
        custom = obj(fragment.get("custom"))
        function = obj(fragment.get("function")) or custom
        index, id, name = count(fragment.get("index")), word(fragment.get("id")), text(function.get("name"))
        given = as_text(function.get("arguments") if "arguments" in function else function.get("input"))
        draft = self._continued(index, id, name, given)
        if draft is None:
            if not (id or name or given):
                return
            self.drafts.append(draft := _Draft(index, is_custom=function is custom))
        self._by_index[index] = self._by_index[None] = draft
        if id:
            draft.id = draft.id or id
            self._by_id[id] = draft
        draft.name += name if name != draft.name else ""
        draft.signature = draft.signature or _signature(fragment)
        if given:
            draft.fragments.append(given)

    def _continued(self, index: int | None, id: str | None, name: str, given: str) -> _Draft | None:
        draft = self._by_index.get(index)
        if id and (known := self._by_id.get(id)) and (index is None or known.index == index):
            draft, id = known, None
        if draft is None or not draft.name:
            return draft
        is_new_id = id and draft.id and id != draft.id  # alone it proves nothing: some send one with each fragment
        if is_new_id and name:
            return None
        may_open = is_new_id or (name and (name != draft.name or given.lstrip().startswith("{")))
        return None if may_open and draft.is_whole() else draft


def _read_stream(chunks: list[Json]) -> ModelResponse:
    head: Json = {}
    ending: Json = {}
    parts: list[Part] = []
    calls = _Calls()
    for chunk in chunks:
        head |= {name: chunk[name] for name in ("id", "model", "service_tier", "error") if chunk.get(name)}
        has_failing_code = as_text(chunk.get("code")).lower() not in ("", "0", "200", "ok", "success")
        if has_failing_code and "choices" not in chunk and chunk.get("message"):  # an error with no envelope
            head["error"] = chunk
        if usage := _reported_usage(chunk):
            head["usage"] = updated_usage(obj(head.get("usage")), usage)
        choice = _first_choice(chunk)
        ending |= {
            name: choice[name] for name in ("finish_reason", "error") if choice.get(name) and choice[name] != "null"
        }
        delta = obj(choice.get("delta"))
        parts += _said(delta)
        for fragment in objects(delta.get("tool_calls")):
            calls.add(fragment)
        if legacy := obj(delta.get("function_call")):
            calls.add({"function": legacy})
    said = [
        kind(joined)
        for kind in (ThinkingPart, TextPart, RefusalPart)
        if (joined := "".join(part.text for part in parts if isinstance(part, kind)))
    ]
    rest = [part for part in parts if not isinstance(part, ThinkingPart | TextPart | RefusalPart)]
    message = Message(
        "assistant",
        (*said, *rest, *(draft.finish() for draft in calls.drafts if draft.name or "".join(draft.fragments).strip())),
    )
    return replace(_read_reply(head | {"choices": [ending]}), message=message, complete="finish_reason" in ending)


def _has_token(chunk: Json) -> bool:
    deltas = (obj(choice.get("delta")) for choice in objects(chunk.get("choices")))
    return any(delta.get(name) for delta in deltas for name in _OUTPUT_FIELDS)


DIALECT = Dialect(
    fields={"messages": _read_message, "tools": read_tool, "functions": read_tool},
    answer_field="choices",
    read_reply=_read_reply,
    read_stream=_read_stream,
    has_token=_has_token,
    terminal=re.compile(rb"\[DONE\](?:(?<=[\r\n]data: \[DONE\])|(?<=[\r\n]data:\[DONE\]))"),
)
