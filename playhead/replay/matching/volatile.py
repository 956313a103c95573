"""Turns what Playhead knows about coding agents into the rules for matching one tape.

Most volatile values are simply hidden. A name, such as the folder or a sub-agent's id, takes more. It is hidden
wherever it occurs, and the recorded tool calls that use it must get the name that it has in the replay.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from playhead.analysis.coding_agents import CodingAgent, VolatileValue, recognize_coding_agent
from playhead.formats.recording import Recording, with_request_body
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.ignores import IgnoreRule
from playhead.replay.matching.json_paths import JsonPath
from playhead.replay.matching.normal_form import normal_form
from playhead.replay.matching.renaming import compile_names
from playhead.schemas.exchange import Request
from playhead.wire.providers.registry import detect_api

_MIN_NAME_LENGTH = 3  # a shorter name, such as the folder /, occurs all over by chance


class _AgentRule(NamedTuple):
    """The rule for one volatile value at one of its paths."""

    value: VolatileValue
    rule: IgnoreRule


class VolatileValues:
    """The volatile values of the coding agents that made some recordings. Other recordings have none."""

    def __init__(self, *recordings: Recording) -> None:
        self.labels: dict[str, list[str]] = {}
        """What the recordings have of them, by agent."""
        self._rules: dict[str, list[_AgentRule]] = {}
        self._names: set[str] = set()
        self._result_paths: set[JsonPath] = set()
        for exchange, body in chain.from_iterable(recording.calls() for recording in recordings):
            agent = recognize_coding_agent(exchange.request.headers)
            if agent and detect_api(exchange.request):
                self._read_recorded(agent, with_request_body(exchange, body.join()).request)

    def _read_recorded(self, agent: CodingAgent, request: Request) -> None:
        if agent.name not in self._rules:
            self._rules[agent.name] = _compile_rules(agent)
            self._result_paths.update(map(JsonPath.parse, agent.result_paths))
        content = normal_form(request).content
        listed = self.labels.get(agent.name, [])
        unlisted_rules = [each for each in self._rules[agent.name] if each.value.label not in listed]
        for label, values in _find_values(unlisted_rules, content).items():
            if values:
                self.labels.setdefault(agent.name, []).append(label)
        self._add_names(content)

    def build_ignores(self) -> list[IgnoreRule]:
        """Return the rules that hide these values, and all the names that are known so far."""
        ignores = [rule for rules in self._rules.values() for _, rule in rules]
        if self._names:
            ignores.append(IgnoreRule(compile_names(self._names)))
        return ignores

    def blank_result(self, text: str) -> str:
        """Hide these values in a tool's result that has been taken out of its request."""
        for _, rule in chain.from_iterable(self._rules.values()):
            if rule.path in self._result_paths:
                text = rule.blank_text(text)
        return text

    def learn_names(self, request: Request) -> set[str]:
        """Take note of the names in a request of the replay, and return those that are new."""
        if not self._rules:
            return set()
        return self._add_names(normal_form(request).content)

    def find_new_names(self, call: RecordedCall, received: Request) -> dict[str, str]:
        """For a request that matches a call, return the name that the replay has for each name that changed."""
        if not self._rules:
            return {}
        received_names = self._find_names(normal_form(received).content)
        pairs: list[tuple[str, str]] = []
        for label, recorded_names in self._find_names(normal_form(call.request).content).items():
            pairs += zip(recorded_names, received_names[label], strict=False)
        return {old: new for old, new in pairs if old != new and len(old) >= _MIN_NAME_LENGTH}

    def _add_names(self, content: Any) -> set[str]:
        found = {name for names in self._find_names(content).values() for name in names}
        new_names = {name for name in found - self._names if len(name) >= _MIN_NAME_LENGTH}
        self._names |= new_names
        return new_names

    def _find_names(self, content: Any) -> defaultdict[str, list[str]]:
        name_rules = [each for rules in self._rules.values() for each in rules if each.value.is_name]
        return _find_values(name_rules, content)


def _find_values(rules: Iterable[_AgentRule], content: Any) -> defaultdict[str, list[Any]]:
    """Return what these rules hide of a request's content, by label."""
    values_at: dict[JsonPath, list[Any]] = {}
    found: defaultdict[str, list[Any]] = defaultdict(list)
    for value, rule in rules:
        assert rule.path
        if rule.path not in values_at:
            values_at[rule.path] = rule.path.find(content)
        found[value.label] += rule.find_in(values_at[rule.path])
    return found


def _compile_rules(agent: CodingAgent) -> list[_AgentRule]:
    rules = []
    for value in agent.volatile_values:
        pattern = re.compile(value.pattern) if value.pattern else None
        rules += [_AgentRule(value, IgnoreRule(pattern, JsonPath.parse(path), group=1)) for path in value.paths]
    return rules
