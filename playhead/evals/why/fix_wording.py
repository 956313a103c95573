"""Writes a made-up tool result in the way in which an agent would pass it to its model.

An agent turns what a tool returns into text, as with `json.dumps` or `str`. A test's requests must have that very text,
and not the one that a mock or a simulator wrote.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.replay.side_replies import is_json
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange

_LAYOUTS: tuple[dict[str, Any], ...] = ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4})
_WRITERS: list[Callable[[Any], str]] = [
    functools.partial(json.dumps, ensure_ascii=ensure_ascii, **layout)
    for layout in _LAYOUTS
    for ensure_ascii in (True, False)
]
_WRITERS.append(str)


class PassedResult(NamedTuple):
    """A tool's real result, and the text that the agent's model got for it."""

    returned: str
    passed_on: str


def reword(result: str, examples: Sequence[PassedResult]) -> str:
    """Write a JSON result as the agent wrote the examples. It stays as it is if they do not show how."""
    json_examples = [example for example in examples if is_json(example.returned)]
    if not json_examples or not is_json(result):
        return result
    for write in _WRITERS:
        if all(write(jsontext.loads(returned)) == passed_on for returned, passed_on in json_examples):
            return write(jsontext.loads(result))
    return result


def reword_request(exchange: Exchange, wordings: Mapping[str, str]) -> Exchange:
    """Replace the results in a model call's history with their new wordings."""
    body = jsontext.loads_or_none(exchange.request.body)
    if not wordings or body is None:
        return exchange
    return replace(exchange, request=replace(exchange.request, body=jsontext.dumps(_replace_texts(body, wordings))))


def _replace_texts(value: Any, wordings: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return wordings.get(value, value)
    if isinstance(value, list):
        return [_replace_texts(item, wordings) for item in value]
    if isinstance(value, dict):
        return {name: _replace_texts(item, wordings) for name, item in value.items()}
    return value
