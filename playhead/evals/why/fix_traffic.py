"""Puts an agent's other traffic back into a replay in which the engine played the agent's part.

The engine makes only model calls. The agent also calls its hooked functions, MCP servers and HTTP services, and a test
fails if its tape cannot answer those calls.
"""

import asyncio
import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_call
from playhead.evals.why.fix_wording import PassedResult, reword, reword_request
from playhead.formats.recording import Recording, with_request_body
from playhead.proxy.addressing import without_headers
from playhead.proxy.asgi import decode_headers
from playhead.proxy.transports.base import read_all
from playhead.replay.matching.calls import RecordedCall, RecordedCalls
from playhead.replay.mock_responses import tool_response
from playhead.replay.mocks import MockOutcome
from playhead.replay.recordings import read_ended_run
from playhead.replay.side_replies import is_json
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Exited, Handshake, Started
from playhead.schemas.exchange import Event, Exchange, Response, new_id
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step, ToolUse
from playhead.wire.providers.registry import is_conversational
from playhead.wire.values import as_dict

_GAP = timedelta(milliseconds=1)
_LEAST_GAP = timedelta(microseconds=1)

_Exchanges = list[Exchange]


class MadeUpCall(NamedTuple):
    """A tool call whose result came from a mock or a simulator."""

    tool: ToolUse
    is_on_tape: bool
    """Whether the tape answers the call. Otherwise the tool runs inside the agent, where Playhead cannot stand in."""


def restore_traffic(replay: Recording, source: Recording, config: Config) -> tuple[Recording, list[MadeUpCall]]:
    """Return the replay with its source's other traffic, and the calls whose results are made up.

    Raises PlayheadError if a call needs a request that only the agent could write.
    """
    traffic = _SourceTraffic(source, config)
    tools_by_turn: defaultdict[str | None, list[ToolUse]] = defaultdict(list)
    for step in read_ended_run(replay, config).steps:
        if step.tool:
            tools_by_turn[step.parent].append(step.tool)

    timeline = _Timeline(replay.run, replay.calls()[0][0].started_at)
    made_up = []
    wordings: dict[str, str] = {}
    for position, exchange in enumerate(replay.exchanges()):
        timeline.add_together([traffic.take_own_calls(position)])
        timeline.add_together([[reword_request(exchange, wordings)]])
        tool_calls = []
        for tool in tools_by_turn[exchange.id]:
            if tool.result is None or traffic.has_result(tool):
                tool_calls.append(traffic.take_tool_call(tool))
                continue
            wording = reword(tool.result, traffic.list_passed_results(tool.name))
            if wording != tool.result:
                wordings[tool.result] = wording
            # An agent may pass a tool's text on untouched, so the tool returns the new wording too.
            returned = wording if is_json(wording) else tool.result
            tool_calls.append(traffic.write_tool_call(replace(tool, result=returned)))
            made_up.append(MadeUpCall(tool, is_on_tape=bool(tool_calls[-1])))
        timeline.add_together(tool_calls)
    timeline.add_together([traffic.take_own_calls(len(source))])

    timeline.recording.events = _events_of(replay, source, timeline.time)
    return timeline.recording, made_up


def _key_of(tool: ToolUse) -> str:
    return jsontext.canonical([tool.name, tool.arguments])


def _list_tool_uses(steps: Iterable[Step]) -> list[ToolUse]:
    return [step.tool for step in steps if step.tool]


def _events_of(replay: Recording, source: Recording, end: datetime) -> list[Event]:
    """Return the replay's start and end, with what the source knows about the agent's services."""
    started = Started.find_latest(replay.events)
    assert started
    if recorded := Started.find_latest(source.events):
        started = replace(recorded, command=[], tags={}, replay_of=source.run, inherited_tags=started.inherited_tags)
    start = replay.calls()[0][0].started_at
    handshakes = [replace(event, run=replay.run) for event in source.events if event.kind == Handshake.KIND]
    return [*handshakes, started.as_event(replay.run, start), Exited(0, "").as_event(replay.run, end)]


