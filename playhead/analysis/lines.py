"""The lines of a transcript: each is one part of a message, cut to a length."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.images import image_key
from playhead.analysis.reading.tool_errors import failure_in
from playhead.schemas import jsontext
from playhead.schemas.messages import Media, Message, Other, Part, Refusal, Thinking, ToolCall, ToolResult
from playhead.schemas.runs import Step

SHORTEST_CLIP = 400
_MOST_LINES = 200


class Line(Struct, frozen=True):
    kind: str  # system, user, assistant, thinking, refusal, call, result, error, told, attachment, other or omitted
    text: str
    name: str | None = None  # the tool's
    clipped: int = 0  # characters left out
    image: str | None = None  # the key of an attachment that can be shown


def lines_of(messages: Sequence[Message], names: dict[str | None, str]) -> list[Line]:
    """`names` are those of tool calls, by their ids."""
    return [line for message in messages for part in message.parts for line in _part_lines(message.role, part, names)]


def _part_lines(role: str, part: Part, names: dict[str | None, str]) -> list[Line]:
    match part:
        case ToolCall():
            return [_call(part.name, part.arguments)]
        case ToolResult():
            name = part.name or names.get(part.call_id)
            return [Line("error" if failure_in(part) else "result", part.text, name), *map(attachment, part.media)]
        case Media():
            return [attachment(part)]
        case Other():
            return [Line("other", jsontext.dumps(part.value).decode(), part.kind)]
    kind = "thinking" if isinstance(part, Thinking) else "refusal" if isinstance(part, Refusal) else role
    return [Line(kind, part.text)] if part.text else []


def _call(name: str | None, arguments: object) -> Line:
    return Line("call", arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode(), name)


def attachment(media: Media) -> Line:
    where = f"{len(media.data) * 3 // 4:,} bytes" if media.data else media.url or "no address"
    return Line("attachment", f"{media.media_type}, {where}", image=image_key(media))


def arguments_of(step: Step) -> list[Line]:
    return [_call(None, step.tool.arguments)] if step.tool and step.tool.arguments is not None else []


def outcome_of(step: Step) -> list[Line]:
    """What a model said, or a tool returned."""
    if step.tool:
        kind = "error" if step.error and not step.cancelled else "result"
        return [] if step.tool.result is None else [Line(kind, step.tool.result)]
    said = (("thinking", step.reasoning), ("assistant", step.text), ("refusal", step.refusal))
    lines = [Line(kind, text) for kind, text in said if text]
    return [*lines, *(_call(call.name, call.arguments) for call in step.tool_calls)]


def raw_lines(side: str, data: bytes, clip: int) -> list[Line]:
    text = data[:clip].decode("utf-8", "replace")
    if "\0" in text or text.count("\ufffd") > 2:
        return [Line("attachment", f"{side} of {len(data):,} bytes, not text")]
    return [Line("other", text, side, max(0, len(data) - clip))] if data else []


def cut(line: Line, clip: int) -> Line:
    return replace(line, text=line.text[:clip], clipped=line.clipped + max(0, len(line.text) - clip))


def cut_all(lines: list[Line], clip: int) -> list[Line]:
    """They share twice the length between them."""
    if (extra := len(lines) - _MOST_LINES) > 0:
        half = _MOST_LINES // 2
        lines = [*lines[:half], Line("omitted", f"{extra:,} more, on the step's own page"), *lines[-half:]]
    return [cut(line, max(SHORTEST_CLIP, clip * 2 // max(2, len(lines)))) for line in lines]
