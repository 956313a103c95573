"""Normalizes a message history so that it can be written in any API, and provides helpers for writing it."""

import base64
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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
from playhead.wire.neutral import RequestChanges
from playhead.wire.values import Json, as_dict, as_str, is_uploaded, to_text

# These changes are noted in more than one place, and need identical wording so that each is listed only once.
FOREIGN_THINKING = "the thinking of another model in the history"
FOREIGN_SIGNATURES = "the thought signatures of another model in the history"
SIGNATURE_REPLACED = "another model's calls carry Gemini's placeholder for a thought signature"
SYSTEM_AS_USER = "the system prompt is sent as the user's message, since there is no other"

GEMINI_PLACEHOLDER = "skip_thought_signature_validator"
"""The documented value that Gemini accepts in place of a thought signature."""

_SUMMARY_INTRODUCTION = "A summary of our conversation so far:\n\n"


def normalize_history(messages: Sequence[Message], changes: RequestChanges) -> list[Message]:
    """Prepare a history for another API.

    In the result, each turn of the assistant is one message, tool results are in messages of their own, every call
    and result has an id and a name, and nothing is left that only the original provider could read.
    """
    normalized: list[Message] = []
    pairer = _CallPairer(changes)
    for message in _join_assistant_turns(_apply_compaction(messages, changes)):
        parts = _make_portable(message.parts, changes)
        if message.role == "assistant":
            parts = pairer.register_calls([part for part in parts if not isinstance(part, MediaPart)])
        parts = [pairer.pair(part) for part in parts]

        results: tuple[Part, ...] = tuple(part for part in parts if isinstance(part, ToolResultPart))
        if results:
            if normalized and normalized[-1].role == "tool":
                results = normalized.pop().parts + results
            normalized.append(Message("tool", results))
        if other_parts := tuple(part for part in parts if not isinstance(part, ToolResultPart)):
            role = "user" if message.role == "tool" else message.role
            normalized.append(Message(role, other_parts))
    return normalized


class _OpenCall(NamedTuple):
    """A call that has no result yet."""

    original_id: str | None
    call: ToolCallPart


class _CallPairer:
    """Gives each call a unique id, and each result the id and the name of its call."""

    def __init__(self, changes: RequestChanges) -> None:
        self._changes = changes
        self._used_ids: set[str] = set()
        self._open_calls: list[_OpenCall] = []

    def register_calls(self, parts: list[Part]) -> list[Part]:
        """Note the calls in one turn. Some servers give every call the same id, and Gemini gives no ids."""
        registered = list(parts)
        for index, part in enumerate(parts):
            if not isinstance(part, ToolCallPart):
                continue
            call_id = part.id
            if not call_id or call_id in self._used_ids:
                call_id = f"call_{len(self._used_ids):04}_{index}"
            call = replace(part, id=call_id)
            self._used_ids.add(call_id)
            self._open_calls.append(_OpenCall(part.id, call))
            registered[index] = call
        return registered

    def pair(self, part: Part) -> Part:
        """Tie a result to its call. Any other part is returned as it is."""
        if not isinstance(part, ToolResultPart):
            return part
        open_call = self._find_call(part)
        if open_call is None:
            self._changes.adapted("a tool's result whose call is not in the history is sent as text")
            return TextPart(part.text or "(an empty result)")
        self._open_calls.remove(open_call)
        return replace(part, call_id=open_call.call.id, name=open_call.call.name)

    def _find_call(self, result: ToolResultPart) -> _OpenCall | None:
        """Find a result's call by id, or else by name. If there is neither an id nor a name, choose the oldest call."""
        for open_call in self._open_calls:
            if open_call.original_id and open_call.original_id == result.call_id:
                return open_call
        for open_call in self._open_calls:
            is_anonymous = not open_call.original_id and not result.name
            if is_anonymous or open_call.call.name == result.name:
                return open_call
        return None


