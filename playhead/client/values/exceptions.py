"""Encodes an exception as JSON, and restores it with the same text so that the same `except` clause catches it.

An exception is recorded as a summary, which has its `type`, `message` and `traceback`, and a recipe for the rest.
"""

import contextlib
import json
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from playhead.client.values.decode import UnrestorableError, find_class, restore_value
from playhead.client.values.encode import Recipe, class_name, encode_value

_MAX_FRAMES = 20
_CLIENT_FOLDER = str(Path(__file__).parents[1])  # playhead/client, whose frames are left out of tracebacks
_STAND_IN_MARKER = "_playhead_stand_in"

# Tools often raise pydantic's ValidationError, and only its own factory method can create an instance.
_VALIDATION_ERROR = "pydantic_core._pydantic_core:ValidationError"

# The attributes that built-in exceptions keep outside their `__dict__`.
_SLOT_ATTRIBUTES = {OSError: ("errno", "strerror", "filename"), SystemExit: ("code",), StopIteration: ("value",)}

Refuse = Callable[[str], NoReturn]


def encode_exception(error: BaseException) -> tuple[dict[str, str], Recipe]:
    """Return an exception's summary and its recipe."""
    summary = {"type": type(error).__name__, "message": str(error), "traceback": _format_traceback(error)}
    classes = [class_name(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]

    recipe: Recipe = {}
    if isinstance(error, BaseExceptionGroup):
        recipe["members"] = [encode_exception(member) for member in error.exceptions]
    if _VALIDATION_ERROR in classes:
        recipe["validation"] = _encode_validation_error(error)
    recipe["classes"] = classes
    recipe["repr"] = repr(error)
    recipe["arguments"] = _encode_or_none(error.args)
    recipe["attributes"] = {name: _encode_or_none(value) for name, value in _get_attributes(error).items()}
    return summary, recipe


def _format_traceback(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    agent_frames = [frame for frame in frames if not frame.filename.startswith(_CLIENT_FOLDER)]
    return "".join(traceback.format_list(agent_frames[-_MAX_FRAMES:]))


def _get_attributes(error: BaseException) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(error).items() if not name.startswith("__")}
    for cls, names in _SLOT_ATTRIBUTES.items():
        if isinstance(error, cls):
            attributes |= {name: getattr(error, name) for name in names if getattr(error, name) is not None}
    return attributes


def _encode_or_none(value: object) -> list[Any] | None:
    encoded = encode_value(value)
    if encoded.lost:
        return None
    return [encoded.plain, encoded.recipe]


def _encode_validation_error(error: Any) -> dict[str, Any]:
    return {"title": error.title, "errors": json.loads(error.json(include_url=False))}


def restore_exception(summary: dict[str, Any], recipe: Recipe, refuse: Refuse) -> BaseException:
    """Restore an exception, as an instance of its own class if that gives the same text.

    Otherwise return a stand-in of the same name, derived from the nearest class that is loaded. `refuse` is called if
    the agent reads an attribute that could not be recorded, such as an HTTP response.
    """
    builder = _ExceptionBuilder(summary, recipe, refuse)
    for name in (*recipe.get("classes", ()), "builtins:Exception"):
        cls = find_class(name, lambda cls: issubclass(cls, BaseException))
        if cls is None:
            continue
        # Some classes cannot be created without their arguments, and some cannot be derived from.
        with contextlib.suppress(Exception):
            error = builder.build(cls)
            if builder.is_faithful(error):
                return error
        with contextlib.suppress(Exception):
            return builder.build(builder.derive_stand_in(cls))
    return Exception(builder.message)


def is_of_recorded_class(error: BaseException, recorded_class: str) -> bool:
    """Whether a restored exception really is an instance of the recorded class, and not only named like it."""
    real_classes = [cls for cls in type(error).__mro__ if _STAND_IN_MARKER not in vars(cls)]
    return recorded_class.rpartition(":")[2] in [cls.__qualname__ for cls in real_classes]


class _ExceptionBuilder:
    """Holds the restored parts of one exception, and builds it as an instance of a given class."""

    def __init__(self, summary: dict[str, Any], recipe: Recipe, refuse: Refuse) -> None:
        self.message = str(summary.get("message", ""))
        self._name = str(summary.get("type") or "Exception")
        self._repr = recipe.get("repr") or f"{self._name}({self.message!r})"
        self._recipe = recipe
        self._refuse = refuse
        self._arguments = self._restore_arguments()
        self._attributes: dict[str, Any] = {}
        self._lost_attributes: list[str] = []
        for name, encoded in recipe.get("attributes", {}).items():
            try:
                self._attributes[name] = restore_value(*encoded)
            except (UnrestorableError, TypeError):  # `encoded` is None if the attribute could not be recorded.
                self._lost_attributes.append(name)

    def build(self, cls: Any) -> BaseException:
        """Create the exception without running the class's `__init__`, whose parameters could be anything."""
        if "validation" in self._recipe and _VALIDATION_ERROR in map(class_name, cls.__mro__):
            return _build_validation_error(cls, self._recipe["validation"])
        new_arguments = self._arguments if issubclass(cls, BaseExceptionGroup) else ()
        error: BaseException = cls.__new__(cls, *new_arguments)
        error.args = self._arguments
        for name, value in self._attributes.items():
            if not name.startswith("__"):
                object.__setattr__(error, name, value)
        return error

    def is_faithful(self, error: BaseException) -> bool:
        """Whether the exception has all its attributes, and has the same name, `str` and `repr` as the recorded
        exception.
        """
        if self._lost_attributes or type(error).__name__ != self._name:
            return False
        return str(error) == self.message and repr(error) == self._repr

    def derive_stand_in(self, base: type) -> type:
        """Create a subclass that has the recorded name and text."""
        members: dict[str, Any] = {
            "__module__": base.__module__,
            "__str__": lambda _: self.message,
            "__repr__": lambda _: self._repr,
            _STAND_IN_MARKER: True,
        }
        for name in self._lost_attributes:
            if not name.startswith("_"):
                members[name] = self._refusing_property(name)
        return type(self._name, (base,), members)

    def _refusing_property(self, name: str) -> property:
        return property(lambda _: self._refuse(f"the attribute '{name}' of its {self._name} could not be kept"))

    def _restore_arguments(self) -> Any:
        if "members" in self._recipe:
            group_message = re.sub(r" \(\d+ sub-exceptions?\)$", "", self.message)
            members = [restore_exception(summary, recipe, self._refuse) for summary, recipe in self._recipe["members"]]
            return group_message, members
        try:
            return restore_value(*self._recipe.get("arguments", ()))
        except (UnrestorableError, TypeError):
            return (self.message,)


def _build_validation_error(cls: Any, recorded: dict[str, Any]) -> BaseException:
    details = [_restore_validation_detail(cls, detail) for detail in recorded["errors"]]
    error: BaseException = cls.from_exception_data(recorded["title"], details)
    error.args = ()  # as when a model raises it
    return error


def _restore_validation_detail(cls: Any, recorded: dict[str, Any]) -> dict[str, Any]:
    context = recorded.get("ctx", {})
    if recorded["type"] == "value_error" and context:
        context = context | {"error": ValueError(context["error"])}
    detail = {"type": recorded["type"], "loc": tuple(recorded["loc"]), "input": recorded.get("input"), "ctx": context}
    try:
        cls.from_exception_data("", [detail])
    except (KeyError, TypeError):  # pydantic does not know this type of error, so the tool defined it.
        detail["type"] = sys.modules["pydantic_core"].PydanticCustomError(recorded["type"], recorded["msg"])
    return detail
