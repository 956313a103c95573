"""Finds the paths of `--ignore-path` that hid nothing, which usually means a typing mistake."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from playhead.formats.recording import Recording, with_request_body
from playhead.replay.matching.json_paths import JsonPath
from playhead.replay.matching.normal_form import normal_form
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.steps import Step


def find_unmatched_paths(paths: Sequence[str], recordings: Iterable[Recording], steps: Iterable[Step]) -> list[str]:
    """Return the paths that match nothing in these recordings' requests, nor in these steps' calls and results."""
    if not paths:
        return []
    unmatched = [JsonPath.parse(path) for path in dict.fromkeys(paths)]
    for value in _compared_values(recordings, steps):
        unmatched = [path for path in unmatched if not path.find(value)]
        if not unmatched:
            break
    return [path.text for path in unmatched]


def describe_unmatched_path(path: str) -> str:
    return f"the ignored path '{path}' matches nothing. Write it as a miss shows it, with [*] for every item of a list"


def _compared_values(recordings: Iterable[Recording], steps: Iterable[Step]) -> Iterator[Any]:
    for recording in recordings:
        for exchange, body in recording.calls():
            yield normal_form(with_request_body(exchange, body.join()).request).content
    for step in steps:
        yield loads_or_none(step.text or "")
        yield from ({"arguments": call.arguments} for call in step.tool_calls)
        if step.tool:
            yield loads_or_none(step.tool.result or "")
