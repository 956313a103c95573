"""Prompts, answers and tools' data as attributes, for those who ask for them."""

from collections.abc import Iterator, Sequence
from typing import Any

from playhead.recorder.telemetry.conventions import Attributes
from playhead.schemas import jsontext
from playhead.schemas.messages import (
    MediaPart,
    Message,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.runs import Step
from playhead.wire.dialect import Prompt

_LONGEST_TEXT = 16_000
_LONGEST_HISTORY = 64_000  # every call resends it, so the oldest messages are left out


def of_model_call(step: Step, prompt: Prompt | None) -> Attributes:
    messages = prompt.messages if prompt else ()
    system = [_part(part) for message in messages if message.role == "system" for part in message.parts]
    said: list[Part] = [ThinkingPart(step.reasoning)] * bool(step.reasoning)
    said += [TextPart(text) for text in (step.text, step.refusal) if text]
    said += [ToolCallPart(call.id, call.name, call.arguments) for call in step.tool_calls]
    answer = _message(Message("assistant", tuple(said))) | {"finish_reason": step.finish_reason or "error"}
    history = list(_latest([message for message in messages if message.role != "system"]))
    return {
        "gen_ai.system_instructions": _json(system) if system else None,
        "gen_ai.input.messages": f"[{','.join(reversed(history))}]" if history else None,
        "gen_ai.output.messages": _json([answer]) if said else None,
    }


def of_tool(step: Step) -> Attributes:
    assert step.tool
    result = None if step.error else step.tool.result
    return {
        "gen_ai.tool.call.arguments": _json(_small(step.tool.arguments)),
        "gen_ai.tool.call.result": result and _cut(result),
    }


def _latest(messages: Sequence[Message]) -> Iterator[str]:
    size = 0
    for message in reversed(messages):
        spelled = _json(_message(message))
        if size and size + len(spelled) > _LONGEST_HISTORY:
            return
        size += len(spelled)
        yield spelled


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": list(map(_part, message.parts))}


def _part(part: Part) -> dict[str, Any]:
    match part:
        case TextPart() | RefusalPart():
            return {"type": "text", "content": _cut(part.text)}
        case ThinkingPart():
            return {"type": "reasoning", "content": _cut(part.text)}
        case ToolCallPart():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": _small(part.arguments)}
        case ToolResultPart():
            return {"type": "tool_call_response", "id": part.call_id, "response": _cut(part.text)}
        case MediaPart():
            return {"type": "media", "mime_type": part.media_type}
    return {"type": part.kind}


def _small(value: object) -> object:
    return value if len(spelled := _json(value)) <= _LONGEST_TEXT else _cut(spelled)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _json(value: object) -> str:
    return jsontext.dumps(value).decode()
