"""What a hook tells the proxy of a call: its arguments, and the plain data of those that are objects."""

import json
from collections.abc import Callable, Collection
from typing import Any

from playhead.client.values import objects
from playhead.client.values.keeping import keep
from playhead.client.values.tracking import ObjectTracker
from playhead.schemas.paths import without_paths

_tracker = ObjectTracker()  # one for all hooks, since several may be given the same object


class CallBody:
    """`instance` is the method's `self` or `cls`, under that name."""

    def __init__(
        self, name: str, arguments: dict[str, Any], instance: dict[str, Any], ignored: Collection[str]
    ) -> None:
        self._tracked: list[tuple[object, Callable[[Any], Any]]] = []
        plain, data, self.uncompared = {}, {}, []
        for parameter, value in instance.items():
            data[parameter] = self._track(value, objects.data_of_instance)
        for parameter, value in arguments.items():
            kept = keep(value)
            plain[parameter] = kept.plain
            if not kept.lost or objects.belongs_to_a_framework(value):
                continue
            if objects.is_a_resource(value):
                self.uncompared.append(parameter)
            elif objects.has_own_attributes(value) and not isinstance(value, type):
                data[parameter] = self._track(value, objects.data_of_instance)
            else:
                data[parameter] = objects.data_of(value)
                if data[parameter] == kept.plain and not callable(value):  # all that is known of it is its type
                    self.uncompared.append(parameter)
        data = without_paths(data, ignored)
        self.uncompared += _too_large(data)
        optional = {"objects": data, "uncompared": self.uncompared, "ignored": list(ignored)}
        fields = {"name": name, "arguments": without_paths(plain, ignored)}
        self.json = as_json(fields | {field: value for field, value in optional.items() if value})

    def close(self) -> None:
        """Once the function has ended, or is known not to run."""
        while self._tracked:
            _tracker.end(*self._tracked.pop())

    def _track(self, value: object, read: Callable[[Any], Any]) -> Any:
        data = _tracker.begin(value, read)
        self._tracked.append((value, read))
        return data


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
