"""A recording's calls as a replay uses them: which must be asked for again, and which ran inside a tool."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from playhead.analysis.runs import shape_of
from playhead.replay.normal_form import normal_form
from playhead.schemas.exchange import HOOK, STDIO, WITHIN_HEADER, Exchange, header
from playhead.schemas.handshakes import Handshake
from playhead.schemas.pieces import Cut, cut
from playhead.schemas.recording import Recording, with_request_body
from playhead.schemas.runs import Step, steps_by_id
from playhead.wire import mcp

_CLOSING = timedelta(milliseconds=250)  # a stream may close this long after its client has gone on


@dataclass(eq=False)
class Take:
    """One recorded call."""

    step: Step | None  # None for a handshake from before the run
    exchange: Exchange  # without its request's body
    body: Cut
    endpoint: str
    key: bytes
    rpc: mcp.Rpc | None
    inside: "Take | None" = None  # the tool's call that made this one, and is answered without running
    used: bool = False

    @property
    def n(self) -> int:
        return self.step.n if self.step else 0

    @property
    def is_work(self) -> bool:
        """It is played once, and missed if it is not. How often a client shakes hands is that client's business."""
        return not self.rpc or self.rpc.role is mcp.Role.WORK

    @property
    def is_spared(self) -> bool:
        """Whether the tool that made this call was answered from the tape."""
        outer = self.inside
        while outer and not outer.used:
            outer = outer.inside
        return outer is not None

    @property
    def ended_at(self) -> datetime:
        return self.exchange.started_at + timedelta(milliseconds=self.exchange.latency_ms or 0)


class Takes:
    def __init__(self, recording: Recording, ignores: Sequence[re.Pattern[str]]) -> None:
        self.steps = shape_of(recording)
        by_id = steps_by_id(self.steps)
        self.all = [
            _take(by_id.get(exchange.id), exchange, body, ignores)
            for exchange, body in (*_handshakes(recording), *recording.calls())
        ]
        self.by_id = {take.exchange.id: take for take in self.all}
        self._find_the_inner()

    def _find_the_inner(self) -> None:
        """A hook names the call that it is within. Nothing else can, so for the rest it is told by the time."""
        timed = [take for take in self.all if take.step]
        starts = [take.exchange.started_at for take in timed]
        for place, outer in enumerate(timed):
            if outer.exchange.request.method not in (HOOK, STDIO):
                continue
            end = outer.ended_at
            for inner in timed[place + 1 : bisect.bisect_right(starts, end)]:
                if inner.ended_at <= end + _CLOSING and self._may_be_inside(inner, outer):
                    inner.inside = outer
            within = self.by_id.get(header(outer.exchange.request.headers, WITHIN_HEADER) or "")
            if within and within.exchange.started_at < outer.exchange.started_at:
                outer.inside = within

    def _may_be_inside(self, inner: Take, outer: Take) -> bool:
        """What follows from a step outside the tool only ran beside it."""
        if inner.exchange.request.method in (HOOK, STDIO) or inner.rpc:
            is_asked = inner.step is not None and inner.step.parent is not None
            if outer.exchange.request.method == STDIO or (inner.exchange.request.method == HOOK and not is_asked):
                return False
        earlier = self.by_id.get((inner.step and (inner.step.parent or inner.step.retry_of)) or "")
        return not earlier or earlier.exchange.started_at > outer.exchange.started_at


def _handshakes(recording: Recording) -> Iterator[tuple[Exchange, Cut]]:
    for event in recording.events:
        if handshake := Handshake.of(event):
            exchange = handshake.as_exchange(event)
            if (rpc := mcp.rpc_of(exchange.request)) and rpc.role is mcp.Role.SETUP:
                yield with_request_body(exchange, b""), cut(exchange.request.body)


def _take(step: Step | None, exchange: Exchange, body: Cut, ignores: Sequence[re.Pattern[str]]) -> Take:
    request = with_request_body(exchange, body.join()).request
    form, rpc = normal_form(request, ignores), mcp.rpc_of(request) if not (step and step.api) else None
    return Take(step, exchange, body, form.endpoint, form.key(), rpc)
