"""An exception as JSON, and made again: with the same text, and caught by the same `except` where that can be."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from playhead.client.classes import find_class, name_of
from playhead.client.values import Recipe, UnrestorableError, keep, restore

_IN_SLOTS = {OSError: ("errno", "strerror", "filename"), SystemExit: ("code",), StopIteration: ("value",)}
_MOST_FRAMES = 20


def keep_exception(error: BaseException) -> tuple[dict[str, str], Recipe]:
    slots = (name for kind, names in _IN_SLOTS.items() if isinstance(error, kind) for name in names)
    given = vars(error) | {name: value for name in slots if (value := getattr(error, name)) is not None}
    attributes = {name: keep(value) for name, value in given.items() if not name.startswith("__")}
    arguments = keep(error.args)
    frames = error.__traceback__ and error.__traceback__.tb_next  # the first is the hook's
    said = {"type": type(error).__name__, "message": str(error)}
    return said | {"traceback": "".join(traceback.format_tb(frames, -_MOST_FRAMES))}, {
        "classes": [name_of(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)],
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
    arguments, attributes, lost = (message,), {}, []
    with contextlib.suppress(UnrestorableError, TypeError):
        arguments = restore(*recipe.get("arguments", ()))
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
            error = _made(cls, arguments, attributes)
            if not lost and (cls.__name__, str(error), repr(error)) == (name, message, shown):
                return error
        with contextlib.suppress(Exception):  # some classes cannot be derived from, or made without their arguments
            return _made(type(name, (cls,), members | {"__module__": cls.__module__}), arguments, attributes)
    return Exception(message)


def _made(cls: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """Its constructor may take anything, so it is not run."""
    error: BaseException = cls.__new__(cls)
    error.args = arguments
    for name, value in attributes.items():
        if not name.startswith("__"):
            object.__setattr__(error, name, value)
    return error
