"""A recording's calls as a replay uses them: each with its step and its key."""

import re
from collections.abc import Iterator, Sequence

from playhead.analysis.runs import shape_of
from playhead.replay.matching.inner import mark_the_inner
from playhead.replay.matching.normal_form import normal_form
from playhead.replay.matching.take import RecordedCall
from playhead.schemas.exchange import Exchange
from playhead.schemas.handshakes import Handshake
from playhead.schemas.pieces import SplitBody, cut
from playhead.schemas.process import Exited
from playhead.schemas.recording import Recording, with_request_body
from playhead.schemas.runs import Step, steps_by_id
from playhead.wire import mcp
from playhead.wire.prompts import PromptReader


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