class _SourceTraffic:
    """The calls of a recording that are not model calls. It leaves out those that a tool made while it ran."""

    def __init__(self, source: Recording, config: Config) -> None:
        tape = RecordedCalls(source, ())
        self._all_calls = tape.all
        calls = [call for call in tape.all if call.exchange.id in source and not call.outer_call]
        turn_starts = [call.started_at for call in calls if is_conversational(call.api)]
        self._own_calls: list[tuple[int, Exchange]] = []  # each after so many model calls
        by_step: dict[str, list[RecordedCall]] = {}
        for call in calls:
            if call.step and call.tool_use and call.parent_id:
                by_step.setdefault(call.step.id, []).append(call)
            elif not is_conversational(call.api):
                self._own_calls.append((bisect.bisect_left(turn_starts, call.started_at), _whole(call)))

        self._tool_calls: defaultdict[str, list[_Exchanges]] = defaultdict(list)
        for step_calls in by_step.values():
            assert step_calls[0].tool_use
            self._tool_calls[_key_of(step_calls[0].tool_use)].append([_whole(call) for call in step_calls])
        self._examples = {call.tool_use.name: call for call, *_ in by_step.values() if call.tool_use}
        self._inner_tools = {step.tool.name for step in tape.steps if step.tool} - self._examples.keys()

        # An agent may reword a result for its model. Read without the traffic, the run has the results in those words.
        model_calls = Recording(source.run)
        for call in tape.all:
            if call.api:
                model_calls.add(call.exchange, call.body)
        returned = _list_tool_uses(read_ended_run(source, config).steps)
        passed_on = _list_tool_uses(read_ended_run(model_calls, config).steps)
        self._results = {(_key_of(tool), tool.result) for tool in (*returned, *passed_on)}

        self._passed_results: defaultdict[str, list[PassedResult]] = defaultdict(list)
        wordings = {_key_of(tool): tool.result for tool in passed_on}
        for key, tool in {_key_of(tool): tool for tool in returned}.items():
            if tool.result and (wording := wordings.get(key)):
                self._passed_results[tool.name].append(PassedResult(tool.result, wording))

    def take_own_calls(self, turns: int) -> _Exchanges:
        """Take the calls that no model asked for, up to those that followed this many model calls."""
        count = bisect.bisect_right(self._own_calls, turns, key=lambda call: call[0])
        taken = [exchange for _, exchange in self._own_calls[:count]]
        del self._own_calls[:count]
        return taken

    def take_tool_call(self, tool: ToolUse) -> _Exchanges:
        """Take the exchanges of the next equal call. The last one repeats, as it does for the engine."""
        equal_calls = self._tool_calls[_key_of(tool)]
        if len(equal_calls) > 1:
            return equal_calls.pop(0)
        return equal_calls[0] if equal_calls else []

    def has_result(self, tool: ToolUse) -> bool:
        """Return whether an equal call really had this call's result."""
        return (_key_of(tool), tool.result) in self._results

    def list_passed_results(self, name: str) -> list[PassedResult]:
        """Return how the agent passed on a tool's results, or those of the other tools if it never called this one."""
        if name in self._passed_results:
            return self._passed_results[name]
        return [result for results in self._passed_results.values() for result in results]

    def write_tool_call(self, tool: ToolUse) -> _Exchanges:
        """Write the exchange of a call that was not recorded, or none if the tool runs inside the agent."""
        example = self._examples.get(tool.name)
        if example is None and not self._inner_tools:  # a tool that was never called is taken to be like the others
            example = next((call for call in self._examples.values() if call.tool), None)
        if example is None:
            return []
        if example.tool is None:
            raise PlayheadError(
                f"no test was saved: the replay made up the result of {format_call(tool.name, tool.arguments)}, and "
                "only your agent can write that tool's HTTP request. Try the change again with your agent's command "
                "after --, and save that."
            )
        calls = [call for call in self._all_calls if call.exchange.upstream == example.exchange.upstream]
        return [_write_exchange(tool, example, calls)]


def _write_exchange(tool: ToolUse, example: RecordedCall, calls: Sequence[RecordedCall]) -> Exchange:
    """Write a hooked call or an MCP call after the example of a recorded one, and answer it as a mock would."""
    assert example.tool
    assert example.tool_use
    # The model's name for a tool may have a prefix, as in mcp__hotels__book.
    name = tool.name.removeprefix(example.tool_use.name.removesuffix(example.tool))
    body = as_dict(jsontext.loads_or_none(example.body.join()))
    fields = as_dict(body.get("params")) or body  # MCP has `params`, and a hook does not
    arguments = as_dict(tool.arguments)
    if tool.name == example.tool_use.name:
        # The agent may add arguments to those of the model.
        asked = as_dict(example.tool_use.arguments)
        added = {key: value for key, value in as_dict(fields.get("arguments")).items() if key not in asked}
        arguments = added | arguments
    fields |= {"name": name, "arguments": arguments}
    request = replace(example.exchange.request, body=jsontext.dumps(body))

    played = tool_response(MockOutcome(result=tool.result), request, example.rpc, name, calls)
    headers = without_headers(decode_headers(played.headers), ["content-length"])
    response = Response(played.status, headers, asyncio.run(read_all(played)))
    return replace(
        example.exchange, id=new_id(), request=request, response=response, fault=None, replayed=True, mocked=True
    )


def _whole(call: RecordedCall) -> Exchange:
    return with_request_body(call.exchange, call.body.join())


class _Timeline:
    """Builds a recording from exchanges of different runs, by giving them new times."""

    def __init__(self, run: str, start: datetime) -> None:
        self.recording = Recording(run)
        self.time = start

    def add_together(self, groups: Iterable[Sequence[Exchange]]) -> None:
        """Add groups of exchanges that start together, so that a replay may make them in any order."""
        start = self.time + _GAP
        for group in filter(None, groups):
            start += _LEAST_GAP
            for exchange in group:
                started_at = start + (exchange.started_at - group[0].started_at)
                exchange_id = new_id() if exchange.id in self.recording else exchange.id
                labels = replace(exchange.labels, run=self.recording.run)
                self.recording.add(replace(exchange, id=exchange_id, started_at=started_at, labels=labels))
                self.time = max(self.time, started_at + timedelta(milliseconds=exchange.latency_ms or 0))
