"""Images, sounds and files in messages, and the tool results that carry them."""

from collections.abc import Iterable, Sequence
from typing import Any

from playhead.schemas.messages import MediaPart, Message, OtherPart, Part, TextPart, ToolResultPart
from playhead.wire.values import as_text, text, word

_GEMINI_FILES = "https://generativelanguage.googleapis.com/"


def media_at(media_type: str, address: Any) -> MediaPart:
    """An attachment given by a URL, which may be a data URL."""
    url = text(address)
    if url.startswith("data:"):
        head, _, data = url.partition(",")
        return MediaPart(head[5:].partition(";")[0] or media_type, data=data)
    return MediaPart(media_type, url=url or None)


def media_in(messages: Iterable[Message]) -> list[MediaPart]:
    parts = (part for message in messages for part in message.parts)
    inner = (one for part in parts for one in (part.media if isinstance(part, ToolResultPart) else (part,)))
    return [one for one in inner if isinstance(one, MediaPart)]


def is_uploaded(media: MediaPart) -> bool:
    """Whether it names a file that only the provider holds."""
    return (media.url or "").startswith(("file-", "file_", _GEMINI_FILES))


def result_of(call_id: Any, parts: Sequence[Part], name: Any = None, is_error: bool = False) -> ToolResultPart:
    """A block with no neutral form counts as text, since the model reads it as such."""
    words = (
        part.text if isinstance(part, TextPart) else as_text(part.value)
        for part in parts
        if isinstance(part, TextPart | OtherPart)
    )
    attached = tuple(part for part in parts if isinstance(part, MediaPart))
    return ToolResultPart(word(call_id), "".join(words), word(name), is_error, attached)
