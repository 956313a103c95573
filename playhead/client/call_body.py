"""The JSON bodies that describe a hooked call: the request with its arguments, and the response with its outcome.

The request has the tool's `name` and `arguments`, and under `objects` the plain data of `self` and of other objects.
The response has a `result` or an `error`, and under `restore` the Python types of whatever is not plain JSON. Both
bodies are stored on tapes unchanged, in an exchange whose method is `HOOK`.
"""

import json
import logging
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from playhead.client.values import objects
from playhead.client.values.decode import UnrestorableError, restore_value
from playhead.client.values.encode import EncodedValue, Recipe, encode_value
from playhead.client.values.exceptions import encode_exception, is_of_recorded_class, restore_exception
from playhead.client.values.objects import ObjectTracker
from playhead.schemas.marks import REDACTED
from playhead.schemas.paths import digest_json, without_paths

log = logging.getLogger("playhead")

_MAX_ATTRIBUTE_JSON_LENGTH = 2**16  # A longer attribute is sent as a digest.

_tracker = ObjectTracker()  # Shared by all hooks, because several hooks may be given the same object.


class CallBody:
    """The request for one call. `instance` holds a method's `self` or `cls`, under that name.

    Call `enter` just before the function runs, and `close` when it has ended or will not run. Changes to the call's
    objects between `enter` and `close` are then left out of later requests.
    """

    def __init__(
        self, name: str, arguments: dict[str, Any], instance: dict[str, Any], ignored: Collection[str]
    ) -> None:
        self.uncompared: list[str] = []
        """The parameters and attributes that a replay cannot compare, because they have no plain data or too much of
        it.
        """
        self._arguments: dict[str, Any] = {}
        self._object_data: dict[str, Any] = {}
        self._unstable: dict[str, str] = {}
        self._tracked: list[object] = []
        self._in_use: list[object] = []

        for parameter, value in instance.items():
            self._add_tracked_object(parameter, value)
        for parameter, value in arguments.items():
            self._add_argument(parameter, value)
        object_data = without_paths(self._object_data, ignored)
        self.uncompared += _find_too_large(object_data)

        optional_fields = {
            "objects": {parameter: _digest_long_attributes(data) for parameter, data in object_data.items()},
            "unstable": {path: digest for path, digest in self._unstable.items() if path not in ignored},
            "uncompared": self.uncompared,
            "ignored": list(ignored),
        }
        fields = {"name": name, "arguments": without_paths(self._arguments, ignored)}
        fields |= {key: value for key, value in optional_fields.items() if value}
        self.json = to_json(fields)

    def enter(self) -> None:
        if self._in_use:
            return
        self._in_use = list(self._tracked)
        for value in self._in_use:
            _tracker.enter(value)

    def close(self) -> None:
        while self._in_use:
            _tracker.leave(self._in_use.pop())

    def _add_argument(self, parameter: str, value: object) -> None:
        """Add an argument as JSON.

        If the JSON loses part of the value, add a snapshot of the value's plain data too.
        """
        encoded = encode_value(value)
        self._arguments[parameter] = encoded.plain
        if not encoded.lost or objects.is_framework_object(value):
            return
        if objects.is_resource(value):
            self.uncompared.append(parameter)
        elif objects.has_own_attributes(value) and not isinstance(value, type):
            self._add_tracked_object(parameter, value)
        else:
            data = objects.snapshot(value)
            self._object_data[parameter] = data
            only_type_is_known = data == encoded.plain and not callable(value)
            if only_type_is_known:
                self.uncompared.append(parameter)

    def _add_tracked_object(self, parameter: str, value: object) -> None:
        data = _tracker.snapshot(value)
        self._tracked.append(value)
        self._object_data[parameter] = data.attributes
        for attribute, digest in data.unstable.items():
            self._unstable[f"{parameter}.{attribute}"] = digest


def _digest_long_attributes(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    too_long = [name for name, value in data.items() if len(json.dumps(value)) > _MAX_ATTRIBUTE_JSON_LENGTH]
    return data | {name: digest_json(data[name]) for name in too_long}


def _find_too_large(object_data: dict[str, Any]) -> list[str]:
    paths = []
    for parameter, data in object_data.items():
        if data == objects.TOO_LARGE:
            paths.append(parameter)
        elif isinstance(data, dict):
            paths += [f"{parameter}.{name}" for name, value in data.items() if value == objects.TOO_LARGE]
    return paths


def result_body(result: EncodedValue, duration_ms: float, was_awaited: bool) -> bytes:
    """Build the response for a call that returned. `was_awaited` is explained in `RecordedOutcome`."""
    recipe: Recipe = {}
    if result.recipe:
        recipe["value"] = result.recipe
    return _outcome_body({"result": result.plain, "duration_ms": duration_ms}, recipe, was_awaited)


def error_body(error: BaseException, duration_ms: float, was_awaited: bool) -> bytes:
    """Build the response for a call that raised."""
    summary, recipe = encode_exception(error)
    return _outcome_body({"error": summary, "duration_ms": duration_ms}, recipe, was_awaited)


def _outcome_body(fields: dict[str, Any], recipe: Recipe, was_awaited: bool) -> bytes:
    if was_awaited:
        recipe = recipe | {"awaited": True}
    if recipe:
        fields = fields | {"restore": recipe}
    return to_json(fields)


class RecordedOutcome:
    """The response that a tape or a mock has for a call of the tool `name`."""

    def __init__(self, name: str, body: bytes) -> None:
        self._name = name
        self._outcome: dict[str, Any] = dict(json.loads(body))
        recipe = self._outcome.get("restore")
        self._recipe: Recipe = recipe if isinstance(recipe, dict) else {}
        self.was_awaited = bool(self._recipe.get("awaited"))
        """Whether a function that looks sync returned a coroutine, so that a replay must return one too."""

    def play(self, refuse: Callable[[str], NoReturn]) -> Any:
        """Return the recorded result, or raise the recorded exception. If that is impossible, call `refuse` with the
        reason.
        """
        try:
            if not self._outcome.get("error"):
                return restore_value(self._outcome["result"], self._recipe.get("value"))
            error = restore_exception(self._outcome["error"], self._recipe, refuse)
        except UnrestorableError as problem:
            if problem.is_type_mismatch and REDACTED in json.dumps(self._outcome.get("result")):
                refuse("a part of its result was taken for a credential and replaced. Return that part as a str")
            refuse(f"{problem}. Fix that, and record the tape again")
        except (AttributeError, KeyError, TypeError, ValueError):
            refuse("its outcome on the tape is damaged. Record the tape again")

        class_name = self._recipe.get("classes", [""])[0]
        if class_name and not is_of_recorded_class(error, class_name):
            log.warning(
                "playhead: the class %s is not loaded, so '%s' raises a stand-in of that name", class_name, self._name
            )
        raise error


def to_json(value: object) -> bytes:
    """Encode compactly. A lone surrogate, which UTF-8 cannot hold, becomes a JSON escape."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")
