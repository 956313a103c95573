"""Reads Ollama's own API: chat, generate and embed.

A response is streamed unless the request says otherwise, as one JSON object on each line.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.messages import MediaPart, Message, Part, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.settings import OLLAMA_PORT
from playhead.schemas.steps import Usage
from playhead.schemas.urls import is_http_url
from playhead.wire import options, streams
from playhead.wire.deltas import Delta, DeltaReader, EventSplitter
from playhead.wire.errors import parse_error
from playhead.wire.neutral import ModelResponse, Prompt
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.ollama_translation import OllamaChatTranslation, OllamaGenerateTranslation
from playhead.wire.providers.openai_common import parse_role, parse_tool
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    build_tool_result,
    first_count,
    optional_str,
    parse_arguments,
    to_text,
    wrap_in_list,
)

# Ollama's images come without a type. These are the first bytes of each format, in base64.
_IMAGE_TYPES = {"iVBORw": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_EVERY_ADDRESS = ("0.0.0.0", "::")
_BARE_IPV6_ADDRESS = re.compile(r"[0-9A-Fa-f]*(?::[0-9A-Fa-f]*){2,7}")


def _parse_message(value: Any) -> list[Message]:
    message = as_dict(value)
    if not message:
        return []
    role = as_str(message.get("role")).lower()
    parts = _parse_parts(message)
    if role == "tool":
        name = message.get("tool_name") or message.get("name")
        return [Message("tool", (build_tool_result(message.get("tool_call_id"), parts, name),))]
    return [Message(parse_role(role), tuple(parts))]


def _parse_parts(message: Json) -> list[Part]:
    parts: list[Part] = []
    if thinking := as_str(message.get("thinking")):
        parts.append(ThinkingPart(thinking))
    if text := to_text(message.get("content")):
        parts.append(TextPart(text))
    parts += _parse_images(message.get("images"))
    for call in as_dicts(message.get("tool_calls")):
        function = as_dict(call.get("function"))
        arguments = parse_arguments(function.get("arguments"))
        parts.append(ToolCallPart(optional_str(call.get("id")), as_str(function.get("name")), arguments))
    return parts


def _parse_images(value: Any) -> list[MediaPart]:
    images = filter(None, map(as_str, wrap_in_list(value)))
    return [MediaPart(_detect_image_type(data), data=data) for data in images]


def _detect_image_type(data: str) -> str:
    for start, media_type in _IMAGE_TYPES.items():
        if data.startswith(start):
            return media_type
    return "image"


def _parse_system_text(value: Any) -> list[Message]:
    if not as_str(value):
        return []
    return [Message("system", (TextPart(value),))]


def _parse_user_text(value: Any) -> list[Message]:
    if not as_str(value):
        return []
    return [Message("user", (TextPart(value),))]


def _parse_user_image(value: Any) -> list[Message]:
    return [Message("user", (image,)) for image in _parse_images(value)]


def _parse_output(event: Json) -> list[Part]:
    """Parse the output in a response or in one line of a stream. Only chat wraps its output in a message."""
    if "message" in event:
        return _parse_parts(as_dict(event["message"]))
    return _parse_parts(
        {"thinking": event.get("thinking"), "content": event.get("response"), "images": event.get("image")}
    )


def _join_output(events: list[Json]) -> Message:
    parts: list[Part] = []
    for event in events:
        parts += _parse_output(event)
    joined: list[Part] = []
    if thinking := "".join(part.text for part in parts if isinstance(part, ThinkingPart)):
        joined.append(ThinkingPart(thinking))
    if text := "".join(part.text for part in parts if isinstance(part, TextPart)):
        joined.append(TextPart(text))
    joined += [part for part in parts if not isinstance(part, ThinkingPart | TextPart)]
    return Message("assistant", tuple(joined))


def _parse_usage(document: Json) -> Usage:
    return Usage(
        input_tokens=first_count(document.get("prompt_eval_count")),
        output_tokens=first_count(document.get("eval_count")),
        cached_tokens=first_count(document.get("prompt_eval_cached_count")),
    )


def _context_id(context: Any) -> str | None:
    """Make an id of generate's `context`: the tokens of a response, which a client sends back to continue from it."""
    if not as_list(context):
        return None
    return "context-" + hashlib.sha256(to_text(context).encode()).hexdigest()[:32]


def _is_one_line(body: bytes) -> bool:
    """Whether a body is a single line of a stream. A response that is not streamed does not end in a line break."""
    return body.startswith(b"{") and body.find(b"\n") == len(body) - 1


class OllamaDeltaReader(DeltaReader):
    """Reads the lines of a stream. Each tool call arrives whole."""

    def read(self, event: Json) -> Iterator[Delta]:
        for part in _parse_output(event):
            if isinstance(part, ThinkingPart | TextPart | ToolCallPart):
                yield part


