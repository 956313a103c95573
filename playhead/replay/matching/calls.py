"""A recording's calls as a replay uses them: each with its step and its key.

Tells which calls of a recording a tool made while it ran. A replay that answers for the tool never sees those.

A call from inside a hooked function names that function's step. For any other, time and content give only a guess.

Matches a hooked call whose hook reports more or less than it did when the tape was recorded.

A take is one recorded call, as a replay uses it: with the key that it is matched by, and whether it was played.
"""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.linking.index import CLOSING
from playhead.analysis.runs import shape_of
from playhead.formats.pieces import SplitBody, cut
from playhead.formats.recording import Recording, with_request_body
from playhead.replay.matching.misses import Difference, differences
from playhead.replay.matching.normal_form import normal_form
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.events import Exited, Handshake
from playhead.schemas.exchange import HOOK, STDIO, Exchange, Request, header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.paths import digest_of, without_paths
from playhead.schemas.runs import Step, steps_by_id
from playhead.wire import mcp
from playhead.wire.requests import PromptReader
from playhead.wire.values import Json, items, obj, text


@dataclass(eq=False)
class RecordedCall:
    step: Step | None  # None for a handshake from before the run
    exchange: Exchange  # without its request's body
    body: SplitBody
    endpoint: str
    key: bytes
    rpc: mcp.Rpc | None
    tool: str | None  # its name on the wire, if this is a hooked call or a tools/call
    inside: "RecordedCall | None" = None  # the tool's call that made this one, and is answered without running
    is_surely_inside: bool = False  # the call said so itself; otherwise `inside` is a guess
    is_unfinished: bool = False  # it was in flight when its run was interrupted
    used: bool = False
    ran: bool = False  # it was asked for, and then done live
    doubt: str | None = None  # what could not be compared when it was asked for
    replayed_thread: str | None = None  # from which it was asked for

    @property
    def n(self) -> int:
        return self.step.n if self.step else 0

    @property
    def request(self) -> Request:
        """With its body, which is joined anew each time so that a long tape stays small."""
        return replace(self.exchange.request, body=self.body.join())

    @property
    def is_work(self) -> bool:
        """It is played once, and missed if it is not. How often a client shakes hands is that client's business."""
        return not self.rpc or self.rpc.role is mcp.RpcKind.WORK

    @property
    def is_spared(self) -> bool:
        """Whether the tool that made this call was answered from the tape."""
        outer = self.inside
        while outer and (outer.ran or not outer.used):
            outer = outer.inside
        return outer is not None

    @property
    def is_surely_spared(self) -> bool:
        take = self
        while take.inside and take.is_surely_inside:
            take = take.inside
            if take.used and not take.ran:
                return True
        return False

    @property
    def names(self) -> set[str]:
        """Those of its tool, on the wire and as the model has it."""
        step_name = self.step.tool.name if self.step and self.step.tool else None
        return {name for name in (self.tool, step_name) if name}

    @property
    def has_succeeded(self) -> bool:
        return bool(self.step and not self.step.error and not self.exchange.in_flight)

    @property
    def ended_at(self) -> datetime:
        return self.exchange.started_at + timedelta(milliseconds=self.exchange.latency_ms or 0)


