"""Reads Anthropic's Messages API, on Anthropic's own host and on Vertex AI."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas.exchange import Fault, Request, get_header
from playhead.schemas.messages import MediaPart, Message, Part, Role, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.deltas import CallDelta, Delta, DeltaReader, Prose
from playhead.wire.errors import join_error_codes, parse_error
from playhead.wire.neutral import Billing, ExtraUsage, ModelResponse, build_terms, build_units, merge_usage, sum_usages
from playhead.wire.options import find_previous_message_id
from playhead.wire.providers.anthropic_translation import (
    DEFAULT_VERSION,
    UNKNOWN_USAGE,
    VERSION_HEADER,
    AnthropicTranslation,
)
from playhead.wire.providers.base import ItemParser, Provider, error_type
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    build_other_part,
    build_tool_result,
    first_count,
    limit_depth,
    optional_str,
    parse_arguments,
    sum_known,
    to_text,
    wrap_in_list,
)

# Claude Code starts its system prompt with this line, and the hash in it changes on every request.
_ATTRIBUTION = "x-anthropic-billing-header:"
_ROLES: dict[str, Role] = {"assistant": "assistant", "system": "system"}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json", "content", "encrypted_content")
_MAX_ITERATIONS = 1000
_ACCESS_ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}
_OVERLOADED_STATUS = 529


def _parse_system(value: Any) -> list[Message]:
    parts = []
    for part in _parse_content(value):
        if isinstance(part, TextPart):
            part = TextPart(strip_attribution(part.text))
        if part != TextPart(""):
            parts.append(part)
    if not parts:
        return []
    return [Message("system", tuple(parts))]


def _parse_message(value: Any) -> list[Message]:
    message = as_dict(value)
    if not message:
        return []
    role = _ROLES.get(as_str(message.get("role")), "user")
    return [Message(role, _parse_content(message.get("content")))]


def _parse_tool(value: Any) -> list[Tool]:
    definition = as_dict(value)
    name = as_str(definition.get("name")) or as_str(definition.get("type"))
    if not name:
        return []
    is_built_in = definition.get("type") not in (None, "custom")
    tool = Tool(
        name=name,
        description=as_str(definition.get("description")),
        parameters=limit_depth(definition.get("input_schema")),
        kind="built_in" if is_built_in else "function",
        deferred=definition.get("defer_loading") is True,
    )
    return [tool]


class AnthropicDeltaReader(DeltaReader):
    """Reads the output of a Messages stream."""

    def __init__(self) -> None:
        # By index, the input with which each open call was announced. It counts only if no fragment follows.
        self._announced_inputs: dict[int | None, str] = {}

    def read(self, event: Json) -> Iterator[Delta]:
        index = first_count(event.get("index"))
        match event.get("type"):
            case "content_block_start":
                yield from self._read_block(index, _parse_block(event.get("content_block")))
            case "content_block_delta":
                yield from self._read_fragment(index, as_dict(event.get("delta")))
            case "content_block_stop" if index in self._announced_inputs:
                yield CallDelta(index, arguments=self._announced_inputs.pop(index), is_last=True)

    def _read_block(self, index: int | None, part: Part) -> Iterator[Delta]:
        if isinstance(part, ToolCallPart):
            self._announced_inputs[index] = to_text(part.arguments)
            yield CallDelta(index, part.id, part.name)
        elif isinstance(part, Prose) and part.text:
            yield part

    def _read_fragment(self, index: int | None, delta: Json) -> Iterator[Delta]:
        if text := as_str(delta.get("text")):
            yield TextPart(text)
        if thinking := as_str(delta.get("thinking")):
            yield ThinkingPart(thinking)
        arguments = as_str(delta.get("partial_json"))
        if arguments and index in self._announced_inputs:  # A tool that the provider runs has such fragments too.
            self._announced_inputs[index] = ""
            yield CallDelta(index, arguments=arguments)


class AnthropicProvider(Provider):
    """Anthropic's Messages API."""

    name = "anthropic"
    upstream = "anthropic"
    path_suffixes = ("/v1/messages",)
    key_header = "x-api-key"
    default_headers = ((VERSION_HEADER, DEFAULT_VERSION),)
    protocol_headers = (VERSION_HEADER, "anthropic-beta")
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "system": _parse_system,
        "messages": _parse_message,
        "tools": _parse_tool,
    }
    flags_tool_errors = True
    credential_marker = b'"mcp_servers"'
    output_field = "content"
    terminal_pattern = re.compile(rb'"message_stop"')
    delta_reader_class = AnthropicDeltaReader
    price_list_id = "anthropic"
    has_explicit_cache = True
    keeps_history = True
    continuation_field = "thread"
    inherited_fields = ("system", "tools")
    translation_class = AnthropicTranslation

    def matches(self, request: Request, path: str) -> bool:
        if path.endswith(self.path_suffixes) or path == "/messages":
            return True
        if path.endswith("/messages"):  # Many other services have this path, so check a header too.
            return bool(get_header(request.headers, VERSION_HEADER))
        is_on_vertex = "/publishers/anthropic/" in path and path.endswith((":rawPredict", ":streamRawPredict"))
        return is_on_vertex and "/count-tokens:" not in path

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        return self.path_suffixes[0]  # The suffix already includes the version.

    def without_volatile_fields(self, body: Json) -> Json:
        """Remove `metadata.user_id` and Claude Code's attribution line."""
        metadata = body.get("metadata")
        if isinstance(metadata, dict):
            metadata.pop("user_id", None)
            if not metadata:
                del body["metadata"]
        system = body.get("system")
        if isinstance(system, str):
            body["system"] = strip_attribution(system)
        elif isinstance(system, list):
            body["system"] = _strip_attribution_blocks(system)
        return body

    def parse_response(self, document: Json) -> ModelResponse:
        usage, billing = _parse_usage_and_billing(as_dict(document.get("usage")))
        return ModelResponse(
            id=optional_str(document.get("id")),
            model=optional_str(document.get("model")),
            message=Message("assistant", _parse_content(document.get("content"))),
            finish_reason=optional_str(document.get("stop_reason")),
            usage=usage,
            billing=billing,
            error=parse_error(document),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        stream = _MessageAssembler()
        for event in events:
            stream.add(event)
        return replace(self.parse_response(stream.build()), error=stream.error, complete=stream.is_complete)

    def has_output(self, event: Json) -> bool:
        delta = as_dict(event.get("delta"))
        block = as_dict(event.get("content_block"))
        return any(map(delta.get, _DELTA_FIELDS)) or bool(block.get("name") or block.get("text"))

    def may_store_response(self, request_body: bytes) -> bool:
        return b'"thread"' in request_body

    def find_history_id(self, body: Json) -> str | None:
        return find_previous_message_id(body)

    def build_error(self, status: int, code: str, message: str) -> Json:
        kind = _ACCESS_ERROR_TYPES.get(status) or error_type(status)
        if code == "rate_limited":
            kind = "rate_limit_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error_body: bytes) -> bytes:
        return b"event: error\n" + super().error_event(error_body)

    def error_as_response(self, status: int, error: Json) -> tuple[int, Json]:
        if "overloaded" in join_error_codes(error):
            status = _OVERLOADED_STATUS
        return status, {"type": "error", "error": error}


def strip_attribution(system: str) -> str:
    """Remove Claude Code's attribution line from the start of a system text."""
    if system.startswith(_ATTRIBUTION):
        return system.partition("\n")[2]
    return system


def _strip_attribution_blocks(blocks: list[Any]) -> list[Any]:
    kept = []
    for block in blocks:
        text = as_str(as_dict(block).get("text"))
        if not text.startswith(_ATTRIBUTION):
            kept.append(block)
        elif rest := strip_attribution(text):
            kept.append(block | {"text": rest})
    return kept


def _parse_content(content: Any) -> tuple[Part, ...]:
    if content is None or content == "":
        return ()
    if isinstance(content, str):
        return (TextPart(content),)
    return tuple(map(_parse_block, wrap_in_list(content)))


def _parse_block(value: Any) -> Part:
    block = as_dict(value)
    match block.get("type"):
        case "text":
            return TextPart(as_str(block.get("text")))
        case "thinking" | "redacted_thinking":
            signature = optional_str(block.get("signature")) or optional_str(block.get("data"))
            return ThinkingPart(as_str(block.get("thinking")), signature)
        case "tool_use":
            arguments = parse_arguments(block.get("input"))
            return ToolCallPart(optional_str(block.get("id")), as_str(block.get("name")), arguments)
        case "tool_result":
            parts = _parse_content(limit_depth(block.get("content")))
            has_failed = block.get("is_error") is True or block.get("status") == "failed"
            return build_tool_result(block.get("tool_use_id"), parts, is_error=has_failed)
        case "image" | "document":
            return _parse_attachment(block)
    return build_other_part(value)


def _parse_attachment(block: Json) -> Part:
    source = as_dict(block.get("source"))
    if source.get("type") == "text":
        return TextPart(as_str(source.get("data")))
    return MediaPart(
        media_type=as_str(source.get("media_type")) or block["type"],
        url=optional_str(source.get("url")) or optional_str(source.get("file_id")),
        data=optional_str(source.get("data")),
    )


def _parse_usage_and_billing(reported: Json) -> tuple[Usage, Billing]:
    extras = []
    unpriced: tuple[str, ...] = ()
    for iteration in _find_uncounted_iterations(reported):
        # A model that declines before its first token is billed only for some of the reasons to decline.
        if iteration.get("type") == "message" and not iteration.get("output_tokens"):
            unpriced = ("an attempt that was declined, which may be billed",)
        else:
            model = optional_str(iteration.get("model"))
            extras.append(ExtraUsage(model, _parse_usage(iteration), _parse_units(iteration)))
    terms = build_terms(
        speed=optional_str(reported.get("speed")),
        inference_geo=optional_str(reported.get("inference_geo")),
        processing="batch" if reported.get("service_tier") == "batch" else None,
    )
    usage = _parse_usage(reported)
    if usage.input_tokens is not None and usage.output_tokens is not None:
        usage = sum_usages([usage, *(extra.usage for extra in extras)])
    return usage, Billing(_parse_units(reported), terms, tuple(extras), unpriced)


def _find_uncounted_iterations(reported: Json) -> list[Json]:
    """List the iterations that the top-level counts leave out: compactions, advisors and tries before a fallback."""
    iterations = as_dicts(reported.get("iterations"))[:_MAX_ITERATIONS]
    fallback = next((iteration for iteration in iterations if iteration.get("type") == "fallback_message"), None)

    def is_counted(iteration: Json) -> bool:
        if iteration.get("type") not in ("message", "fallback_message"):
            return False
        return fallback is None or iteration.get("model") == fallback.get("model")

    return [iteration for iteration in iterations if not is_counted(iteration)]


def _parse_usage(reported: Json) -> Usage:
    """Parse a usage.

    Anthropic reports cache reads and writes separately, and Playhead adds them to the input tokens.
    """
    cache_reads = first_count(reported.get("cache_read_input_tokens"))
    cache_writes = first_count(reported.get("cache_creation_input_tokens"))
    return Usage(
        input_tokens=sum_known(first_count(reported.get("input_tokens")), cache_reads, cache_writes),
        output_tokens=first_count(reported.get("output_tokens")),
        cached_tokens=cache_reads,
        cache_write_tokens=cache_writes,
        reasoning_tokens=first_count(as_dict(reported.get("output_tokens_details")).get("thinking_tokens")),
    )


def _parse_units(reported: Json) -> dict[str, int]:
    return build_units(
        cache_write_1h_tokens=first_count(as_dict(reported.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        web_searches=first_count(as_dict(reported.get("server_tool_use")).get("web_search_requests")),
    )


class _MessageAssembler:
    """Assembles a stream's events into the document that the same call would have returned without streaming."""

    def __init__(self) -> None:
        self.error: Fault | None = None
        self.is_complete = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int | None, Json] = {}
        self._fragments: defaultdict[tuple[int | None, str], list[str]] = defaultdict(list)  # by block and field

    def add(self, event: Json) -> None:
        index = first_count(event.get("index"))
        delta = as_dict(event.get("delta"))
        match event.get("type"):
            case "message_start":
                self._message |= as_dict(event.get("message"))
                usage = as_dict(self._message.get("usage"))
                if usage != UNKNOWN_USAGE:
                    self._usage |= usage
            case "content_block_start":
                self._blocks[index] = dict(as_dict(event.get("content_block")))
            case "content_block_delta":
                for name in _DELTA_FIELDS:
                    if fragment := as_str(delta.get(name)):
                        self._fragments[index, name].append(fragment)
            case "message_delta":
                self._message |= {name: value for name, value in delta.items() if value is not None}
                self._usage = _merge_closing_usage(self._usage, as_dict(event.get("usage")))
            case "message_stop":
                self.is_complete = True
            case _:
                self.error = self.error or parse_error(event)

    def build(self) -> Json:
        """Return the document. Call this once, after the last event."""
        for (index, name), fragments in self._fragments.items():
            block = self._blocks.setdefault(index, {"type": name})
            if name == "partial_json":
                block["input"] = parse_arguments("".join(fragments))
            else:
                block[name] = as_str(block.get(name)) + "".join(fragments)
        if not self._message.get("stop_reason") and not self.is_complete:
            self._usage.pop("output_tokens", None)  # The opening event's count is only a placeholder.
        content = [*as_dicts(self._message.get("content")), *self._blocks.values()]
        return self._message | {"content": content, "usage": self._usage}


def _merge_closing_usage(opening: Json, closing: Json) -> Json:
    """Merge a stream's last usage into its first.

    A closing input count of 0 usually means "not reported". The 0 is a real count if the event moves those tokens to
    the cache.
    """
    merged = merge_usage(opening, closing)
    before = _parse_usage(opening)
    after = _parse_usage(closing)
    was_cached = before.cached_tokens or before.cache_write_tokens
    accounts_for_input = (after.input_tokens or 0) >= (before.input_tokens or 0)
    if closing.get("input_tokens") == 0 and not was_cached and accounts_for_input:
        merged["input_tokens"] = 0
    return merged
