"""Gives the tool calls in a recorded response the names that things have in the replay.

A recorded call may edit `/home/user/app/calc.py`, or send a message to the sub-agent `a3be`. Played as it is, it would
change the folder of the recording, or address an agent that does not exist. The model's text and its signed thinking
stay as they are.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from playhead.schemas import jsontext
from playhead.wire.streams import is_sse, iter_sse_events
from playhead.wire.values import Json, as_dict

# The fields that hold a call's arguments, in the APIs that coding agents speak.
_ARGUMENT_FIELDS = frozenset({"input", "arguments", "action"})
_FRAGMENT_FIELD = "partial_json"
_PLAIN_NAME = re.compile(r"[\w./@+=:,-]+")
_SHELL_CHARACTER = re.compile(r"[ '\"()&;$]")
_MAX_DEPTH = 100


def compile_names(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for these names where they stand alone: `/app` is in `/app/a.py`, but not in `/apple`."""
    spellings = {spelling for name in names for spelling in _list_spellings(name)}
    longest_first = [re.escape(name) for name in sorted(spellings, key=len, reverse=True)]
    # Looking behind only after a name keeps the search fast. A name may follow a line break that JSON has escaped.
    choices = [rf"{name}(?:(?<![\w.-]{name})|(?<=\\[nt]{name}))" for name in longest_first]
    return re.compile(rf"(?:{'|'.join(choices)})(?![\w-]|\.\w)")


def _list_spellings(name: str) -> set[str]:
    """List the ways in which a call may write a name: escaped for a shell or not, and then for JSON or not."""
    spellings = {name, _SHELL_CHARACTER.sub(r"\\\g<0>", name)}
    for spelling in list(spellings):
        spellings.add(json.dumps(spelling, ensure_ascii=True)[1:-1])
        spellings.add(json.dumps(spelling, ensure_ascii=False)[1:-1])
    return spellings


def find_unsafe_name(body: bytes, new_names: Mapping[str, str]) -> tuple[str, str] | None:
    """Return an old name that the response's calls use, with its new name, if a shell or JSON would misread that."""
    for old, new in new_names.items():
        if not _PLAIN_NAME.fullmatch(new) and rename_in_calls(body, {old: new}) != body:
            return old, new
    return None


def rename_in_calls(body: bytes, new_names: Mapping[str, str]) -> bytes:
    """Return a model's response with the new names in its tool calls. If it has no old name, it is unchanged."""
    if not new_names:
        return body
    renamer = _CallRenamer(new_names)
    if not is_sse(body):
        document = jsontext.loads_or_none(body)
        renamer.rename_arguments([document])
        return jsontext.dumps(document) if renamer.has_renamed else body

    events = list(iter_sse_events(body))
    documents = [jsontext.loads_or_none(event.data) for event in events]
    renamer.rename_arguments(documents)
    renamer.rename_fragments(documents)
    if not renamer.has_renamed:
        return body

    lines = []
    for event, document in zip(events, documents, strict=True):
        if event.name:
            lines.append(b"event: " + event.name.encode())
        lines += [b"data: " + (event.data if document is None else jsontext.dumps(document)), b""]
    return b"\n".join(lines) + b"\n"


class _CallRenamer:
    """Replaces names in the parsed events of one response, in place."""

    def __init__(self, new_names: Mapping[str, str]) -> None:
        self.has_renamed = False
        self._new_names = {spelling: new for old, new in new_names.items() for spelling in _list_spellings(old)}
        self._old_name = compile_names(new_names)

    def rename_arguments(self, value: Any, is_argument: bool = False, depth: int = 0) -> None:
        """Rename in the arguments that an event holds whole."""
        if depth > _MAX_DEPTH or not isinstance(value, dict | list):
            return
        keys: Iterable[Any] = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            is_inside = is_argument or key in _ARGUMENT_FIELDS
            if is_inside and isinstance(value[key], str):
                value[key] = self._rename(value[key])
            else:
                self.rename_arguments(value[key], is_inside, depth + 1)

    def rename_fragments(self, documents: Iterable[Any]) -> None:
        """Rename in arguments that come in fragments. A name may span several, so the first gets all of the text."""
        deltas_by_call: defaultdict[str, list[Json]] = defaultdict(list)
        for document in map(as_dict, documents):
            delta = as_dict(document.get("delta"))
            if isinstance(delta.get(_FRAGMENT_FIELD), str):
                deltas_by_call[str(document.get("index"))].append(delta)

        for deltas in deltas_by_call.values():
            arguments = "".join(delta[_FRAGMENT_FIELD] for delta in deltas)
            for delta in deltas:
                delta[_FRAGMENT_FIELD] = ""
            deltas[0][_FRAGMENT_FIELD] = self._rename(arguments)

    def _rename(self, text: str) -> str:
        renamed = self._old_name.sub(lambda old: self._new_names[old[0]], text)
        self.has_renamed |= renamed != text
        return renamed