class HookedRequest(NamedTuple):
    content: Json  # its normal form's
    ignored: list[str]
    uncompared: list[str]

    @classmethod
    def of(cls, request: Request, content: Any) -> "HookedRequest":
        call = obj(loads_or_none(request.body))
        ignored, uncompared = (list(map(text, items(call.get(name)))) for name in ("ignored", "uncompared"))
        return cls(obj(content), ignored, uncompared)

    def differences_from(self, take: RecordedCall, recorded: Any) -> list[Difference]:
        """`recorded` is the take's normal form. What the hook now ignores does not count on the tape either."""
        parts = ("arguments", "objects") if _has_objects(take) else ("arguments",)
        theirs = {part: without_paths(obj(recorded).get(part, {}), self.ignored) for part in parts}
        ours = {part: self.content.get(part, {}) for part in parts}
        unstable = [f"objects.{path}" for path in _unstable_in(take)]
        return list(differences(without_paths(theirs, unstable), without_paths(ours, unstable)))

    def doubt_about(self, take: RecordedCall, recorded: Any) -> str | None:
        if self.uncompared:
            return f"its argument '{self.uncompared[0][:100]}' could not be compared, and is not in ignore="
        objects = obj(self.content.get("objects"))
        for path, digest in _unstable_in(take).items():
            parameter, _, name = path.partition(".")
            theirs = obj(obj(obj(recorded).get("objects")).get(parameter)).get(name)
            ours = obj(objects.get(parameter)).get(name)
            is_ignored = path in self.ignored or parameter in self.ignored
            if not is_ignored and any(differences(theirs, ours)) and digest not in (ours, digest_of(ours)):
                return f"'{path[:100]}' differs, which hooked functions may have caused, and it is not in ignore="
        with_data = [
            name for name, data in objects.items() if not isinstance(data, dict) or data.keys() - {"__class__"}
        ]
        if with_data and not _has_objects(take):
            return f"the tape does not hold the data of '{with_data[0][:100]}', until it is recorded again"
        return None


def _unstable_in(take: RecordedCall) -> Json:
    """The attributes that changed while hooked functions ran, each with a digest of its real value."""
    return obj(obj(loads_or_none(take.body.join())).get("unstable"))


def _has_objects(take: RecordedCall) -> bool:
    """Whether its hook reported objects if it had any. Such a hook also names its thread."""
    names_its_thread = header(take.exchange.request.headers, own_headers.THREAD) is not None
    return names_its_thread or "objects" in obj(loads_or_none(take.body.join()))


_SHORTEST_TRACE, _LONGEST_TRACE = 3, 40
_MOST_TRACES = 50


def mark_the_inner(takes: Mapping[str, RecordedCall]) -> None:
    """`takes` are by their id, oldest first."""
    timed = [take for take in takes.values() if take.step and (take.step.parent or not _is(HOOK, take))]
    for outer in takes.values():
        if outer.tool is None or not (_is(HOOK, outer) or _is(STDIO, outer)):
            continue
        first, last = (bisect.bisect_right(timed, at, key=_start) for at in (_start(outer), outer.ended_at))
        during = [inner for inner in timed[first:last] if _may_be_inside(inner, outer, takes)]
        models = [inner for inner in during if inner.step and inner.step.api]
        calls_models = bool(models) and _shows_in(outer, models)
        for inner in during:
            if calls_models or not (inner.step and (inner.step.api or inner.step.parent)):
                inner.inside = outer
    for take in takes.values():
        within = takes.get(header(take.exchange.request.headers, own_headers.WITHIN) or "")
        if within and _start(within) < _start(take):
            take.inside = within
            # A thread or a task that the function has left running may be serving others by now.
            take.is_surely_inside = within.exchange.latency_ms is None or _start(take) <= within.ended_at + CLOSING


def _is(method: str, take: RecordedCall) -> bool:
    return take.exchange.request.method == method


def _start(take: RecordedCall) -> datetime:
    return take.exchange.started_at


def _may_be_inside(inner: RecordedCall, outer: RecordedCall, takes: Mapping[str, RecordedCall]) -> bool:
    """What follows from a step outside the tool only ran beside it."""
    if inner.ended_at > outer.ended_at + CLOSING or (_is(STDIO, outer) and (inner.rpc or _is(HOOK, inner))):
        return False
    earlier = takes.get((inner.step and (inner.step.parent or inner.step.retry_of)) or "")
    return not earlier or _start(earlier) > _start(outer)


