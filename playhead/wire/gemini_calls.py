"""Joins a Gemini call whose arguments are streamed in pieces, as `partialArgs`."""

import re
from typing import Any

from playhead.wire.values import Json, obj, objects, text

_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[(['"])(.*?)\3\]""")
_DEEPEST_PATH = 100


def with_whole_calls(parts: list[Json]) -> list[Json]:
    """Only the first piece of a call has its name, and each but the last says `willContinue`."""
    joined: list[Json] = []
    pieces: list[Json] = []
    for part in parts:
        call = part.get("functionCall")
        if pieces and isinstance(call, dict) and not call.get("name"):
            pieces.append(part)
            continue
        if pieces:
            joined.append(_whole_call(pieces))
            pieces = []
        if obj(call).get("willContinue") or obj(call).get("partialArgs"):
            pieces = [part]
        else:
            joined.append(part)
    return [*joined, _whole_call(pieces)] if pieces else joined


def _whole_call(pieces: list[Json]) -> Json:
    values: dict[str, list[Json]] = {}  # by their path; a string may come in several fragments
    part: Json = {}
    for piece in pieces:
        part = piece | part
        for fragment in objects(piece["functionCall"].get("partialArgs")):
            values.setdefault(text(fragment.get("jsonPath")), []).append(fragment)
    first = pieces[0]["functionCall"]
    arguments = dict(obj(first.get("args")))
    for path, fragments in values.items():
        _put(arguments, _steps_of(path), _value_of(fragments))
    return part | {"functionCall": {"id": first.get("id"), "name": first.get("name"), "args": arguments}}


def _value_of(fragments: list[Json]) -> Any:
    if any("stringValue" in fragment for fragment in fragments):
        return "".join(text(fragment.get("stringValue")) for fragment in fragments)
    return fragments[-1].get("numberValue", fragments[-1].get("boolValue"))


def _steps_of(path: str) -> list[str | int]:
    found = _PATH_STEP.findall(path)[:_DEEPEST_PATH]
    return [int(index) if index else name or quoted for name, index, _, quoted in found]


def _put(container: Any, steps: list[str | int], value: Any) -> None:
    """Makes the objects and lists on the way. A path that does not fit what is there already is dropped."""
    if not steps:
        return
    step, *rest = steps
    new = value
    if rest:
        new = [] if isinstance(rest[0], int) else {}
    if isinstance(container, dict) and isinstance(step, str):
        _put(container.setdefault(step, new), rest, value)
    elif isinstance(container, list) and isinstance(step, int):
        if step >= len(container):
            container.append(new)
        _put(container[min(step, len(container) - 1)], rest, value)
