"""Pairs the tool calls that a run's models asked for with the tools' own traffic, so that each call is one step.

Traffic is an exchange that went through Playhead by MCP, a hook or plain HTTP. It is paired with a call as follows:

- MCP or a hook: the call has the same name, with or without a prefix such as `mcp__trip__`. Among several such calls,
  the id that a span reports or else the values of the arguments decide.
- Plain HTTP: the call's longest argument is among the values in the request's path, query or body. A call with no
  arguments needs a word of its name in the path or the upstream's name. If two tools fit equally, neither is taken.

Pairing happens in the second stage of analysis, because an agent may start a tool before the response that asks for it
has ended.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.linking.tool_traffic import (
    NO_VALUES,
    NameMatch,
    count_shared_words,
    match_name,
    normalize_name,
    requested_values,
)
from playhead.schemas.jsontext import canonical
from playhead.schemas.readings import Reading, ResultFact, WireFacts, late_step_id, tool_step_id
from playhead.schemas.steps import Step

_MAX_OPEN_CALLS = 1000  # bounds the search, since a call that is only a router's decision stays open for ever
_MAX_UNREQUESTED = 64


@dataclass(eq=False, slots=True)
class ToolAttempt:
    """One try of a tool, as its traffic shows it. It has several exchanges if the server asked for more input."""

    step: str  # the id of its tool step
    model_step: str | None = None  # the step that asked for it
    position: int | None = None  # of the call in that step's response
    retry_of: str | None = None
    text_step: str | None = None  # if a later request reports the call in text, the step id derived from that report
    exchanges: list[str] = field(default_factory=list)


class _UnpairedCall(NamedTuple):
    """A call that a response asked for, and whose traffic has not been seen yet."""

    model_step: str
    position: int
    name: str  # normalized
    values: tuple[str, ...]
    arguments_digest: str
    call_id: str | None


class _Traffic(NamedTuple):
    """An exchange of a tool, with the attempt that it belongs to."""

    attempt: ToolAttempt
    step: Step
    wire: WireFacts


class _NameFit(NamedTuple):
    """How well an open call fits MCP or hook traffic. Higher is better, and the first field counts most."""

    has_same_id: bool
    has_same_arguments: bool
    share_of_values: float
    has_whole_name: bool
    words_shared_with_server: int
    name_match: NameMatch


class _HttpFit(NamedTuple):
    """How well an open call fits a plain HTTP request. Higher is better, and the first field counts most."""

    has_longest_value: bool
    words_shared_with_url: int
    shared_values: int


class ToolCallMatcher:
    """Pairs the calls and the traffic of one run. Give it each step when it begins and when it ends, in time order."""

    def __init__(self) -> None:
        self._unpaired: OrderedDict[str, _UnpairedCall] = OrderedDict()  # by tool step
        self._open_turns: dict[str, int] = {}  # the number of calls of each model step that is not yet continued
        self._model_starts: dict[str, datetime] = {}
        self._models_in_flight: dict[str, datetime] = {}  # their starts, oldest first
        self._running: dict[str, _Traffic] = {}  # by exchange
        self._paused: dict[str, list[ToolAttempt]] = {}  # by the digest of their request
        self._failed: dict[str, ToolAttempt] = {}  # likewise
        self._unrequested: deque[_Traffic] = deque(maxlen=_MAX_UNREQUESTED)  # traffic with no known call
        self._early: dict[ToolAttempt, _Traffic] = {}  # traffic that a streaming response may still ask for
        self._ended: list[tuple[ToolAttempt, Reading]] = []

    def begin(self, reading: Reading) -> ToolAttempt | None:
        """Record a step that has begun. If it is a tool's traffic, return the attempt that it belongs to."""
        step = reading.step
        if step.kind == "model":
            self._model_starts[step.id] = step.started_at
            self._models_in_flight[step.id] = step.started_at
            self._close_turn(step.parent or "")
        wire = reading.facts.wire
        if not wire:
            return None
        attempt = self._find_attempt(reading, wire)
        if attempt:
            attempt.exchanges.append(step.id)
            self._running[step.id] = _Traffic(attempt, step, wire)
        return attempt

    def end(self, reading: Reading) -> None:
        step = reading.step
        wire = reading.facts.wire
        if self._models_in_flight.pop(step.id, None):
            self._open_turn(step)
            self._expire_early_traffic()
        elif wire and step.id in self._running:
            attempt = self._running.pop(step.id).attempt
            self._ended.append((attempt, reading))
            if wire.pauses:
                self._paused.setdefault(reading.facts.asked, []).append(attempt)
            elif step.error:
                self._failed[reading.facts.asked] = attempt

    def take_ended(self) -> list[tuple[ToolAttempt, Reading]]:
        """Remove and return the tool exchanges that have ended, except those that a response may yet ask for."""
        ready = [(attempt, reading) for attempt, reading in self._ended if attempt not in self._early]
        self._ended = [(attempt, reading) for attempt, reading in self._ended if attempt in self._early]
        return ready

    def match_text_results(self, reading: Reading) -> list[ToolAttempt]:
        """Pair the calls that a request reports in text, as with ReAct, with traffic that was already seen."""
        parent = reading.step.parent
        if not parent or parent not in self._model_starts:
            return []
        attempts = []
        for position, result in enumerate(reading.facts.results):
            if result.call is not None:
                continue
            if attempt := self._find_unrequested(result, since=self._model_starts[parent]):
                attempt.model_step = parent
                attempt.text_step = late_step_id(reading.step.id, position)
                self._early.pop(attempt, None)
                attempts.append(attempt)
        return attempts

    def _find_unrequested(self, result: ResultFact, since: datetime) -> ToolAttempt | None:
        name = normalize_name(result.name or "")
        values = set(requested_values(result.arguments))
        candidates = [
            traffic
            for traffic in reversed(self._unrequested)
            if not traffic.attempt.model_step
            and traffic.step.started_at > since
            and match_name(name, traffic.wire.words) >= NameMatch.PREFIXED
        ]
        best = max(candidates, key=lambda traffic: len(values.intersection(traffic.wire.values)), default=None)
        return best.attempt if best else None

    def _open_turn(self, step: Step) -> None:
        """Start looking for the traffic of a response's calls."""
        if step.error or not step.tool_calls:
            return
        self._open_turns[step.id] = len(step.tool_calls)
        for position, call in enumerate(step.tool_calls):
            self._unpaired[tool_step_id(step.id, position)] = _UnpairedCall(
                step.id,
                position,
                normalize_name(call.name),
                requested_values(call.arguments),
                _digest(call.arguments),
                call.id,
            )
        while len(self._unpaired) > _MAX_OPEN_CALLS:
            self._unpaired.popitem(last=False)
        if step.streamed:
            self._pair_early_traffic(step)

    def _close_turn(self, model_step: str) -> None:
        """Stop looking for the traffic of a step's calls, because a request has continued it."""
        for position in range(self._open_turns.pop(model_step, 0)):
            self._unpaired.pop(tool_step_id(model_step, position), None)

    def _pair_early_traffic(self, step: Step) -> None:
        for traffic in list(self._early.values()):
            call = self._find_call(traffic.step, traffic.wire)
            if call and call.model_step == step.id and traffic.step.started_at > step.started_at:
                self._pair(traffic.attempt, call)
                del self._early[traffic.attempt]

    def _expire_early_traffic(self) -> None:
        """Keep only the traffic that began during a model call that is still in flight."""
        oldest_start = next(iter(self._models_in_flight.values()), None)
        self._early = {
            attempt: traffic
            for attempt, traffic in self._early.items()
            if oldest_start and traffic.step.started_at > oldest_start
        }

    def _find_attempt(self, reading: Reading, wire: WireFacts) -> ToolAttempt | None:
        """Decide whether an exchange resumes an attempt, retries one or begins one. Plain HTTP may be none of these."""
        step = reading.step
        if wire.resumes and self._paused.get(reading.facts.asked):
            return self._paused[reading.facts.asked].pop(0)

        call = self._find_call(step, wire)
        failed = self._failed.pop(reading.facts.asked, None)
        if failed and failed.model_step in self._open_turns:
            # It repeats a failed call of an open turn. That is a retry, unless the model asked for the same call twice.
            was_asked_again = call and wire.seen != "http" and call.arguments_digest == _sent_digest(step)
            if not was_asked_again:
                return ToolAttempt(step.id, failed.model_step, failed.position, retry_of=failed.step)

        attempt = ToolAttempt(step.id)
        if call:
            self._pair(attempt, call)
            return attempt
        if wire.seen == "http":
            return None
        traffic = _Traffic(attempt, step, wire)
        self._unrequested.append(traffic)
        if self._models_in_flight and len(self._early) < _MAX_OPEN_CALLS:
            self._early[attempt] = traffic
        return attempt

    def _pair(self, attempt: ToolAttempt, call: _UnpairedCall) -> None:
        attempt.step = tool_step_id(call.model_step, call.position)
        attempt.model_step = call.model_step
        attempt.position = call.position
        del self._unpaired[attempt.step]

    def _find_call(self, step: Step, wire: WireFacts) -> _UnpairedCall | None:
        if wire.seen == "http":
            return self._find_call_by_values(wire)
        return self._find_call_by_name(step, wire)

    def _find_call_by_name(self, step: Step, wire: WireFacts) -> _UnpairedCall | None:
        sent = {*wire.values, NO_VALUES}
        digest = _sent_digest(step)
        # A hooked function may call another with different arguments, so a nested call must match by more than its
        # name.
        is_nested = any(hook.step.id != step.id and hook.step.tool for hook in self._running_hooks())
        fits: dict[_UnpairedCall, _NameFit] = {}
        for call in self._unpaired.values():
            name_match = match_name(call.name, wire.words)
            if name_match is NameMatch.NONE:
                continue
            has_whole_name = name_match >= NameMatch.PREFIXED
            shared = len(sent.intersection(call.values))
            has_same_id = bool(call.call_id and step.tool and step.tool.call_id == call.call_id)
            if has_same_id or shared or (has_whole_name and not is_nested):
                server_words = count_shared_words(call.name, normalize_name(step.upstream or ""))
                share = shared / len(call.values)
                fits[call] = _NameFit(
                    has_same_id, call.arguments_digest == digest, share, has_whole_name, server_words, name_match
                )
        return max(fits, key=fits.__getitem__, default=None)

    def _find_call_by_values(self, wire: WireFacts) -> _UnpairedCall | None:
        sent = set(wire.values)
        # A request with the values of a running hooked function was probably sent by that function.
        hooked_values = set[str]().union(*(hook.wire.values for hook in self._running_hooks()))
        fits: dict[_UnpairedCall, _HttpFit] = {}
        for call in self._unpaired.values():
            longest = call.values[0]
            if longest != NO_VALUES and longest not in sent:
                continue
            url_words = count_shared_words(call.name, wire.words)
            needs_name = longest == NO_VALUES or longest in hooked_values
            if url_words or not needs_name:
                fits[call] = _HttpFit(longest in sent, url_words, len(sent.intersection(call.values)))
        best_fit = max(fits.values(), default=None)
        best = [call for call, fit in fits.items() if fit == best_fit]
        return best[0] if len({call.name for call in best}) == 1 else None

    def _running_hooks(self) -> list[_Traffic]:
        return [traffic for traffic in self._running.values() if traffic.wire.seen == "hook"]


def _digest(arguments: object) -> str:
    return short_hash(canonical(arguments))


def _sent_digest(step: Step) -> str:
    return _digest(step.tool.arguments if step.tool else None)
