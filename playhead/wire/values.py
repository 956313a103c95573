"""Images, sounds and files in messages, and the tool results that carry them.

Takes values out of JSON that may have any shape. What is not as expected reads as absent.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.messages import MediaPart, Message, OtherPart, Part, TextPart, ToolResultPart

Json = dict[str, Any]

_DEEPEST_VALUE = 100
_LARGEST_COUNT = 2**40


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects(value: Any) -> list[Json]:
    return [item for item in items(value) if isinstance(item, dict)]


def text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def word(value: Any) -> str | None:
    """A non-empty string, or None."""
    return text(value) or None


def count(*values: Any) -> int | None:
    """The first of the values that is a number of tokens."""
    for value in values:
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LARGEST_COUNT:
            return int(value)
    return None


def total(*counts: int | None) -> int | None:
    known = [number for number in counts if number is not None]
    return sum(known) if known else None


def shallow(value: Any) -> Any:
    """The value, unless it is nested so deep that every later encoder would have to guard against it."""
    return value if jsontext.is_shallow(value, _DEEPEST_VALUE) else "(nested too deep to read)"


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return jsontext.dumps(shallow(value)).decode()


def arguments(value: Any) -> Any:
    """A call's arguments, parsed if they came as text. Text that is not JSON stays as it is."""
    if not isinstance(value, str):
        return {} if value is None else shallow(value)
    try:
        parsed = jsontext.loads(value) if value.strip() else {}
    except ValueError:
        return value
    return parsed if jsontext.is_shallow(parsed, _DEEPEST_VALUE) else value


def other(block: Any) -> OtherPart:
    return OtherPart(text(obj(block).get("type")) or next(iter(obj(block)), "unknown"), shallow(block))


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
