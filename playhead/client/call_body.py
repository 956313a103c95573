"""What a hook tells the proxy of a call: its arguments, and the plain data of those that are objects."""

import json
from collections.abc import Collection
from typing import Any

from playhead.client.values import objects
from playhead.client.values.encode import keep
from playhead.client.values.objects import ObjectTracker
from playhead.schemas.paths import digest_json, without_paths

_LONGEST_ATTRIBUTE = 2**16  # as JSON. A longer one is sent as a digest.

_tracker = ObjectTracker()  # one for all hooks, since several may be given the same object


class CallBody:
    """`instance` is the method's `self` or `cls`, under that name."""

    def __init__(
        self, name: str, arguments: dict[str, Any], instance: dict[str, Any], ignored: Collection[str]
    ) -> None:
        self._objects: list[object] = []
        self._in_use: list[object] = []
        self._unstable: dict[str, str] = {}
        plain, data, self.uncompared = {}, {}, []
        for parameter, value in instance.items():
            data[parameter] = self._track(parameter, value)
        for parameter, value in arguments.items():
            kept = keep(value)
            plain[parameter] = kept.plain
            if not kept.lost or objects.belongs_to_a_framework(value):
                continue
            if objects.is_a_resource(value):
                self.uncompared.append(parameter)
            elif objects.has_own_attributes(value) and not isinstance(value, type):
                data[parameter] = self._track(parameter, value)
            else:
                data[parameter] = objects.data_of(value)
                if data[parameter] == kept.plain and not callable(value):  # all that is known of it is its type
                    self.uncompared.append(parameter)
        data = without_paths(data, ignored)
        self.uncompared += _too_large(data)
        optional = {
            "objects": {parameter: _with_digests(value) for parameter, value in data.items()},
            "unstable": {path: digest for path, digest in self._unstable.items() if path not in ignored},
            "uncompared": self.uncompared,
            "ignored": list(ignored),
        }
        fields = {"name": name, "arguments": without_paths(plain, ignored)}
        self.json = as_json(fields | {field: value for field, value in optional.items() if value})

    def enter(self) -> None:
        """Call it just before the function runs."""
        if not self._in_use:
            self._in_use = list(self._objects)
            for value in self._in_use:
                _tracker.enter(value)

    def close(self) -> None:
        """Once the function has ended, or is known not to run."""
        while self._in_use:
            _tracker.leave(self._in_use.pop())

    def _track(self, parameter: str, value: object) -> dict[str, Any]:
        data = _tracker.data_of(value)
        self._objects.append(value)
        self._unstable |= {f"{parameter}.{name}": digest for name, digest in data.unstable.items()}
        return data.attributes


def _with_digests(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {name: digest_json(one) if len(json.dumps(one)) > _LONGEST_ATTRIBUTE else one for name, one in data.items()}


def _too_large(data: dict[str, Any]) -> list[str]:
    paths = []
    for parameter, value in data.items():
        if value == objects.TOO_LARGE:
            paths.append(parameter)
        elif isinstance(value, dict):
            paths += [f"{parameter}.{name}" for name, one in value.items() if one == objects.TOO_LARGE]
    return paths


def as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")
