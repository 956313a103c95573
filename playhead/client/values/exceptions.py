"""An exception as JSON, and made again: with the same text, and caught by the same `except` where that can be.

pydantic's ValidationError, which tools often raise, and which only its own factory can make.
"""

import contextlib
import json
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from playhead.client.values.decode import UnrestorableError, restore
from playhead.client.values.encode import Recipe, find_class, keep, name_of

NAME = "pydantic_core._pydantic_core:ValidationError"


def keep_validation(error: Any) -> dict[str, Any]:
    return {"title": error.title, "errors": json.loads(error.json(include_url=False))}


def make_validation(cls: Any, kept: dict[str, Any]) -> BaseException:
    lines = []
    for line in kept["errors"]:
        context = line.get("ctx", {})
        context |= {"error": ValueError(context["error"])} if line["type"] == "value_error" and context else {}
        made = {"type": line["type"], "loc": tuple(line["loc"]), "input": line.get("input"), "ctx": context}
        try:
            cls.from_exception_data("", [made])
        except (KeyError, TypeError):  # a type of the tool's own
            made["type"] = sys.modules["pydantic_core"].PydanticCustomError(line["type"], line["msg"])
        lines.append(made)
    error: BaseException = cls.from_exception_data(kept["title"], lines)
    error.args = ()  # as when a model raises it
    return error


STAND_IN = "_playhead_stand_in"

_IN_SLOTS = {OSError: ("errno", "strerror", "filename"), SystemExit: ("code",), StopIteration: ("value",)}
_MOST_FRAMES = 20
_OURS = str(Path(__file__).parents[1])


def keep_exception(error: BaseException) -> tuple[dict[str, str], Recipe]:
    slots = (name for kind, names in _IN_SLOTS.items() if isinstance(error, kind) for name in names)
    given = vars(error) | {name: value for name in slots if (value := getattr(error, name)) is not None}
    attributes = {name: keep(value) for name, value in given.items() if not name.startswith("__")}
    arguments = keep(error.args)
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(_OURS)]
    group = {"members": list(map(keep_exception, error.exceptions))} if isinstance(error, BaseExceptionGroup) else {}
    classes = [name_of(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    said = {"type": type(error).__name__, "message": str(error)}
    return said | {"traceback": "".join(traceback.format_list(frames[-_MOST_FRAMES:]))}, {
        **group,
        **({"validation": keep_validation(error)} if NAME in classes else {}),
        "classes": classes,
        "repr": repr(error),
        "arguments": None if arguments.lost else [arguments.plain, arguments.recipe],
        "attributes": {name: None if one.lost else [one.plain, one.recipe] for name, one in attributes.items()},
    }


def restore_exception(said: dict[str, Any], recipe: Recipe, refuse: Callable[[str], NoReturn]) -> BaseException:
    """Of its own class if that gives the same text, else of a stand-in below the nearest class that is loaded.

    `refuse` is called if the agent reads an attribute that could not be kept, such as an HTTP response.
    """
    message, name = str(said.get("message", "")), str(said.get("type") or "Exception")
    shown = recipe.get("repr") or f"{name}({message!r})"
    arguments: tuple[Any, ...] = (message,)
    attributes, lost = {}, []
    with contextlib.suppress(UnrestorableError, TypeError):
        arguments = restore(*recipe.get("arguments", ()))
    if "members" in recipe:
        arguments = (
            re.sub(r" \(\d+ sub-exceptions?\)$", "", message),
            [restore_exception(one, how, refuse) for one, how in recipe["members"]],
        )
    for attribute, kept in recipe.get("attributes", {}).items():
        try:
            attributes[attribute] = restore(*kept)
        except (UnrestorableError, TypeError):
            lost.append(attribute)

    def missing(attribute: str) -> property:
        return property(lambda _: refuse(f"the attribute '{attribute}' of its {name} could not be kept"))

    members = {"__str__": lambda _: message, "__repr__": lambda _: shown}
    members |= {attribute: missing(attribute) for attribute in lost if not attribute.startswith("_")}
    for known in (*recipe.get("classes", ()), "builtins:Exception"):
        if not (cls := find_class(known, lambda cls: issubclass(cls, BaseException))):
            continue
        with contextlib.suppress(Exception):
            error = _made(cls, arguments, attributes, recipe)
            if not lost and (cls.__name__, str(error), repr(error)) == (name, message, shown):
                return error
        with contextlib.suppress(Exception):  # some classes cannot be derived from, or made without their arguments
            return _made(
                type(name, (cls,), members | {"__module__": cls.__module__, STAND_IN: True}),
                arguments,
                attributes,
                recipe,
            )
    return Exception(message)


def _made(cls: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], recipe: Recipe) -> BaseException:
    """Its constructor may take anything, so it is not run."""
    if "validation" in recipe and NAME in map(name_of, cls.__mro__):
        return make_validation(cls, recipe["validation"])
    error: BaseException = cls.__new__(cls, *arguments * issubclass(cls, BaseExceptionGroup))
    error.args = arguments
    for name, value in attributes.items():
        if not name.startswith("__"):
            object.__setattr__(error, name, value)
    return error
