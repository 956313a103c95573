"""Words a replay's advice for the way in which the user started it.

The same option is a flag of `playhead replay`, a key of a suite, an argument of the pytest mark, and an option of a
Vitest test. A message that names an option or the hook gets its spelling from here, so that the user can follow it.
"""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Literal

from playhead.schemas.exchange import Exchange, get_header

ReplayCaller = Literal["command", "suite", "pytest", "vitest"]
"""What started a replay: a command that has the flags of `playhead replay`, `playhead test`, or a test runner."""

TEST_RUNNERS: tuple[ReplayCaller, ...] = ("pytest", "vitest")
"""The callers whose agent is a test, and not a command."""

_ListOption = Literal["allow_tools", "allow_network", "via"]

_FLAGS: dict[_ListOption, str] = {"allow_tools": "--allow-tool", "allow_network": "--allow-network", "via": "--via"}

# As in `ai/6.0.1 runtime/node.js/20`, `OpenAI/JS 6.1.0`, and the `node` of a plain `fetch`.
_JAVASCRIPT_CLIENT = re.compile(r"\b(?:node|undici|axios|ai-sdk|js|bun|deno)\b", re.IGNORECASE)


def option_name(caller: ReplayCaller, option: _ListOption) -> str:
    """Return what the caller calls an option."""
    if caller == "command":
        return _FLAGS[option]
    if caller == "vitest":
        return _camel_case(option)
    return option


def spell_option(caller: ReplayCaller, option: _ListOption, values: Sequence[str]) -> str:
    """Write an option with its values, to follow the word "add"."""
    if caller == "command":
        return " ".join(f"{_FLAGS[option]} {shlex.quote(value)}" for value in values)
    return _spell_setting(caller, option, json.dumps(list(values), ensure_ascii=False))


def spell_allow_unverified(caller: ReplayCaller) -> str:
    """Write the option that accepts steps which cannot be verified, to follow the word "add"."""
    if caller == "command":
        return "--allow-unverified"
    return _spell_setting(caller, "allow_unverified", "True" if caller == "pytest" else "true")


def _spell_setting(caller: ReplayCaller, name: str, value: str) -> str:
    if caller == "suite":
        return f"{name} = {value} to the case"
    if caller == "vitest":
        return f"{_camel_case(name)}: {value} to the options of recorded()"
    return f"{name}={value} to the mark"


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def format_hook_name(exchanges: Iterable[Exchange]) -> str:
    """Write the hook in the language of the agent that made these calls, judging by its HTTP client."""
    clients = {get_header(exchange.request.headers, "user-agent") or "" for exchange in exchanges}
    if any(_JAVASCRIPT_CLIENT.search(client) for client in clients):
        return "tool() from Playhead's npm package"
    return "@playhead.tool"