def _shows_in(outer: RecordedCall, models: list[RecordedCall]) -> bool:
    """Whether a model was sent one of the tool's arguments, or said a part of its result."""
    call = obj(jsontext.loads_or_none(outer.body.join()))
    arguments = _traces((obj(call.get("params")) or call).get("arguments"))
    result = (outer.step and outer.step.tool and outer.step.tool.result) or ""
    parts = _traces([jsontext.loads_or_none(result), result])
    for model in models:
        sent = " ".join(_texts(jsontext.loads_or_none(model.body.join())))
        said = (
            " ".join(_texts([model.step.text, *(one.arguments for one in model.step.tool_calls)])) if model.step else ""
        )
        if any(trace in sent for trace in arguments) or any(part in said for part in parts):
            return True
        if any(trace in result for trace in _traces(said)):
            return True
    return False


def _traces(value: Any) -> list[str]:
    starts = (text.strip()[:_LONGEST_TRACE] for text in _texts(value))
    return [start for start in starts if len(start) >= _SHORTEST_TRACE][:_MOST_TRACES]


def _texts(value: Any) -> Iterator[str]:
    todo = [value]
    for item in todo:
        if isinstance(item, dict | list):
            todo += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str | int | float) and not isinstance(item, bool):
            yield str(item)


class RecordedCalls:
    def __init__(self, recording: Recording, ignores: Sequence[re.Pattern[str]]) -> None:
        self.steps = shape_of(recording)
        by_id = steps_by_id(self.steps)
        self.all = [
            _take(by_id.get(exchange.id), exchange, body, ignores)
            for exchange, body in (*_handshakes(recording), *recording.calls())
        ]
        self.by_id = {take.exchange.id: take for take in self.all}
        mark_the_inner(self.by_id)
        exited = Exited.among(recording.events)
        last = max((take.exchange.started_at for take in self.all), default=None)
        for take in self.all:  # a call that its agent gave up on, and went on from, has had its outcome
            kind = take.step.error.kind if take.step and take.step.error else None
            is_the_end = last and take.ended_at >= last and not (exited and exited.code == 0)
            take.is_unfinished = (
                take.exchange.in_flight or kind == "interrupted" or (kind == "abandoned" and bool(is_the_end))
            )

    def offered_tools(self) -> list[str]:
        """The names of those that a model was offered."""
        reader, names = PromptReader(), dict[str, None]()
        one_of_each_version = {take.step.version: take for take in self.all if take.step and take.step.api}
        for take in one_of_each_version.values():
            if take.step and take.step.api:
                tools = reader.read(take.step.api, take.exchange.request, take.body).tools
                names |= dict.fromkeys(tool.name for tool in tools)
        return list(names)

    def forced_tools(self) -> set[str]:
        """Those that a request made the model call, and that got no result. Such a call is the model's answer."""
        reader, forced = PromptReader(), set[str]()
        for step in self.steps:
            if not (step.tool and step.tool.state != "returned" and (asker := self.by_id.get(step.parent or ""))):
                continue
            api = asker.step and asker.step.api
            if api and reader.read(api, asker.exchange.request, asker.body).forces_a_tool:
                forced.add(step.tool.name)
        return forced


def _handshakes(recording: Recording) -> Iterator[tuple[Exchange, SplitBody]]:
    for event in recording.events:
        if handshake := Handshake.of(event):
            exchange = handshake.as_exchange(event)
            if (rpc := mcp.rpc_of(exchange.request)) and rpc.role is mcp.RpcKind.SETUP:
                yield with_request_body(exchange, b""), cut(exchange.request.body)


def _take(step: Step | None, exchange: Exchange, body: SplitBody, ignores: Sequence[re.Pattern[str]]) -> RecordedCall:
    request = with_request_body(exchange, body.join()).request
    form, rpc = normal_form(request, ignores), mcp.rpc_of(request) if not (step and step.api) else None
    return RecordedCall(step, exchange, body, form.endpoint, form.key(), rpc, form.tool)
