"""Lets a command take a group of flags as one dataclass, so that commands which share the group spell it once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a function's signature, so this one has each group's fields in the group's place."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(kind := parameter.annotation) and isinstance(kind, type):
            groups[parameter.name] = kind
            flags += inspect.signature(kind).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, kind in groups.items():
            given[name] = kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})
        command(**given)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    call.__dict__["__signature__"] = signature
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call