def _apply_compaction(messages: Sequence[Message], changes: RequestChanges) -> Sequence[Message]:
    """Replace everything before the latest compaction with its summary, which is all that the model was shown."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        for block in reversed(message.compactions):
            summary = as_str(as_dict(block.value).get("content"))
            if not summary:
                continue
            changes.adapted("a compaction's summary is sent as the user's message, in place of what it sums up")
            system = [earlier for earlier in messages[:index] if earlier.role == "system"]
            introduction = Message("user", (TextPart(_SUMMARY_INTRODUCTION + summary),))
            rest_of_turn = Message(message.role, message.parts[message.parts.index(block) + 1 :])
            return [*system, introduction, rest_of_turn, *messages[index + 1 :]]
    return messages


def _join_assistant_turns(messages: Sequence[Message]) -> Iterator[Message]:
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "assistant":
            yield Message(role, _all_parts(group))
        else:
            yield from group


def _all_parts(messages: Iterable[Message]) -> tuple[Part, ...]:
    return tuple(itertools.chain.from_iterable(message.parts for message in messages))


def _make_portable(parts: Sequence[Part], changes: RequestChanges) -> list[Part]:
    portable = (_make_part_portable(part, changes) for part in parts)
    return [part for part in portable if part is not None]


def _make_part_portable(part: Part, changes: RequestChanges) -> Part | None:
    """Return a part as another provider can take it, or None if it must be dropped."""
    match part:
        case TextPart(text) | RefusalPart(text):
            return TextPart(text) if text else None
        case MediaPart():
            return _make_media_portable(part, changes)
        case ToolResultPart() if part.media:
            attachments = _make_portable(part.media, changes)
            texts = [part.text, *(inner.text for inner in attachments if isinstance(inner, TextPart))]
            media = tuple(inner for inner in attachments if isinstance(inner, MediaPart))
            return replace(part, text="\n".join(filter(None, texts)), media=media)
        case ToolCallPart() if part.signature:
            changes.dropped(FOREIGN_SIGNATURES)
            return replace(part, signature=None)
        case ThinkingPart():
            changes.dropped(FOREIGN_THINKING)
            return None
        case OtherPart():
            changes.lost(_describe_other_part(part))
            return None
    return part


def _describe_other_part(part: OtherPart) -> str:
    if part.is_compaction and as_dict(part.value).get("encrypted_content"):
        return "all that a compaction sums up, since only its own provider can read the summary"
    return f"a block of the kind {part.kind[:100]}, which only its own API knows"


def _make_media_portable(media: MediaPart, changes: RequestChanges) -> Part | None:
    if not media.data:
        if as_str(media.url).startswith(("http://", "https://")) and not is_uploaded(media):
            return media
        changes.lost("an attachment that only its own provider holds")
        return None
    data = to_standard_base64(media.data)
    if media.media_type.startswith("text/"):
        try:
            return TextPart(base64.b64decode(data).decode("utf-8", "replace"))
        except ValueError:
            pass  # It stays an attachment.
    media_type = media.media_type if "/" in media.media_type else "application/pdf"
    return replace(media, data=data, media_type=media_type)


def to_standard_base64(data: str) -> str:
    """Convert from base64's URL-safe alphabet, which Google's SDK writes."""
    return data.replace("-", "+").replace("_", "/")


def split_system(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """Return the text of the system messages at the start, and all the messages that follow them."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    texts = [part.text for part in _all_parts(leading) if isinstance(part, TextPart)]
    return "\n\n".join(texts), messages[len(leading) :]


def group_by_speaker(messages: Sequence[Message], changes: RequestChanges) -> Iterator[Message]:
    """Join messages into alternating turns of the user and the assistant, for an API that has only those roles."""
    if any(message.role == "system" for message in messages):
        changes.adapted("a system message within the history is sent as the user's")
    for is_assistant, group in itertools.groupby(messages, lambda message: message.role == "assistant"):
        yield Message("assistant" if is_assistant else "user", _all_parts(group))


def json_instruction(schema: Json | None = None) -> str:
    """Ask for JSON in words, for an API or a model whose JSON mode cannot be used."""
    instruction = "Give your final answer as one JSON object, and nothing else."
    if schema:
        instruction += f" It must fit this JSON Schema: {to_text(schema)}"
    return instruction


def arguments_as_object(call: ToolCallPart, changes: RequestChanges) -> Json:
    """Return a call's arguments for an API that takes only an object."""
    if not isinstance(call.arguments, dict):
        changes.adapted("a call's arguments that are no JSON object are sent as an empty one")
    return as_dict(call.arguments)


def media_url(media: MediaPart) -> str:
    """Return an attachment's URL, or a data URL if its content is inline."""
    return media.url or f"data:{media.media_type};base64,{media.data}"
