"""Rules for the text and the values that do not count when two requests or two runs are compared."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from playhead.replay.matching.json_paths import JsonPath

BLANK = "[ignored]"


@dataclass(frozen=True)
class IgnoreRule:
    """Hides the text that `pattern` finds anywhere, the whole values at `path`, or such text in the strings there."""

    pattern: re.Pattern[str] | None = None
    path: JsonPath | None = None
    group: int = 0
    """The group of the pattern that is hidden."""

    def blank_text(self, text: str) -> str:
        assert self.pattern
        return self.pattern.sub(self._blank_match, text)

    def find_in(self, values: list[Any]) -> list[Any]:
        """Return what the rule hides of the values at its path."""
        if not self.pattern:
            return values
        return [match[self.group] for text in values if isinstance(text, str) for match in self.pattern.finditer(text)]

    def _blank_match(self, match: re.Match[str]) -> str:
        if not match[0]:
            return ""
        start, end = match.span(self.group)
        return match.string[match.start() : start] + BLANK + match.string[end : match.end()]


Ignores = Sequence[IgnoreRule]
"""The rules of `--ignore`, of `--ignore-path` and of a coding agent."""


def blank_ignored(value: Any, ignores: Ignores) -> Any:
    """Return a JSON value without the ignored values, with `BLANK` for ignored text, and with 1.0 written as 1."""
    rules_by_path: dict[JsonPath, list[IgnoreRule]] = {}
    for rule in ignores:
        if rule.path:
            rules_by_path.setdefault(rule.path, []).append(rule)
    for path, rules in rules_by_path.items():
        value = path.replace(value, functools.partial(_blank_at_path, rules=rules))
    return _blank_everywhere(value, [rule for rule in ignores if not rule.path])


def _blank_at_path(value: Any, rules: Ignores) -> Any:
    for rule in rules:
        if not rule.pattern:
            return UNSET
        if isinstance(value, str):
            value = rule.blank_text(value)
    return value


def _blank_everywhere(value: Any, rules: Ignores) -> Any:
    if isinstance(value, str):
        for rule in rules:
            value = rule.blank_text(value)
        return value
    if isinstance(value, dict):
        return {key: _blank_everywhere(item, rules) for key, item in value.items()}
    if isinstance(value, list):
        return [_blank_everywhere(item, rules) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
