"""Pairs the tool calls that a run's models asked for with those that were seen on the wire, so that each is one step.

"On the wire" is through the proxy itself: by MCP, a hook or plain HTTP. Give `ToolCallMatcher` a run's steps as
they begin and
end, in that order.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from playhead.analysis.digests import label
from playhead.analysis.linking import clues as likeness
from playhead.schemas.jsontext import canonical
from playhead.schemas.readings import Reading, WireFacts, late_step_id, tool_step_id
from playhead.schemas.runs import Step

_MOST_OPEN = 1000  # it bounds the search; a call that is only a router's decision stays open for ever
_MOST_UNASKED = 64


@dataclass(eq=False, slots=True)
class ToolAttempt:
    """One try of a tool on the wire. It has several exchanges if the server asked for more input on the way."""

    step: str  # its tool step's id
    asker: str | None = None
    call: int | None = None  # its place in the asker's reply
    retry_of: str | None = None
    told_as: str | None = None  # the id that it would have had, if only a later request's prose shows who asked
    exchanges: list[str] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Wanted:
    """A call that a reply asked for, and that the wire has not shown yet."""

    asker: str
    call: int
    words: str
    values: tuple[str, ...]
    digest: str


class _Unasked(NamedTuple):
    """A call on the wire that no reply is known to have asked for."""

    use: ToolAttempt
    wire: WireFacts
    began: datetime


class ToolCallMatcher:
    def __init__(self) -> None:
        self._wanted: OrderedDict[str, _Wanted] = OrderedDict()  # by tool step
        self._open: dict[str, int] = {}  # the steps that no request has continued, and how many calls each has
        self._running: dict[str, tuple[ToolAttempt, Reading]] = {}  # by exchange
        self._paused: dict[str, list[ToolAttempt]] = {}  # by the digest of their call
        self._failed: dict[str, ToolAttempt] = {}
        self._began: dict[str, datetime] = {}  # of each model call
        self._streams: dict[str, datetime] = {}  # the model calls in flight
        self._early: dict[ToolAttempt, Reading] = {}  # asked for by nobody yet, though one of those still may
        self._unasked: deque[_Unasked] = deque(maxlen=_MOST_UNASKED)
        self._ended: list[tuple[ToolAttempt, Reading]] = []

    def begin(self, reading: Reading) -> ToolAttempt | None:
        """None for what is no tool's call."""
        step, wire = reading.step, reading.facts.wire
        if step.kind == "model":
            self._streams[step.id] = self._began[step.id] = step.started_at
            for call in range(self._open.pop(step.parent or "", 0)):
                self._wanted.pop(tool_step_id(step.parent or "", call), None)
        if not wire or not (use := self._use(reading, wire)):
            return None
        use.exchanges.append(step.id)
        self._running[step.id] = use, reading
        return use

    def told(self, reading: Reading) -> list[ToolAttempt]:
        """The calls in a request's prose, as with ReAct, that the wire has shown already."""
        found, parent = [], reading.step.parent
        for place, result in enumerate(reading.facts.results if parent in self._began else ()):
            if result.call is not None or not parent:
                continue
            words, values = likeness.words_of(result.name or ""), set(likeness.asked_values(result.arguments))
            free = (one for one in reversed(self._unasked) if not one.use.asker and one.began > self._began[parent])
            named = (one for one in free if likeness.name_fit(words, one.wire.words) > 1)
            if best := max(named, key=lambda one: len(values.intersection(one.wire.values)), default=None):
                best.use.asker, best.use.told_as = parent, late_step_id(reading.step.id, place)
                self._early.pop(best.use, None)
                found.append(best.use)
        return found

    def end(self, reading: Reading) -> None:
        step, wire = reading.step, reading.facts.wire
        if self._streams.pop(step.id, None):
            self._ask(step)
            oldest = next(iter(self._streams.values()), None)
            self._early = {use: one for use, one in self._early.items() if oldest and one.step.started_at > oldest}
        elif wire and step.id in self._running:
            use, _ = self._running.pop(step.id)
            self._ended.append((use, reading))
            if wire.pauses:
                self._paused.setdefault(reading.facts.asked, []).append(use)
            elif step.error:
                self._failed[reading.facts.asked] = use

    def settled(self) -> list[tuple[ToolAttempt, Reading]]:
        """The exchanges that have ended since this was last called, and of which it is known who asked."""
        ended, self._ended = self._ended, [pair for pair in self._ended if pair[0] in self._early]
        return [pair for pair in ended if pair[0] not in self._early]

    def _use(self, reading: Reading, wire: WireFacts) -> ToolAttempt | None:
        step, digest = reading.step, reading.facts.asked
        if wire.resumes and (paused := self._paused.get(digest)):
            return paused.pop(0)
        wanted, failed = self._best(reading, wire), self._failed.pop(digest, None)
        is_retry = failed and failed.asker in self._open
        if failed and is_retry and not (wanted and wire.seen != "http" and wanted.digest == _digest_of(step)):
            return ToolAttempt(step.id, failed.asker, failed.call, failed.step)
        if wanted:
            return self._claim(ToolAttempt(step.id), wanted)
        if wire.seen == "http":
            return None
        self._unasked.append(_Unasked(use := ToolAttempt(step.id), wire, step.started_at))
        if self._streams and len(self._early) < _MOST_OPEN:  # some agents start a tool before the stream has ended
            self._early[use] = reading
        return use

    def _claim(self, use: ToolAttempt, wanted: _Wanted) -> ToolAttempt:
        use.step, use.asker, use.call = tool_step_id(wanted.asker, wanted.call), wanted.asker, wanted.call
        del self._wanted[use.step]
        return use

    def _ask(self, step: Step) -> None:
        if step.error or not step.tool_calls:
            return
        self._open[step.id] = len(step.tool_calls)
        for at, call in enumerate(step.tool_calls):
            words, values = likeness.words_of(call.name), likeness.asked_values(call.arguments)
            self._wanted[tool_step_id(step.id, at)] = _Wanted(step.id, at, words, values, _digest(call.arguments))
        while len(self._wanted) > _MOST_OPEN:
            self._wanted.popitem(last=False)
        for use, reading in list(self._early.items()) if step.streamed else ():
            wanted = reading.facts.wire and self._best(reading, reading.facts.wire)
            if wanted and wanted.asker == step.id and reading.step.started_at > step.started_at:
                self._claim(use, wanted)
                del self._early[use]

    def _best(self, reading: Reading, wire: WireFacts) -> _Wanted | None:
        if wire.seen == "http":
            return self._by_values(wire)
        return max(self._by_name(reading.step, wire), key=lambda pair: pair[0], default=(None, None))[1]

    def _by_name(self, step: Step, wire: WireFacts) -> Iterator[tuple[tuple[float, ...], _Wanted]]:
        """Each with how well it fits. A hooked function may call another, with arguments of its own making."""
        sent, digest = {*wire.values, likeness.NO_VALUES}, _digest_of(step)
        is_nested = any(one.step.id != step.id and one.step.tool for one in self._hooks())
        for wanted in self._wanted.values():
            fit, shared = likeness.name_fit(wanted.words, wire.words), len(sent.intersection(wanted.values))
            if fit and (shared or (fit > 1 and not is_nested)):
                server = likeness.place_fit(wanted.words, likeness.words_of(step.upstream or ""))
                yield (wanted.digest == digest, shared / len(wanted.values), fit > 1, server, fit), wanted

    def _hooks(self) -> Iterator[Reading]:
        return (one for _, one in self._running.values() if one.facts.wire and one.facts.wire.seen == "hook")

    def _by_values(self, wire: WireFacts) -> _Wanted | None:
        """The call whose longest value the request has, if there is one tool of which that can be said."""
        sent, found = set(wire.values), []
        inside = {value for one in self._hooks() if one.facts.wire for value in one.facts.wire.values}
        for wanted in self._wanted.values():
            named, first = likeness.place_fit(wanted.words, wire.words), wanted.values[0]
            if named if first == likeness.NO_VALUES else first in sent and (named or first not in inside):
                found.append(((first in sent, named, len(sent.intersection(wanted.values))), wanted))
        best = max((fit for fit, _ in found), default=None)
        equals = [wanted for fit, wanted in found if fit == best]
        return equals[0] if len({wanted.words for wanted in equals}) == 1 else None


def _digest(arguments: object) -> str:
    return label(canonical(arguments))


def _digest_of(step: Step) -> str:
    return _digest(step.tool.arguments if step.tool else None)
