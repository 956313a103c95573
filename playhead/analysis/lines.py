"""The lines of a transcript: each is one part of a message, cut to a length."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.images import image_key
from playhead.analysis.reading.tool_errors import failure_in
from playhead.schemas import jsontext
from playhead.schemas.messages import (
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.runs import Step

SHORTEST_CLIP = 400
_MOST_LINES = 200


class TranscriptLine(Struct, frozen=True):
    kind: str  # system, user, assistant, thinking, refusal, call, result, error, told, attachment, other or omitted
    text: str
    name: str | None = None  # the tool's
    clipped: int = 0  # characters left out
    image: str | None = None  # the key of an attachment that can be shown


def lines_of(messages: Sequence[Message], names: dict[str | None, str]) -> list[TranscriptLine]:
    """`names` are those of tool calls, by their ids."""
    return [line for message in messages for part in message.parts for line in _part_lines(message.role, part, names)]


def _part_lines(role: str, part: Part, names: dict[str | None, str]) -> list[TranscriptLine]:
    match part:
        case ToolCallPart():
            return [_call(part.name, part.arguments)]
        case ToolResultPart():
            name = part.name or names.get(part.call_id)
            return [
                TranscriptLine("error" if failure_in(part) else "result", part.text, name),
                *map(attachment, part.media),
            ]
        case MediaPart():
            return [attachment(part)]
        case OtherPart():
            return [TranscriptLine("other", jsontext.dumps(part.value).decode(), part.kind)]
    kind = "thinking" if isinstance(part, ThinkingPart) else "refusal" if isinstance(part, RefusalPart) else role
    return [TranscriptLine(kind, part.text)] if part.text else []


def _call(name: str | None, arguments: object) -> TranscriptLine:
    return TranscriptLine("call", arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode(), name)


def attachment(media: MediaPart) -> TranscriptLine:
    where = f"{len(media.data) * 3 // 4:,} bytes" if media.data else media.url or "no address"
    return TranscriptLine("attachment", f"{media.media_type}, {where}", image=image_key(media))


def arguments_of(step: Step) -> list[TranscriptLine]:
    return [_call(None, step.tool.arguments)] if step.tool and step.tool.arguments is not None else []


def outcome_of(step: Step) -> list[TranscriptLine]:
    """What a model said, or a tool returned."""
    if step.tool:
        kind = "error" if step.error and not step.cancelled else "result"
        return [] if step.tool.result is None else [TranscriptLine(kind, step.tool.result)]
    said = (("thinking", step.reasoning), ("assistant", step.text), ("refusal", step.refusal))
    lines = [TranscriptLine(kind, text) for kind, text in said if text]
    return [*lines, *(_call(call.name, call.arguments) for call in step.tool_calls)]


def raw_lines(side: str, data: bytes, clip: int) -> list[TranscriptLine]:
    text = data[:clip].decode("utf-8", "replace")
    if "\0" in text or text.count("\ufffd") > 2:
        return [TranscriptLine("attachment", f"{side} of {len(data):,} bytes, not text")]
    return [TranscriptLine("other", text, side, max(0, len(data) - clip))] if data else []


def cut(line: TranscriptLine, clip: int) -> TranscriptLine:
    return replace(line, text=line.text[:clip], clipped=line.clipped + max(0, len(line.text) - clip))


def cut_all(lines: list[TranscriptLine], clip: int) -> list[TranscriptLine]:
    """They share twice the length between them."""
    if (extra := len(lines) - _MOST_LINES) > 0:
        half = _MOST_LINES // 2
        lines = [*lines[:half], TranscriptLine("omitted", f"{extra:,} more, on the step's own page"), *lines[-half:]]
    return [cut(line, max(SHORTEST_CLIP, clip * 2 // max(2, len(lines)))) for line in lines]
