"""Brings a history into the one shape that every writer takes.

An assistant's turn is one message, results stand in messages of their own, and each call and result has id and name.
"""

import base64
import binascii
import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from playhead.schemas.messages import (
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.providers.base import RequestChanges
from playhead.wire.values import Json, as_text, is_uploaded, obj, text

FOREIGN_THINKING = "the thinking of another model in the history"

FOREIGN_SIGNATURES = "the thought signatures of another model in the history"
SYSTEM_AS_USER = "the system prompt is sent as the user's message, since there is no other"
_SUMMARY = "A summary of our conversation so far:\n\n"
_Waiting = list[tuple[str | None, ToolCallPart]]  # each unanswered call, with the id that it came with


def in_shape(messages: Sequence[Message], changes: RequestChanges) -> list[Message]:
    shaped: list[Message] = []
    waiting: _Waiting = []
    ids: set[str] = set()
    for message in _joined(_from_the_summary(messages, changes)):
        parts = [kept for part in message.parts for kept in _portable(part, changes)]
        if message.role == "assistant":
            parts = [part for part in parts if not isinstance(part, MediaPart)]
            for place, call in enumerate(parts):
                if isinstance(call, ToolCallPart):  # some servers give every call the same id, and Gemini none
                    id = call.id if call.id and call.id not in ids else f"call_{len(ids):04}_{place}"
                    parts[place] = renamed = replace(call, id=id)
                    ids.add(id)
                    waiting.append((call.id, renamed))
        parts = [_paired(part, waiting, changes) if isinstance(part, ToolResultPart) else part for part in parts]
        if results := tuple(part for part in parts if isinstance(part, ToolResultPart)):
            earlier = shaped.pop().parts if shaped and shaped[-1].role == "tool" else ()
            shaped.append(Message("tool", (*earlier, *results)))
        if rest := tuple(part for part in parts if not isinstance(part, ToolResultPart)):
            shaped.append(Message("user" if message.role == "tool" else message.role, rest))
    return shaped


def _from_the_summary(messages: Sequence[Message], changes: RequestChanges) -> Sequence[Message]:
    """A provider shows its model only the latest compaction, and what follows it. Another API gets that as text."""
    for place in reversed(range(len(messages))):
        message = messages[place]
        for block in reversed(message.compactions):
            if summary := text(obj(block.value).get("content")):
                changes.adapted("a compaction's summary is sent as the user's message, in place of what it sums up")
                system = [one for one in messages[:place] if one.role == "system"]
                rest = Message(message.role, message.parts[message.parts.index(block) + 1 :])
                return [*system, Message("user", (TextPart(_SUMMARY + summary),)), rest, *messages[place + 1 :]]
    return messages


def split_system(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """The text of the system messages at the start, and all that follows them."""
    start = list(itertools.takewhile(lambda message: message.role == "system", messages))
    texts = (part.text for message in start for part in message.parts if isinstance(part, TextPart))
    return "\n\n".join(texts), messages[len(start) :]


def by_speaker(messages: Sequence[Message], changes: RequestChanges) -> Iterator[tuple[bool, list[Part]]]:
    """For an API with only two roles: whether it is the assistant who speaks, and all that is said in that turn."""
    if any(message.role == "system" for message in messages):
        changes.adapted("a system message within the history is sent as the user's")
    for is_assistant, group in itertools.groupby(messages, lambda message: message.role == "assistant"):
        yield is_assistant, [part for message in group for part in message.parts]


def asking_for_json(system: str, schema: Json | None = None) -> str:
    shape = f" It must fit this JSON Schema: {as_text(schema)}" if schema else ""
    return f"{system}\n\nGive your final answer as one JSON object, and nothing else.{shape}".lstrip()


def arguments_object(call: ToolCallPart, changes: RequestChanges) -> Json:
    """For an API that takes no text in their place."""
    if not isinstance(call.arguments, dict):
        changes.adapted("a call's arguments that are no JSON object are sent as an empty one")
    return obj(call.arguments)


def address_of(media: MediaPart) -> str:
    return media.url or f"data:{media.media_type};base64,{media.data}"


def _joined(messages: Sequence[Message]) -> Iterator[Message]:
    for role, group in itertools.groupby(messages, lambda message: message.role):
        same = list(group)
        yield from [Message(role, tuple(part for one in same for part in one.parts))] if role == "assistant" else same


def _paired(result: ToolResultPart, waiting: _Waiting, changes: RequestChanges) -> Part:
    by_id = (one for one in waiting if one[0] and one[0] == result.call_id)
    by_name = (one for one in waiting if one[1].name == result.name or not (one[0] or result.name))
    if not (found := next(by_id, None) or next(by_name, None)):
        changes.adapted("a tool's result whose call is not in the history is sent as text")
        return TextPart(result.text or "(an empty result)")
    waiting.remove(found)
    return replace(result, call_id=found[1].id, name=found[1].name)


def _portable(part: Part, changes: RequestChanges) -> list[Part]:
    match part:
        case ThinkingPart():
            changes.dropped(FOREIGN_THINKING)
        case OtherPart() if obj(part.value).get("encrypted_content") and Message("user", (part,)).compactions:
            changes.dropped("all that a compaction sums up, since only its own provider can read the summary")
        case OtherPart():
            changes.dropped(f"a block of the kind {part.kind[:100]}, which only its own API knows")
        case MediaPart():
            return _attached(part, changes)
        case ToolResultPart() if part.media:
            parts = [kept for one in part.media for kept in _attached(one, changes)]
            said = "\n".join(filter(None, [part.text, *(one.text for one in parts if isinstance(one, TextPart))]))
            return [replace(part, text=said, media=tuple(one for one in parts if isinstance(one, MediaPart)))]
        case ToolCallPart() if part.signature:
            changes.dropped(FOREIGN_SIGNATURES)
            return [replace(part, signature=None)]
        case TextPart(said) | RefusalPart(said):
            return [TextPart(said)] if said else []
        case _:
            return [part]
    return []


def _attached(media: MediaPart, changes: RequestChanges) -> list[Part]:
    if not media.data:
        if (media.url or "").startswith(("http://", "https://")) and not is_uploaded(media):
            return [media]
        changes.dropped("an attachment that only its own provider holds")
        return []
    data = media.data.replace("-", "+").replace("_", "/")  # Google's SDK writes the alphabet for URLs
    if media.media_type.startswith("text/"):
        try:
            return [TextPart(base64.b64decode(data).decode("utf-8", "replace"))]
        except (binascii.Error, ValueError):
            pass
    return [replace(media, data=data, media_type=media.media_type if "/" in media.media_type else "application/pdf")]
