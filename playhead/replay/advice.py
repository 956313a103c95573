"""Words a replay's advice for the way in which the user started it.

The same option is a flag of `playhead replay`, a key of a suite, and an argument of the pytest mark. A message that
names an option gets its spelling from here, so that the user can really follow it.
"""

import json
import shlex
from collections.abc import Sequence
from typing import Literal

Caller = Literal["command", "suite", "pytest"]
"""What started a replay: a command that has the flags of `playhead replay`, `playhead test`, or a marked test."""

_ListOption = Literal["allow_tools", "allow_network", "via"]

_FLAGS: dict[_ListOption, str] = {"allow_tools": "--allow-tool", "allow_network": "--allow-network", "via": "--via"}


def option_name(caller: Caller, option: _ListOption) -> str:
    """Return what the caller calls an option."""
    return _FLAGS[option] if caller == "command" else option


def spell_option(caller: Caller, option: _ListOption, values: Sequence[str]) -> str:
    """Write an option with its values, to follow the word "add"."""
    if caller == "command":
        return " ".join(f"{_FLAGS[option]} {shlex.quote(value)}" for value in values)
    return _spell_setting(caller, option, json.dumps(list(values), ensure_ascii=False))


def spell_allow_unverified(caller: Caller) -> str:
    """Write the option that accepts steps which cannot be verified, to follow the word "add"."""
    if caller == "command":
        return "--allow-unverified"
    return _spell_setting(caller, "allow_unverified", "true" if caller == "suite" else "True")


def _spell_setting(caller: Caller, name: str, value: str) -> str:
    if caller == "suite":
        return f"{name} = {value} to the case"
    return f"{name}={value} to the mark"
