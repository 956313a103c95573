"""Reads Chat Completions, as OpenAI and the many providers that imitate it send it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault
from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.wire.deltas import CallDelta, Delta, DeltaReader, Prose
from playhead.wire.errors import parse_error
from playhead.wire.neutral import ModelResponse, merge_usage
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.openai_chat_translation import OpenAIChatTranslation
from playhead.wire.providers.openai_common import (
    parse_billing,
    parse_content,
    parse_role,
    parse_tool,
    parse_tool_result,
    parse_usage,
)
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    first_count,
    load_object,
    optional_str,
    parse_arguments,
    to_text,
)

_SEARCH_MODEL = re.compile(r"gpt-.*-search-(?:preview|api)")  # Each call to one of these is billed for a search.
_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call", "audio")
_SUCCESS_CODES = ("", "0", "200", "ok", "success")


def _parse_message(value: Any) -> list[Message]:
    message = as_dict(value)
    if not message:
        return []
    if message.get("role") in ("tool", "function"):
        return [parse_tool_result(message.get("tool_call_id"), message.get("content"), message.get("name"))]
    return [Message(parse_role(message.get("role")), (*_parse_output(message), *_parse_calls(message)))]


class OpenAIChatDeltaReader(DeltaReader):
    """Reads the output of a Chat Completions stream."""

    def __init__(self) -> None:
        self._calls = _CallAssembler()

    def read(self, event: Json) -> Iterator[Delta]:
        delta = as_dict(_first_choice(event).get("delta"))
        yield from (part for part in _parse_output(delta) if isinstance(part, Prose))
        yield from filter(None, map(self._calls.add, _list_call_fragments(delta)))


class OpenAIChatProvider(Provider):
    """OpenAI's Chat Completions."""

    name = "openai-chat"
    upstream = "openai"
    path_suffixes = ("/chat/completions",)
    protocol_headers = ("openai-beta",)
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "messages": _parse_message,
        "tools": parse_tool,
        "functions": parse_tool,
    }
    credential_marker = b'"data_sources"'  # Azure's search indexes
    output_field = "choices"
    terminal_pattern = re.compile(rb"\[DONE\](?:(?<=[\r\n]data: \[DONE\])|(?<=[\r\n]data:\[DONE\]))")
    delta_reader_class = OpenAIChatDeltaReader
    streams_usage_on_request = True
    otel_api_type = "chat_completions"
    translation_class = OpenAIChatTranslation

    def parse_response(self, document: Json) -> ModelResponse:
        choice = _first_choice(document)
        message = as_dict(choice.get("message"))
        model = as_str(document.get("model"))
        usage = _find_usage(document)
        billing = parse_billing(usage, document.get("service_tier"))
        if _SEARCH_MODEL.search(model):
            billing = replace(billing, units=billing.units | {"web_searches": 1})
        return ModelResponse(
            id=optional_str(document.get("id")),
            model=model or None,
            message=Message("assistant", (*_parse_output(message), *_parse_calls(message))),
            finish_reason=optional_str(choice.get("finish_reason")),
            usage=parse_usage(usage, model),
            billing=billing,
            error=parse_error(document) or _parse_choice_error(choice),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        stream = _CompletionAssembler()
        for event in events:
            stream.add(event)
        response = self.parse_response(stream.document | {"choices": [stream.ending]})
        return replace(response, message=stream.build_message(), complete="finish_reason" in stream.ending)

    def has_output(self, event: Json) -> bool:
        for choice in as_dicts(event.get("choices")):
            delta = as_dict(choice.get("delta"))
            if any(map(delta.get, _OUTPUT_FIELDS)):
                return True
        return False

    def omits_stream_usage(self, body: Json) -> bool:
        return body.get("stream") is True and not as_dict(body.get("stream_options")).get("include_usage")

    def with_stream_usage(self, body: Json) -> Json:
        return body | {"stream_options": as_dict(body.get("stream_options")) | {"include_usage": True}}

    def request_stream_usage(self, body: bytes) -> bytes | None:
        request = load_object(body)
        if not self.omits_stream_usage(request):
            return None
        if "stream_options" in request:
            return jsontext.dumps(self.with_stream_usage(request))
        without_closing_brace = body.rstrip()[:-1]
        return without_closing_brace + b',"stream_options":{"include_usage":true}}'


def _parse_output(message: Json) -> list[Part]:
    """Parse everything in a message or a delta but its tool calls."""
    parts: list[Part] = []
    if thinking := _find_thinking(message):
        parts.append(ThinkingPart(thinking))
    parts += parse_content(message.get("content"))
    if refusal := as_str(message.get("refusal")):
        parts.append(RefusalPart(refusal))
    if audio := as_str(as_dict(message.get("audio")).get("data")):
        parts.append(MediaPart("audio", data=audio))
    return parts


def _find_thinking(message: Json) -> str:
    if thinking := as_str(message.get("reasoning_content")) or as_str(message.get("reasoning")):
        return thinking
    details = as_dicts(message.get("reasoning_details"))
    return "".join(as_str(detail.get("text")) or as_str(detail.get("summary")) for detail in details)


def _parse_calls(message: Json) -> list[ToolCallPart]:
    calls = [_parse_call(call) for call in as_dicts(message.get("tool_calls"))]
    legacy = as_dict(message.get("function_call"))
    if name := as_str(legacy.get("name")):
        calls.append(ToolCallPart(None, name, parse_arguments(legacy.get("arguments"))))
    return calls


def _parse_call(call: Json) -> ToolCallPart:
    call_id = optional_str(call.get("id"))
    function = as_dict(call.get("function"))
    custom = as_dict(call.get("custom"))
    if custom.get("name") and not function.get("name"):
        return ToolCallPart(call_id, as_str(custom["name"]), as_str(custom.get("input")))
    arguments = parse_arguments(function.get("arguments"))
    return ToolCallPart(call_id, as_str(function.get("name")), arguments, _find_signature(call))


def _find_signature(call: Json) -> str | None:
    """Return the thought signature that Gemini adds to a call in this API."""
    google = as_dict(as_dict(call.get("extra_content")).get("google"))
    return optional_str(google.get("thought_signature"))


def _first_choice(document: Json) -> Json:
    return next((choice for choice in as_dicts(document.get("choices")) if not choice.get("index")), {})


def _find_usage(document: Json) -> Json:
    """Find the usage. Groq and Moonshot put a stream's usage in non-standard places."""
    return (
        as_dict(document.get("usage"))
        or as_dict(as_dict(document.get("x_groq")).get("usage"))
        or as_dict(_first_choice(document).get("usage"))
    )


def _parse_choice_error(choice: Json) -> Fault | None:
    if choice.get("finish_reason") == "error":
        choice = {"error": "the reply ended in an error"} | choice
    return parse_error(choice)


class _CompletionAssembler:
    """Collects the chunks of a stream."""

    def __init__(self) -> None:
        self.document: Json = {}  # the top-level fields
        self.ending: Json = {}  # the finish reason and the error of the first choice
        self._parts: list[Part] = []
        self._calls = _CallAssembler()

    def add(self, chunk: Json) -> None:
        for name in ("id", "model", "service_tier", "error"):
            if chunk.get(name):
                self.document[name] = chunk[name]
        if _is_bare_error(chunk):
            self.document["error"] = chunk
        if usage := _find_usage(chunk):
            self.document["usage"] = merge_usage(as_dict(self.document.get("usage")), usage)

        choice = _first_choice(chunk)
        for name in ("finish_reason", "error"):
            if choice.get(name) and choice[name] != "null":
                self.ending[name] = choice[name]

        delta = as_dict(choice.get("delta"))
        self._parts += _parse_output(delta)
        for fragment in _list_call_fragments(delta):
            self._calls.add(fragment)

    def build_message(self) -> Message:
        """Join the thinking, the text and the refusal into one part each. Other parts and the calls follow them."""
        parts: list[Part] = []
        for kind in (ThinkingPart, TextPart, RefusalPart):
            if text := "".join(part.text for part in self._parts if isinstance(part, kind)):
                parts.append(kind(text))
        parts += [part for part in self._parts if not isinstance(part, ThinkingPart | TextPart | RefusalPart)]
        parts += self._calls.build()
        return Message("assistant", tuple(parts))


def _list_call_fragments(delta: Json) -> list[Json]:
    fragments = as_dicts(delta.get("tool_calls"))
    if legacy := as_dict(delta.get("function_call")):
        fragments.append({"function": legacy})
    return fragments


def _is_bare_error(chunk: Json) -> bool:
    """Whether a chunk is an error that lacks the usual `error` envelope."""
    if "choices" in chunk or not chunk.get("message"):
        return False
    return to_text(chunk.get("code")).lower() not in _SUCCESS_CODES


@dataclass
class _PartialCall:
    """A tool call that is still arriving."""

    index: int | None
    is_custom: bool
    id: str | None = None
    name: str = ""
    signature: str | None = None
    fragments: list[str] = field(default_factory=list)

    def is_empty(self) -> bool:
        return not self.name and not "".join(self.fragments).strip()

    def has_whole_arguments(self) -> bool:
        if not self.fragments or not self.fragments[-1].rstrip().endswith("}"):
            return False
        return isinstance(parse_arguments("".join(self.fragments)), dict)

    def build(self) -> ToolCallPart:
        text = "".join(self.fragments)
        arguments = text if self.is_custom else parse_arguments(text)
        return ToolCallPart(self.id, self.name, arguments, self.signature)


class _CallAssembler:
    """Joins the fragments of tool calls.

    It tells calls apart by index and id together, because a provider may omit or repeat either field.
    """

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}  # None stands for the latest call
        self._by_id: dict[str, _PartialCall] = {}

    def add(self, fragment: Json) -> CallDelta | None:
        """Add a fragment to its call, and return what it adds."""
        function = as_dict(fragment.get("function"))
        details = function or as_dict(fragment.get("custom"))
        index = first_count(fragment.get("index"))
        call_id = optional_str(fragment.get("id"))
        name = as_str(details.get("name"))
        arguments = to_text(details.get("arguments", details.get("input")))

        call = self._find_continued_call(index, call_id, name, arguments)
        if call is None:
            if not (call_id or name or arguments):
                return None
            call = _PartialCall(index, is_custom=not function)
            self._calls.append(call)

        self._by_index[index] = call
        self._by_index[None] = call
        if call_id:
            call.id = call.id or call_id
            self._by_id[call_id] = call
        if name != call.name:  # A name may come in fragments, or be repeated in each.
            call.name += name
        call.signature = call.signature or _find_signature(fragment)
        if arguments:
            call.fragments.append(arguments)
        return CallDelta(id(call), call.id, call.name, arguments)

    def build(self) -> list[ToolCallPart]:
        return [call.build() for call in self._calls if not call.is_empty()]

    def _find_continued_call(
        self, index: int | None, call_id: str | None, name: str, arguments: str
    ) -> _PartialCall | None:
        """Find the call that a fragment belongs to. Return None if the fragment starts a new call."""
        call = self._by_id.get(call_id or "")
        is_known_by_id = call is not None and index in (None, call.index)
        if not is_known_by_id:
            call = self._by_index.get(index)
        if call is None or not call.name:
            return call

        # A new id alone proves nothing, since some providers send a new id with each fragment.
        has_new_id = not is_known_by_id and call_id and call.id and call_id != call.id
        if has_new_id and name:
            return None
        looks_like_a_start = name and (name != call.name or arguments.lstrip().startswith("{"))
        if (has_new_id or looks_like_a_start) and call.has_whole_arguments():
            return None
        return call
