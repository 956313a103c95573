"""Reads Amazon Bedrock's Converse API, and Claude's own bodies as Bedrock's InvokeModel takes them.

Both forms are the API `bedrock`. They are told apart by shape: Claude's blocks and events have a `type`, and those of
Converse are objects whose one key is their type. Claude's are handed to the `anthropic` module.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault, Request
from playhead.schemas.messages import MediaPart, Message, Part, Role, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.settings import BEDROCK
from playhead.schemas.steps import Usage
from playhead.wire import frames, paths
from playhead.wire.deltas import CallDelta, Delta, DeltaReader, EventSplitter
from playhead.wire.errors import parse_error
from playhead.wire.neutral import Billing, ModelResponse, Prompt, build_terms, build_units
from playhead.wire.providers.anthropic import AnthropicProvider
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.bedrock_translation import (
    MODEL_ID,
    VERSION_FIELD,
    ConverseTranslation,
    InvokeTranslation,
    find_model_id,
    may_be_made_by,
)
from playhead.wire.translation.base import Translation
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    build_other_part,
    build_tool_result,
    first_count,
    limit_depth,
    load_object,
    optional_str,
    parse_arguments,
    sum_known,
    to_text,
    wrap_in_list,
)

_GUARDRAIL_HEADER = "x-amzn-bedrock-guardrailidentifier"
_CLAUDE = AnthropicProvider()
_ENCODED_CALL = re.compile(r"/model/.+/(?P<operation>[\w-]+)/?$")
_ROLES: dict[str, Role] = {"assistant": "assistant", "system": "system"}
_MEDIA_KINDS = ("image", "video", "audio", "document")
_DOCUMENT_TYPES = {"txt": "text/plain", "md": "text/markdown", "csv": "text/csv", "html": "text/html"}
_EXCEPTIONS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_STREAM_EXCEPTIONS = ("ThrottlingException", "ValidationException", "ServiceUnavailableException")


def _is_claude_content(content: Any) -> bool:
    return isinstance(content, str) or any("type" in block for block in as_dicts(wrap_in_list(content)))


def _parse_system(value: Any) -> list[Message | Tool]:
    if _is_claude_content(value):
        return _CLAUDE.parse_field("system", value)
    parts = _parse_content([value] if value else [])
    return [Message("system", parts)] if parts else []


def _parse_message(value: Any) -> list[Message | Tool]:
    message = as_dict(value)
    if not message or _is_claude_content(message.get("content")):
        return _CLAUDE.parse_field("messages", value)
    role = _ROLES.get(as_str(message.get("role")), "user")
    return [Message(role, _parse_content(message.get("content")))]


def _parse_tool_config(value: Any) -> list[Tool]:
    tools = []
    for entry in as_dicts(as_dict(value).get("tools")):
        spec = as_dict(entry.get("toolSpec"))
        if name := as_str(spec.get("name")):
            schema = limit_depth(as_dict(spec.get("inputSchema")).get("json"))
            tools.append(Tool(name, as_str(spec.get("description")), schema))
        elif name := as_str(as_dict(entry.get("systemTool")).get("name")):
            tools.append(Tool(name, "", None, kind="built_in"))
    return tools


class BedrockDeltaReader(DeltaReader):
    """Reads the output of a stream in either form as it arrives."""

    def __init__(self) -> None:
        self._claude = _CLAUDE.delta_reader_class()
        self._open_calls: set[int | None] = set()

    def read(self, event: Json) -> Iterable[Delta]:
        if "type" in event:
            return self._claude.read(event)
        kind, fields = _split_union(event)
        index = first_count(fields.get("contentBlockIndex"))
        call = as_dict(as_dict(fields.get("start")).get("toolUse"))
        delta = as_dict(fields.get("delta"))
        if call and not _is_run_by_bedrock(call):
            self._open_calls.add(index)
            return [CallDelta(index, optional_str(call.get("toolUseId")), as_str(call.get("name")))]
        if index in self._open_calls:
            arguments = as_str(as_dict(delta.get("toolUse")).get("input"))
            return [CallDelta(index, arguments=arguments, is_last=kind == "contentBlockStop")]
        if text := as_str(delta.get("text")):
            return [TextPart(text)]
        if thinking := as_str(as_dict(delta.get("reasoningContent")).get("text")):
            return [ThinkingPart(thinking)]
        return []


class BedrockProvider(Provider):
    """Amazon Bedrock's Converse and ConverseStream, and InvokeModel for Claude."""

    name = "bedrock"
    upstream = BEDROCK
    path_suffixes = ("/converse", "/converse-stream", "/invoke", "/invoke-with-response-stream")
    # InvokeModel names its guardrail in headers, where Converse has a field.
    protocol_headers = (_GUARDRAIL_HEADER, "x-amzn-bedrock-guardrailversion")
    essential_headers = (_GUARDRAIL_HEADER,)
    has_model_in_body = False
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "system": _parse_system,
        "messages": _parse_message,
        "toolConfig": _parse_tool_config,
        "tools": _CLAUDE.prompt_fields["tools"],
    }
    flags_tool_errors = True
    output_field = "output"
    delta_reader_class = BedrockDeltaReader
    price_list_id = "aws"
    model_pattern = MODEL_ID
    has_explicit_cache = True
    translation_class = ConverseTranslation

    def matches(self, request: Request, path: str) -> bool:
        call = paths.BEDROCK_CALL.search(path) if path.endswith(self.path_suffixes) else None
        if not call:
            return False
        # InvokeModel takes each maker's own body, and only Anthropic's is read.
        model = call["model"]
        is_bedrocks_name = model.startswith("arn:") or find_model_id(model) is not None
        return call["operation"].startswith("converse") or (is_bedrocks_name and may_be_made_by(model, "anthropic"))

    def is_offered_at(self, base_url: str) -> bool:
        return not base_url.rstrip("/").endswith("/v1")  # That is where Bedrock offers OpenAI's API.

    def model_in_path(self, request: Request) -> str | None:
        call = paths.BEDROCK_CALL.search(paths.bare_path(request))
        return call["model"] if call else None

    def retarget_path(self, path: str, model: str, other_base_url: str | None) -> str:
        endpoint, question_mark, query = path.partition("?")
        call = _ENCODED_CALL.search(endpoint)
        if not call:
            return path
        prefix = endpoint[: call.start()] if other_base_url is None else ""
        return f"{prefix}/model/{quote(model, safe='')}/{call['operation']}{question_mark}{query}"

    def build_prompt(
        self, request: Request, fields: Json, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Prompt:
        prompt = super().build_prompt(request, fields, messages, tools)
        choice = as_dict(as_dict(fields.get("toolConfig")).get("toolChoice"))
        model = self.model_in_path(request)
        return replace(
            prompt,
            model=model,
            needs_a_tool=prompt.needs_a_tool or "any" in choice,
            forces_a_tool=prompt.forces_a_tool or "tool" in choice or ("any" in choice and len(tools) == 1),
            hidden_tools=":prompt/" in (model or ""),  # A managed prompt may bring its own tools.
        )

    def without_volatile_fields(self, body: Json) -> Json:
        return _CLAUDE.without_volatile_fields(body)

    def parse_response(self, document: Json) -> ModelResponse:
        if "content" in document or "type" in document:
            return _CLAUDE.parse_response(document)
        message = as_dict(as_dict(document.get("output")).get("message"))
        router = as_dict(as_dict(document.get("trace")).get("promptRouter"))
        return ModelResponse(
            model=optional_str(router.get("invokedModelId")),
            message=Message("assistant", _parse_content(message.get("content"))),
            finish_reason=optional_str(document.get("stopReason")),
            usage=_parse_usage(as_dict(document.get("usage"))),
            billing=_parse_billing(document),
            error=parse_error(document),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        if any("type" in event for event in events):
            return _CLAUDE.parse_stream(events)
        stream = _ConverseAssembler()
        for event in events:
            stream.add(event)
        return replace(self.parse_response(stream.build()), error=stream.error, complete=stream.is_complete)

    def has_output(self, event: Json) -> bool:
        if "type" in event:
            return _CLAUDE.has_output(event)
        _, fields = _split_union(event)
        return any(as_dict(fields.get("delta") or fields.get("start")).values())

    def create_splitter(self) -> EventSplitter:
        return frames.FrameSplitter()

    def list_billed_models(self, reported: str | None, requested: str | None) -> tuple[str, ...]:
        """Put Bedrock's own id first. Only that tells a global profile from a regional one, which costs more."""
        names = super().list_billed_models(reported, requested)
        model_ids = filter(None, map(find_model_id, names))
        return tuple(dict.fromkeys([*model_ids, *names]))

    def build_error(self, status: int, code: str, message: str) -> Json:
        usual = "InternalServerException" if status >= 500 else "ValidationException"
        return {"__type": _EXCEPTIONS.get(status, usual), "message": message}

    def error_event(self, error_body: bytes) -> bytes:
        error = load_object(error_body)
        name = as_str(error.get("__type"))
        if name not in _STREAM_EXCEPTIONS:
            name = "ModelStreamErrorException"
        return frames.encode_exception(name[0].lower() + name[1:], jsontext.dumps({"message": error.get("message")}))

    def error_as_response(self, status: int, error: Json) -> tuple[int, Json]:
        return status, self.build_error(status, "", as_str(error.get("message")))

    def translation_for(self, body: Json) -> Translation | None:
        if VERSION_FIELD in body:
            return InvokeTranslation(self)
        return self.translation


def _split_union(value: Any) -> tuple[str, Json]:
    """Return the one key of a block or an event, and the object under it."""
    for kind, fields in as_dict(value).items():
        return kind, as_dict(fields)
    return "", {}


def _is_run_by_bedrock(call: Json) -> bool:
    return call.get("type") == "server_tool_use"


def _parse_content(content: Any) -> tuple[Part, ...]:
    """Parse blocks. Cache points are left out, since clients move them from one request to the next."""
    blocks = [block for block in as_list(content) if "cachePoint" not in as_dict(block)]
    bedrocks_calls = {_find_call_id(block) for block in blocks if _is_run_by_bedrock(_split_union(block)[1])}
    parts: list[Part] = []
    for block in blocks:
        if bedrocks_calls and _find_call_id(block) in bedrocks_calls:
            parts.append(build_other_part(block))
        else:
            parts.append(_parse_block(block))
    return tuple(parts)


def _find_call_id(block: Any) -> str:
    return as_str(_split_union(block)[1].get("toolUseId"))


def _parse_block(block: Any) -> Part:
    kind, fields = _split_union(block)
    match kind:
        case "text" | "json":
            return TextPart(to_text(block[kind]))
        case "toolUse":
            arguments = parse_arguments(fields.get("input"))
            return ToolCallPart(optional_str(fields.get("toolUseId")), as_str(fields.get("name")), arguments)
        case "toolResult":
            parts = _parse_content(limit_depth(fields.get("content")))
            return build_tool_result(fields.get("toolUseId"), parts, is_error=fields.get("status") == "error")
        case "reasoningContent":
            reasoning = as_dict(fields.get("reasoningText"))
            signature = optional_str(reasoning.get("signature")) or optional_str(fields.get("redactedContent"))
            return ThinkingPart(as_str(reasoning.get("text")), signature)
        case "guardContent" if "text" in fields:
            return TextPart(as_str(as_dict(fields["text"]).get("text")))
        case "guardContent" if "image" in fields:
            return _parse_attachment("image", as_dict(fields["image"]))
        case "citationsContent":
            return TextPart(_join_texts(fields.get("content")))
        case _ if kind in _MEDIA_KINDS:
            return _parse_attachment(kind, fields)
    return build_other_part(block)


def _join_texts(blocks: Any) -> str:
    return "".join(as_str(block.get("text")) for block in as_dicts(blocks))


def _parse_attachment(kind: str, fields: Json) -> Part:
    source = as_dict(fields.get("source"))
    if text := as_str(source.get("text")) or _join_texts(source.get("content")):
        return TextPart(text)
    file_format = as_str(fields.get("format"))
    media_type = f"{kind}/{file_format}"
    if kind == "document":
        media_type = _DOCUMENT_TYPES.get(file_format, f"application/{file_format}")
    url = optional_str(as_dict(source.get("s3Location")).get("uri"))
    return MediaPart(media_type, url=url, data=optional_str(source.get("bytes")))


def _parse_usage(reported: Json) -> Usage:
    """Parse a usage. Bedrock reports cache reads and writes separately, and Playhead adds them to the input tokens."""
    cache_reads = first_count(reported.get("cacheReadInputTokens"), reported.get("cacheReadInputTokenCount"))
    cache_writes = first_count(reported.get("cacheWriteInputTokens"), reported.get("cacheWriteInputTokenCount"))
    return Usage(
        input_tokens=sum_known(first_count(reported.get("inputTokens")), cache_reads, cache_writes),
        output_tokens=first_count(reported.get("outputTokens")),
        cached_tokens=cache_reads,
        cache_write_tokens=cache_writes,
    )


def _parse_billing(document: Json) -> Billing:
    details = as_dicts(as_dict(document.get("usage")).get("cacheDetails"))
    hour_writes = [first_count(detail.get("inputTokens")) for detail in details if detail.get("ttl") == "1h"]
    terms = build_terms(
        service_tier=optional_str(as_dict(document.get("serviceTier")).get("type")),
        speed=optional_str(as_dict(document.get("performanceConfig")).get("latency")),
    )
    return Billing(build_units(cache_write_1h_tokens=sum_known(*hour_writes)), terms)


class _StreamedBlock:
    """The fragments of one block of a ConverseStream."""

    def __init__(self) -> None:
        self.start: Json = {}
        self.deltas: defaultdict[str, list[Any]] = defaultdict(list)  # by kind

    def build(self) -> Json | None:
        """Return the block as Converse would have sent it whole, or None if it has no content."""
        kind, fields = _split_union(self.start)
        if kind == "toolUse":
            return {kind: fields | {"input": self._join(kind, "input")}}
        if kind == "toolResult":
            return {kind: fields | {"content": [item for delta in self.deltas[kind] for item in as_list(delta)]}}
        if kind:
            return self.start
        if "reasoningContent" in self.deltas:
            reasoning = {name: self._join("reasoningContent", name) for name in ("text", "signature")}
            hidden = self._join("reasoningContent", "redactedContent")
            return {"reasoningContent": {"reasoningText": reasoning, "redactedContent": hidden}}
        text = "".join(map(as_str, self.deltas["text"]))
        return {"text": text} if text else None

    def _join(self, kind: str, name: str) -> str:
        return "".join(as_str(delta.get(name)) for delta in as_dicts(self.deltas[kind]))


class _ConverseAssembler:
    """Assembles a stream's events into the document that the same call would have returned without streaming."""

    def __init__(self) -> None:
        self.error: Fault | None = None
        self.is_complete = False
        self._fields: Json = {}
        self._blocks: defaultdict[int | None, _StreamedBlock] = defaultdict(_StreamedBlock)

    def add(self, event: Json) -> None:
        kind, fields = _split_union(event)
        index = first_count(fields.get("contentBlockIndex"))
        match kind:
            case "contentBlockStart":
                self._blocks[index].start = as_dict(fields.get("start"))
            case "contentBlockDelta":
                for name, delta in as_dict(fields.get("delta")).items():
                    self._blocks[index].deltas[name].append(delta)
            case "messageStop":
                self._fields |= fields
                self.is_complete = True
            case "metadata":
                self._fields |= fields
            case _:
                self.error = self.error or parse_error(event)

    def build(self) -> Json:
        content = filter(None, (block.build() for block in self._blocks.values()))
        return self._fields | {"output": {"message": {"content": list(content)}}}
