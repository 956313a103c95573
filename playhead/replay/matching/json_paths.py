"""Paths into a JSON value, as a miss prints them and as `--ignore-path` takes them: `input[*].meta.time`."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from msgspec import UNSET

from playhead.schemas.errors import PlayheadError

_PLAIN_KEY = re.compile(r"[\w$-]+")
_STEP = re.compile(
    rf"""\.(?P<key>{_PLAIN_KEY.pattern})
    | \[(?P<index>[0-9]{{1,9}})\]
    | \[(?P<quoted_key>"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*")\]
    | \.\* | \[\*\]""",
    re.VERBOSE,
)
_MAX_STEPS = 200

_Step = str | int | None
"""A key, an index, or None for every key or index."""


@dataclass(frozen=True)
class JsonPath:
    """A path that can match any number of places in a JSON value."""

    text: str
    steps: tuple[_Step, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a path. As in JSONPath and jq, it may start with `$.` or a dot. Raise PlayheadError if it is invalid."""
        rest = text.removeprefix("$") if text.startswith(("$.", "$[")) else text
        if not rest.startswith((".", "[")):
            rest = f".{rest}"

        steps: list[_Step] = []
        while rest:
            step = _STEP.match(rest)
            if not step:
                raise _invalid_path(text, f"'{rest[:40]}' is not a key or an index" if text else "it is empty")
            if len(steps) == _MAX_STEPS:
                raise _invalid_path(text, f"it has more than {_MAX_STEPS} parts")
            steps.append(_read_step(step))
            rest = rest[step.end() :]
        if all(step is None for step in steps):
            raise _invalid_path(text, "it would hide the whole request")
        return cls(text, tuple(steps))

    def find(self, value: Any) -> list[Any]:
        """Return the values at this path, in their order."""
        found = [value]
        for step in self.steps:
            found = [parent[key] for parent in found for key in _keys_at(parent, step)]
        return found

    def replace(self, value: Any, change: Callable[[Any], Any]) -> Any:
        """Return a copy in which `change` has replaced each value at this path. `UNSET` removes a value."""
        replaced = _replace(value, self.steps, change)
        return {} if replaced is UNSET else replaced


def _invalid_path(text: str, problem: str) -> PlayheadError:
    return PlayheadError(
        f"cannot ignore the path '{text[:100]}', because {problem}. "
        'Write it as a miss shows it, such as input[0].meta.time or meta["a.b"]. [*] stands for every item.'
    )


def _read_step(step: re.Match[str]) -> _Step:
    if step["index"]:
        return int(step["index"])
    if step["quoted_key"]:
        return str(json.loads(step["quoted_key"]))
    return step["key"] or None


def _keys_at(value: Any, step: _Step) -> Iterator[Any]:
    """Yield the keys or indexes of a value that one step of a path selects."""
    if isinstance(value, dict):
        if step is None:
            yield from value
        elif step in value:
            yield step
    elif isinstance(value, list):
        if step is None:
            yield from range(len(value))
        elif isinstance(step, int) and step < len(value):
            yield step


def _replace(value: Any, steps: tuple[_Step, ...], change: Callable[[Any], Any]) -> Any:
    if not steps:
        return change(value)
    if not isinstance(value, dict | list):
        return value

    copy = value.copy()
    for key in _keys_at(value, steps[0]):
        copy[key] = _replace(value[key], steps[1:], change)
    if isinstance(copy, list):
        # A removed item leaves a null behind, so that another path's index still means the same item.
        return [None if item is UNSET else item for item in copy]
    kept = {key: item for key, item in copy.items() if item is not UNSET}
    # An object that is left empty goes too, since a client that omits the field may omit the object.
    return kept or UNSET


def child_path(path: str, key: str) -> str:
    """Return the path of an object's field. It has no single quote, so that it can be pasted between two."""
    if not _PLAIN_KEY.fullmatch(key) or key == "$":
        quoted_key = json.dumps(key, ensure_ascii=not key.isprintable()).replace("'", "\\u0027")
        return f"{path}[{quoted_key}]"
    return f"{path}.{key}" if path else key
