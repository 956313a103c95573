"""OpenAI's Responses API."""

import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from playhead.schemas.messages import Message, OtherPart, Part, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.runs import Usage
from playhead.wire.billing import Billing, ExtraUsage, sum_of, units_of
from playhead.wire.errors import error_in
from playhead.wire.providers.base import Dialect, ModelResponse
from playhead.wire.providers.openai_content import (
    image_units,
    read_billing,
    read_content,
    read_result,
    read_tool,
    read_usage,
    role_of,
)
from playhead.wire.values import Json, arguments, count, obj, objects, other, text, word

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled", "response.done")
_CLIENT_CALLS = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_CLIENT_OUTPUTS = tuple(f"{call}_output" for call in ("function_call", "custom_tool_call", *_CLIENT_CALLS))
_USUAL_IMAGE_MODEL = "gpt-image-1"


def _read_instructions(value: Any) -> list[Message]:
    return [Message("system", (TextPart(value),))] if text(value) else []


def read_item(value: Any) -> list[Message]:
    if isinstance(value, str):
        return [Message("user", (TextPart(value),))]
    item = obj(value)
    kind = text(item.get("type")) or "message"
    call_id, by_client = word(item.get("call_id")), item.get("execution") == "client"
    namespace = word(item.get("namespace"))
    part: ToolCallPart | ThinkingPart
    if kind == "message":
        return [Message(role_of(item.get("role")), tuple(read_content(item.get("content"))))] if item else []
    if _is_a_hosted_shell_call(item):
        return [Message("assistant", (other(item),))]
    if kind in _CLIENT_OUTPUTS or (kind.endswith("_output") and by_client):
        output = item.get("output", item.get("tools"))
        return [read_result(call_id, output, is_error=item.get("status") == "failed")]
    if kind == "function_call":
        part = ToolCallPart(call_id, text(item.get("name")), arguments(item.get("arguments")), namespace=namespace)
    elif kind == "custom_tool_call":
        part = ToolCallPart(call_id, text(item.get("name")), text(item.get("input")), namespace=namespace)
    elif kind in _CLIENT_CALLS or (kind.endswith("_call") and by_client):
        given = next((item[name] for name in ("action", "actions", "operation", "arguments") if item.get(name)), None)
        part = ToolCallPart(call_id, kind.removesuffix("_call"), arguments(given))
    elif kind == "reasoning":
        blocks = objects(item.get("content")) or objects(item.get("summary"))
        part = ThinkingPart(
            "\n\n".join(text(block.get("text")) for block in blocks), word(item.get("encrypted_content"))
        )
    else:
        return [Message(role_of(item.get("role", "assistant")), (other(item),))]
    return [Message("assistant", (part,))]


def _is_a_hosted_shell_call(item: Json) -> bool:
    return item.get("type") == "shell_call" and text(obj(item.get("environment")).get("type")).startswith("container")


def without_hosted_results(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A history repeats the output of a shell that the provider ran. That is part of the model's turn."""
    blocks = (part for message in messages for part in message.parts if isinstance(part, OtherPart))
    hosted = {text(obj(block.value).get("call_id")) for block in blocks if block.kind == "shell_call"}

    def as_read(message: Message) -> Message:
        if message.role == "tool" and message.results[0].call_id in hosted:
            return Message("assistant", (OtherPart("shell_call_output", message.results[0].text),))
        return message

    return tuple(map(as_read, messages)) if hosted else messages


def _read_output(output: list[Json]) -> Message:
    """A call whose output is in the same reply was run by the provider."""
    answered = {text(item.get("call_id")) for item in output if text(item.get("type")).endswith("_output")} - {""}
    parts: list[Part] = []
    for item in output:
        if text(item.get("call_id")) in answered:
            parts.append(other(item))
        else:
            parts += (part for message in read_item(item) for part in message.parts)
    return Message("assistant", tuple(parts))


def _read_reply(document: Json) -> ModelResponse:
    usage, billing = _read_spending(document)
    status = word(document.get("status"))
    failure = {"error": "the response failed"} if status == "failed" else {}
    return ModelResponse(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=_read_output(objects(document.get("output"))),
        finish_reason=status,
        unfinished_because=word(obj(document.get("incomplete_details")).get("reason")),
        usage=usage,
        billing=billing,
        conversation=word(obj(document.get("conversation")).get("id")),
        error=error_in(document) or error_in(failure),
        in_background=document.get("background") is True or status == "queued",
    )


def _read_spending(document: Json) -> tuple[Usage, Billing]:
    """The hosted tools are billed beside the model."""
    reported, output = obj(document.get("usage")), objects(document.get("output"))
    usage, billing = read_usage(reported), read_billing(reported, document.get("service_tier"))
    kinds = [item.get("type") for item in output]
    units = billing.units | units_of(storage_searches=kinds.count("file_search_call"))
    if "web_search_call" in kinds:
        units["web_searches"] = _web_searches(document)
    unpriced = list(billing.unpriced)
    if "code_interpreter_call" in kinds or any(map(_is_a_hosted_shell_call, output)):
        unpriced.append("the hosted container")
    extras: tuple[ExtraUsage, ...] = ()
    if (images := _image_usage(document)) and usage.input_tokens is not None and usage.output_tokens is not None:
        extras, usage = (images,), sum_of([usage, images.usage])
    elif "image_generation_call" in kinds:
        unpriced.append("the generated images")
    return usage, replace(billing, units=units, extras=extras, unpriced=tuple(unpriced))


def _web_searches(document: Json) -> int:
    """Opening a page, or finding something in it, is no search."""
    reported = count(obj(obj(document.get("tool_usage")).get("web_search")).get("num_requests"))
    if reported is not None:
        return reported
    calls = (item for item in objects(document.get("output")) if item.get("type") == "web_search_call")
    return sum(obj(call.get("action")).get("type", "search") == "search" for call in calls)


def _image_usage(document: Json) -> ExtraUsage | None:
    reported = obj(obj(document.get("tool_usage")).get("image_gen"))
    if not count(reported.get("output_tokens")):
        return None
    tool = next((tool for tool in objects(document.get("tools")) if tool.get("type") == "image_generation"), {})
    return ExtraUsage(word(tool.get("model")) or _USUAL_IMAGE_MODEL, read_usage(reported), image_units(reported))


def _read_stream(events: list[Json]) -> ModelResponse:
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
