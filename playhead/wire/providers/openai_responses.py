"""Reads OpenAI's Responses API."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, OtherPart, Part, RefusalPart, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.deltas import CallDelta, Delta, DeltaReader, Prose
from playhead.wire.errors import parse_error
from playhead.wire.neutral import Billing, ExtraUsage, ModelResponse, Prompt, build_units, sum_usages
from playhead.wire.options import find_conversation_id
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.openai_common import (
    parse_billing,
    parse_content,
    parse_image_units,
    parse_role,
    parse_tool,
    parse_tool_result,
    parse_usage,
)
from playhead.wire.providers.openai_responses_translation import OpenAIResponsesTranslation
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    build_other_part,
    first_count,
    optional_str,
    parse_arguments,
)

_TERMINAL_EVENTS = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.cancelled",
    "response.done",
)
_ITEM_ADDED = "response.output_item.added"
_ITEM_DONE = "response.output_item.done"
# The built-in tools that the client runs. The provider runs all other built-in tools itself.
_CLIENT_CALLS = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_CLIENT_OUTPUTS = tuple(f"{call}_output" for call in ("function_call", "custom_tool_call", *_CLIENT_CALLS))
_PROSE_EVENTS: dict[str, type[Prose]] = {
    "response.output_text.delta": TextPart,
    "response.refusal.delta": RefusalPart,
    "response.reasoning_text.delta": ThinkingPart,
    "response.reasoning_summary_text.delta": ThinkingPart,
}
_DEFAULT_IMAGE_MODEL = "gpt-image-1"


def _parse_instructions(value: Any) -> list[Message]:
    if not as_str(value):
        return []
    return [Message("system", (TextPart(value),))]


def _parse_item(value: Any) -> list[Message]:
    """Parse one item of a request's `input` or of a response's `output`."""
    if isinstance(value, str):
        return [Message("user", (TextPart(value),))]
    item = as_dict(value)
    if not item:
        return []
    kind = as_str(item.get("type")) or "message"
    if kind == "message":
        return [Message(parse_role(item.get("role")), tuple(parse_content(item.get("content"))))]
    if _is_hosted_shell_call(item):
        return [Message("assistant", (build_other_part(item),))]
    if kind in _CLIENT_OUTPUTS or (kind.endswith("_output") and _runs_on_client(item)):
        output = item.get("output", item.get("tools"))
        return [parse_tool_result(item.get("call_id"), output, is_error=item.get("status") == "failed")]
    if call := _parse_call(kind, item):
        return [Message("assistant", (call,))]
    if kind == "reasoning":
        return [Message("assistant", (_parse_reasoning(item),))]
    return [Message(parse_role(item.get("role", "assistant")), (build_other_part(item),))]


class OpenAIResponsesDeltaReader(DeltaReader):
    """Reads the output of a Responses stream."""

    def __init__(self) -> None:
        self._index = -1
        self._calls_with_fragments: set[int] = set()

    def read(self, event: Json) -> Iterator[Delta]:
        kind = as_str(event.get("type"))
        text = as_str(event.get("delta"))
        item = as_dict(event.get("item"))
        self._index = _find_item_index(event, self._index)
        if kind in _PROSE_EVENTS and text:
            yield _PROSE_EVENTS[kind](text)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            yield ThinkingPart("\n\n")
        elif kind == "response.function_call_arguments.delta" and text:
            self._calls_with_fragments.add(self._index)
            yield CallDelta(self._index, arguments=text)
        elif item.get("type") == "function_call":
            yield self._read_call(item, is_last=kind == _ITEM_DONE)

    def _read_call(self, item: Json, is_last: bool) -> CallDelta:
        arguments = ""
        if is_last and self._index not in self._calls_with_fragments:
            arguments = as_str(item.get("arguments"))
        return CallDelta(self._index, optional_str(item.get("call_id")), as_str(item.get("name")), arguments, is_last)


class OpenAIResponsesProvider(Provider):
    """OpenAI's Responses API."""

    name = "openai-responses"
    upstream = "openai"
    path_suffixes = ("/responses",)
    protocol_headers = ("openai-beta",)
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "instructions": _parse_instructions,
        "input": _parse_item,
        "tools": parse_tool,
    }
    credential_marker = b'"mcp"'
    output_field = "output"
    terminal_pattern = re.compile(rb'"response\.(?:completed|incomplete|failed|cancelled|done)"')
    delta_reader_class = OpenAIResponsesDeltaReader
    otel_api_type = "responses"
    keeps_history = True
    stores_every_response = True
    translation_class = OpenAIResponsesTranslation

    def build_prompt(
        self, request: Request, fields: Json, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Prompt:
        if any(tool.name == "shell" for tool in tools):
            messages = _reassign_hosted_shell_output(messages)
        return super().build_prompt(request, fields, messages, tools)

    def parse_response(self, document: Json) -> ModelResponse:
        usage, billing = _parse_usage_and_billing(document)
        status = optional_str(document.get("status"))
        error = parse_error(document)
        if error is None and status == "failed":
            error = parse_error({"error": "the response failed"})
        return ModelResponse(
            id=optional_str(document.get("id")),
            model=optional_str(document.get("model")),
            message=_parse_output(as_dicts(document.get("output"))),
            finish_reason=status,
            incomplete_reason=optional_str(as_dict(document.get("incomplete_details")).get("reason")),
            usage=usage,
            billing=billing,
            conversation=optional_str(as_dict(document.get("conversation")).get("id")),
            error=error,
            in_background=document.get("background") is True or status == "queued",
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        """Assemble a response from a stream. The terminal event repeats the whole response, so the output is rebuilt
        from the other events only if the terminal event is missing or has no output.
        """
        document: Json = {}
        error = None
        for event in events:
            document = as_dict(event.get("response")) or document
            error = error or parse_error(event)
        is_complete = any(event.get("type") in _TERMINAL_EVENTS for event in reversed(events))
        if not is_complete or not document.get("output"):
            document = document | {"output": _assemble_items(events)}
        response = self.parse_response(document)
        return replace(response, error=response.error or error, complete=is_complete)

    def has_output(self, event: Json) -> bool:
        kind = as_str(event.get("type"))
        if kind == _ITEM_ADDED:
            return as_dict(event.get("item")).get("type") == "function_call"
        if kind.endswith(".delta"):
            return bool(event.get("delta"))
        return kind == "response.completed"

    def find_history_id(self, body: Json) -> str | None:
        return optional_str(body.get("previous_response_id")) or find_conversation_id(body)

    def error_event(self, error_body: bytes) -> bytes:
        """Wrap an error in a stream event. The error's fields appear both at the top level and under `error`, since
        clients read either.
        """
        error = jsontext.loads(error_body)["error"]
        event = jsontext.dumps(error | {"type": "error", "error": error})
        return b"event: error\n" + super().error_event(event)


def _runs_on_client(item: Json) -> bool:
    return item.get("execution") == "client"


def _is_hosted_shell_call(item: Json) -> bool:
    environment = as_str(as_dict(item.get("environment")).get("type"))
    return item.get("type") == "shell_call" and environment.startswith("container")


def _parse_call(kind: str, item: Json) -> ToolCallPart | None:
    """Parse an item if it is a call that the client must run."""
    call_id = optional_str(item.get("call_id"))
    name = as_str(item.get("name"))
    namespace = optional_str(item.get("namespace"))
    if kind == "function_call":
        return ToolCallPart(call_id, name, parse_arguments(item.get("arguments")), namespace=namespace)
    if kind == "custom_tool_call":
        return ToolCallPart(call_id, name, as_str(item.get("input")), namespace=namespace)
    if kind in _CLIENT_CALLS or (kind.endswith("_call") and _runs_on_client(item)):
        values = map(item.get, ("action", "actions", "operation", "arguments"))
        arguments = parse_arguments(next(filter(None, values), None))
        return ToolCallPart(call_id, kind.removesuffix("_call"), arguments)
    return None


def _parse_reasoning(item: Json) -> ThinkingPart:
    blocks = as_dicts(item.get("content")) or as_dicts(item.get("summary"))
    text = "\n\n".join(as_str(block.get("text")) for block in blocks)
    return ThinkingPart(text, optional_str(item.get("encrypted_content")))


def _reassign_hosted_shell_output(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Make the output of a shell that the provider ran part of the model's turn.

    In a history, that output looks just like the result of a tool that the client ran.
    """
    hosted_ids = set()
    for message in messages:
        for part in message.parts:
            if isinstance(part, OtherPart) and part.kind == "shell_call":
                hosted_ids.add(as_str(as_dict(part.value).get("call_id")))
    if not hosted_ids:
        return messages

    def reassign(message: Message) -> Message:
        if message.role == "tool" and message.results[0].call_id in hosted_ids:
            return Message("assistant", (OtherPart("shell_call_output", message.results[0].text),))
        return message

    return tuple(map(reassign, messages))


def _parse_output(output: list[Json]) -> Message:
    """Join a response's items into one message. A call whose output is in the same response was run by the provider."""
    results = [item for item in output if as_str(item.get("type")).endswith("_output")]
    hosted_ids = {as_str(item.get("call_id")) for item in results} - {""}
    parts: list[Part] = []
    for item in output:
        if as_str(item.get("call_id")) in hosted_ids:
            parts.append(build_other_part(item))
            continue
        for message in _parse_item(item):
            parts += message.parts
    return Message("assistant", tuple(parts))


def _parse_usage_and_billing(document: Json) -> tuple[Usage, Billing]:
    """Read what the model used, and add the hosted tools, which are billed separately."""
    reported = as_dict(document.get("usage"))
    usage = parse_usage(reported)
    billing = parse_billing(reported, document.get("service_tier"))
    output = as_dicts(document.get("output"))
    kinds = [item.get("type") for item in output]

    units = billing.units | build_units(storage_searches=kinds.count("file_search_call"))
    if "web_search_call" in kinds:
        units["web_searches"] = _count_web_searches(document)

    unpriced = list(billing.unpriced)
    if "code_interpreter_call" in kinds or any(map(_is_hosted_shell_call, output)):
        unpriced.append("the hosted container")

    extras: tuple[ExtraUsage, ...] = ()
    images = _parse_image_usage(document)
    if images and usage.input_tokens is not None and usage.output_tokens is not None:
        extras = (images,)
        usage = sum_usages([usage, images.usage])
    elif "image_generation_call" in kinds:
        unpriced.append("the generated images")
    return usage, replace(billing, units=units, extras=extras, unpriced=tuple(unpriced))


def _count_web_searches(document: Json) -> int:
    """Count the billed searches. Opening a page, or finding text in a page, does not count as a search."""
    reported = first_count(as_dict(as_dict(document.get("tool_usage")).get("web_search")).get("num_requests"))
    if reported is not None:
        return reported
    calls = [item for item in as_dicts(document.get("output")) if item.get("type") == "web_search_call"]
    actions = [as_dict(call.get("action")).get("type", "search") for call in calls]
    return actions.count("search")


def _parse_image_usage(document: Json) -> ExtraUsage | None:
    reported = as_dict(as_dict(document.get("tool_usage")).get("image_gen"))
    if not first_count(reported.get("output_tokens")):
        return None
    tool = next((tool for tool in as_dicts(document.get("tools")) if tool.get("type") == "image_generation"), {})
    model = as_str(tool.get("model")) or _DEFAULT_IMAGE_MODEL
    return ExtraUsage(model, parse_usage(reported), parse_image_units(reported))


def _find_item_index(event: Json, latest_index: int) -> int:
    """Return the index of the item that an event belongs to. llama.cpp leaves the index out."""
    index = first_count(event.get("output_index"))
    if index is not None:
        return index
    if event.get("type") == _ITEM_ADDED:
        return latest_index + 1
    return latest_index


def _assemble_items(events: list[Json]) -> list[Json]:
    """Build the output items from the events that announce, fill and finish them."""
    started: dict[int, Json] = {}
    finished: dict[int, Json] = {}
    deltas: defaultdict[int, list[str]] = defaultdict(list)
    index = -1
    for event in events:
        kind = as_str(event.get("type"))
        index = _find_item_index(event, index)
        if kind == _ITEM_ADDED:
            started[index] = as_dict(event.get("item"))
        elif kind == _ITEM_DONE:
            finished[index] = as_dict(event.get("item"))
        elif kind.endswith(".delta") and "audio" not in kind:
            deltas[index].append(as_str(event.get("delta")))

    for index in deltas.keys() - finished.keys():
        item = started.get(index, {"role": "assistant"})
        text = "".join(deltas[index])
        # Each type of item reads only the one of these fields that applies to it.
        started[index] = item | {"content": [{"type": "output_text", "text": text}], "arguments": text, "input": text}
    return [item for _, item in sorted((started | finished).items())]