class OllamaProvider(Provider):
    """What all of Ollama's endpoints have in common."""

    upstream = "ollama"
    price_list_id = None
    input_field: ClassVar[str]
    """The field that the model reads. A request without it only loads or unloads the model."""

    def matches(self, request: Request, path: str) -> bool:
        """Check the body too, since many other services have these paths."""
        return path.endswith(self.path_suffixes) and options.may_have_fields(request.body, "model", self.input_field)

    def complete_url(self, address: str) -> str:
        """Read an address as Ollama's clients read `OLLAMA_HOST`, where the scheme, host and port are all optional."""
        scheme, separator, rest = address.strip("\"' ").rpartition("://")
        if _BARE_IPV6_ADDRESS.fullmatch(rest):
            rest = f"[{rest}]"
        elif rest.startswith(":"):
            rest = f"127.0.0.1{rest}"
        url = f"{scheme or 'http'}://{rest}"
        if not is_http_url(url):
            return address

        parts = urlsplit(url)
        host = parts.netloc
        if not separator and parts.port is None:
            host = f"{host.removesuffix(':')}:{OLLAMA_PORT}"
        if parts.hostname in _EVERY_ADDRESS:  # Ollama's server reads the same variable, to know where to listen.
            host = re.sub(r"0\.0\.0\.0|\[::\]", "127.0.0.1", host)
        return parts._replace(netloc=host).geturl()

    def is_offered_at(self, base_url: str) -> bool:
        """Under `/v1`, Ollama offers only other providers' APIs."""
        return not base_url.rstrip("/").endswith("/v1")

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        return self.path_suffixes[0]

    def asks_for_stream(self, request: Request, fields: Json) -> bool:
        return not self.is_embedding and fields.get("stream") is not False

    def parse_response(self, document: Json) -> ModelResponse:
        return replace(self.parse_stream([document]), complete=document.get("done") is not False)

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        document: Json = {}
        for event in events:
            document |= event
        return ModelResponse(
            id=_context_id(document.get("context")),
            model=optional_str(document.get("model")),
            message=_join_output(events),
            finish_reason=optional_str(document.get("done_reason")),
            usage=_parse_usage(document),
            error=parse_error(document),
            complete=document.get("done") is True,
        )

    def has_output(self, event: Json) -> bool:
        return bool(_parse_output(event))

    def is_stream(self, body: bytes) -> bool:
        return _is_one_line(body) or super().is_stream(body)

    def iter_events(self, body: bytes) -> Iterator[streams.JsonEvent]:
        if _is_one_line(body):
            return streams.iter_json_lines(body)
        return super().iter_events(body)

    def create_splitter(self) -> EventSplitter:
        return streams.LineSplitter()

    def build_error(self, status: int, code: str, message: str) -> Json:
        return {"error": message}

    def error_event(self, error_body: bytes) -> bytes:
        return error_body + b"\n"

    def error_as_response(self, status: int, error: Json) -> tuple[int, Json]:
        return status, {"error": as_str(error.get("message")) or jsontext.dumps(error).decode()}


class OllamaChatProvider(OllamaProvider):
    """Ollama's `/api/chat`."""

    name = "ollama"
    path_suffixes = ("/api/chat",)
    input_field = "messages"
    prompt_fields: ClassVar[dict[str, ItemParser]] = {"messages": _parse_message, "tools": parse_tool}
    output_field = "message"
    delta_reader_class = OllamaDeltaReader
    translation_class = OllamaChatTranslation


class OllamaGenerateProvider(OllamaProvider):
    """Ollama's `/api/generate`, which takes one prompt and no tools."""

    name = "ollama-generate"
    path_suffixes = ("/api/generate",)
    input_field = "prompt"
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "system": _parse_system_text,
        "images": _parse_user_image,
        "prompt": _parse_user_text,
    }
    option_fields = frozenset({"model", "options", "context"})
    output_field = "done"
    otel_operation = "text_completion"
    continuation_field = "context"
    delta_reader_class = OllamaDeltaReader
    translation_class = OllamaGenerateTranslation

    def build_prompt(
        self, request: Request, fields: Json, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Prompt:
        prompt = super().build_prompt(request, fields, messages, tools)
        return replace(prompt, continues=_context_id(fields.get("context")))

    def describe_unrecorded_context(self, body: Json) -> str | None:
        if body.get("context"):
            return "its history is in `context`, as tokens that only the recorded model can read"
        return None


class OllamaEmbedProvider(OllamaProvider):
    """Ollama's `/api/embed`, and the older `/api/embeddings`."""

    name = "ollama-embed"
    is_embedding = True
    path_suffixes = ("/api/embed",)
    input_field = "input"
    prompt_fields: ClassVar[dict[str, ItemParser]] = {"input": _parse_user_text, "prompt": _parse_user_text}
    output_field = "embeddings"
    otel_operation = "embeddings"

    def matches(self, request: Request, path: str) -> bool:
        if path.endswith("/api/embeddings"):  # With `input` in place of `prompt`, this is OpenAI's API.
            return options.may_have_fields(request.body, "model", "prompt")
        return super().matches(request, path)

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        return original[original.rfind("/api/") :]

    def parse_response(self, document: Json) -> ModelResponse:
        response = super().parse_response(document)
        if document.get("embedding"):  # The older endpoint returns nothing else.
            return replace(response, finish_reason="stop")
        return response

    def is_stream(self, body: bytes) -> bool:
        return streams.is_stream(body)
