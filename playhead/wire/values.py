"""Takes values out of untrusted JSON, and builds message parts from them.

Clients and servers send JSON of any shape. A value of an unexpected type reads as absent, so parsers never raise.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.messages import MediaPart, Message, OtherPart, Part, TextPart, ToolResultPart

Json = dict[str, Any]

_MAX_DEPTH = 100
_MAX_COUNT = 2**40
_SNAKE_CASE_BREAK = re.compile(r"_([a-z])")
_UPLOADED_FILE_PREFIXES = ("file-", "file_", "https://generativelanguage.googleapis.com/")


def as_dict(value: Any) -> Json:
    """Return the value if it is an object, and an empty object otherwise."""
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    """Return the value if it is a list, and an empty list otherwise."""
    return value if isinstance(value, list) else []


def as_dicts(value: Any) -> list[Json]:
    """Return the objects in a list, and skip its other elements."""
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_str(value: Any) -> str:
    """Return the value if it is a string, and an empty string otherwise."""
    return value if isinstance(value, str) else ""


def optional_str(value: Any) -> str | None:
    """Return the value if it is a non-empty string, and None otherwise."""
    return as_str(value) or None


def wrap_in_list(value: Any) -> list[Any]:
    """Read a field that may hold either one value or a list of them."""
    return value if isinstance(value, list) else [value]


def first_count(*values: Any) -> int | None:
    """Return the first of the values that is a plausible count: a number that is neither negative nor huge."""
    for value in values:
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _MAX_COUNT:
            return int(value)
    return None


def sum_known(*counts: int | None) -> int | None:
    """Add up the counts that are known. Return None if no count is known."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def limit_depth(value: Any) -> Any:
    """Replace a value that is nested very deep with a note, so that no later encoder has to guard against it."""
    if jsontext.is_shallow(value, _MAX_DEPTH):
        return value
    return "(nested too deep to read)"


def to_text(value: Any) -> str:
    """Return a string as it is, null as an empty string, and anything else as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return jsontext.dumps(limit_depth(value)).decode()


def load_object(body: bytes) -> Json:
    """Parse a JSON object. Anything else, including invalid JSON, gives an empty object."""
    return as_dict(jsontext.loads_or_none(body))


def parse_arguments(value: Any) -> Any:
    """Parse the arguments of a tool call, which may have come as text. Text that is not JSON stays as it is."""
    if value is None:
        return {}
    if not isinstance(value, str):
        return limit_depth(value)
    if not value.strip():
        return {}
    try:
        parsed = jsontext.loads(value)
    except ValueError:
        return value
    return parsed if jsontext.is_shallow(parsed, _MAX_DEPTH) else value


def drop_nulls(**fields: Any) -> Json:
    """Build an object from the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def without_keys(document: Json, *names: str) -> Json:
    """Copy an object without the named fields."""
    return {name: value for name, value in document.items() if name not in names}


def camel_case_keys(value: Any) -> Json:
    """Copy an object with its keys in camelCase, and without its nulls.

    Only the outer keys change, because nested keys may be the user's own.
    """
    return {_camel_case(key): item for key, item in as_dict(value).items() if item is not None}


def _camel_case(key: str) -> str:
    if "_" not in key:
        return key
    return _SNAKE_CASE_BREAK.sub(lambda match: match[1].upper(), key)


def pop_path(document: Json, path: str) -> Any:
    """Remove and return the value at a dotted path. An object that this leaves empty is removed too.

    Nested objects are copied before they change, so a shallow copy of `document` protects the original.
    """
    name, _, rest = path.partition(".")
    if not rest:
        return document.pop(name, None)
    if not isinstance(document.get(name), dict):
        return None
    inner = document[name] = dict(document[name])
    value = pop_path(inner, rest)
    if not inner:
        del document[name]
    return value


def set_path(document: Json, path: str, value: Any) -> None:
    """Set the value at a dotted path. Like `pop_path`, this copies the nested objects on the way."""
    *parents, last = path.split(".")
    for name in parents:
        document[name] = dict(as_dict(document.get(name)))
        document = document[name]
    document[last] = value


def build_other_part(block: Any) -> OtherPart:
    """Keep a block that has no neutral form. Its kind is its `type`, or else its first key."""
    fields = as_dict(block)
    kind = as_str(fields.get("type")) or next(iter(fields), "unknown")
    return OtherPart(kind, limit_depth(block))


def build_tool_result(call_id: Any, parts: Sequence[Part], name: Any = None, is_error: bool = False) -> ToolResultPart:
    """Join the blocks of a tool's result. A block with no neutral form counts as text, as the model sees it."""
    texts = []
    attachments = []
    for part in parts:
        if isinstance(part, TextPart):
            texts.append(part.text)
        elif isinstance(part, OtherPart):
            texts.append(to_text(part.value))
        elif isinstance(part, MediaPart):
            attachments.append(part)
    return ToolResultPart(optional_str(call_id), "".join(texts), optional_str(name), is_error, tuple(attachments))


def parse_media_url(media_type: str, value: Any) -> MediaPart:
    """Read an attachment that is given by a URL. A data URL supplies the content, and may override the type."""
    url = as_str(value)
    if not url.startswith("data:"):
        return MediaPart(media_type, url=url or None)
    header, _, data = url.removeprefix("data:").partition(",")
    declared_type = header.partition(";")[0]
    return MediaPart(declared_type or media_type, data=data)


def find_media(messages: Iterable[Message]) -> list[MediaPart]:
    """List the attachments of some messages, including those inside tool results."""
    found: list[MediaPart] = []
    for message in messages:
        for part in message.parts:
            if isinstance(part, MediaPart):
                found.append(part)
            elif isinstance(part, ToolResultPart):
                found.extend(part.media)
    return found


def is_uploaded(media: MediaPart) -> bool:
    """Whether an attachment names a file that only the provider holds."""
    return media.url is not None and media.url.startswith(_UPLOADED_FILE_PREFIXES)
