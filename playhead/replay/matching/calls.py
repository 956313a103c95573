"""A recording's calls as a replay uses them: each with its step, its key for matching, and whether it was played.

This module also finds the calls that a tool made while it ran. If the tape answers for that tool, the tool does not
run, so the replay never sees those calls. A call from inside a hooked function says so in a header. For any other
call, timing and content give only a guess.
"""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from playhead.analysis.linking.index import STREAM_CLOSE_DELAY
from playhead.analysis.runs import read_step_structure
from playhead.formats.pieces import SplitBody, split_body
from playhead.formats.recording import Recording, with_request_body
from playhead.replay.matching.ignores import Ignores
from playhead.replay.matching.normal_form import normal_form
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.events import Exited, Handshake
from playhead.schemas.exchange import HOOK, STDIO, Exchange, Request, get_header
from playhead.schemas.messages import Api
from playhead.schemas.steps import Step, ToolUse, steps_by_id
from playhead.wire import mcp
from playhead.wire.requests import PromptReader
from playhead.wire.values import as_dict

by_start = attrgetter("started_at")

_MIN_SNIPPET_LENGTH = 3
_MAX_SNIPPET_LENGTH = 40
_MAX_SNIPPETS = 50


@dataclass(eq=False)
class RecordedCall:
    """One call on the tape, and what the current replay has done with it."""

    step: Step | None
    """None for an MCP handshake from before the run."""
    exchange: Exchange
    """The exchange without its request's body, which is in `body`."""
    body: SplitBody
    endpoint: str
    key: bytes
    rpc: mcp.Rpc | None
    tool: str | None
    """The tool's name on the wire, for a hooked call or MCP's `tools/call`."""
    outer_call: "RecordedCall | None" = None
    """The tool call that made this call while it ran."""
    is_outer_call_certain: bool = False
    """Whether this call named its outer call. Otherwise `outer_call` is a guess."""
    is_unfinished: bool = False
    """Whether the call was in flight when its run was interrupted."""

    # The rest belongs to the current replay, and `rewind` resets it.
    used: bool = False
    """Whether the agent has made this call again."""
    ran_live: bool = False
    """Whether the call was then sent live, and not answered from the tape."""
    doubt: str | None = None
    """What could not be compared when the agent made the call again."""
    replayed_thread: str | None = None
    """The thread that the agent made it from."""
    new_names: dict[str, str] = field(default_factory=dict)
    """What a coding agent's folder and ids are called in the replay, by their recorded names."""

    def rewind(self) -> None:
        """Forget the last replay."""
        self.used = False
        self.ran_live = False
        self.doubt = None
        self.replayed_thread = None
        self.new_names = {}

    @property
    def n(self) -> int:
        """The step's number, or 0 for a handshake from before the run."""
        return self.step.n if self.step else 0

    @property
    def api(self) -> Api | None:
        """The API, if this is a model call."""
        return self.step.api if self.step else None

    @property
    def tool_use(self) -> ToolUse | None:
        """The tool call that this call carried, under the model's name for the tool."""
        return self.step.tool if self.step else None

    @property
    def parent_id(self) -> str | None:
        """The id of the model call that this call continues, or that asked for this tool."""
        return self.step.parent if self.step else None

    @property
    def names(self) -> set[str]:
        """The names of the call's tool: the one on the wire, and the model's."""
        names = {self.tool}
        if self.tool_use:
            names.add(self.tool_use.name)
        return {name for name in names if name}

    @property
    def request(self) -> Request:
        """The request with its body. The body is joined anew each time, so that a long tape stays small in memory."""
        return replace(self.exchange.request, body=self.body.join())

    @property
    def thread(self) -> str | None:
        """The thread that made the call in the recording, if a hook reported it."""
        return get_header(self.exchange.request.headers, own_headers.THREAD)

    @property
    def started_at(self) -> datetime:
        return self.exchange.started_at

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.exchange.latency_ms or 0)

    @property
    def is_hooked(self) -> bool:
        return self.exchange.request.method == HOOK

    @property
    def is_stdio(self) -> bool:
        return self.exchange.request.method == STDIO

    @property
    def is_work(self) -> bool:
        """Whether the agent must make this call exactly once, unlike MCP's handshakes and lists."""
        return not self.rpc or self.rpc.kind is mcp.RpcKind.WORK

    @property
    def is_setup(self) -> bool:
        """Whether this is one of MCP's handshakes or lists."""
        return self.rpc is not None and self.rpc.kind is mcp.RpcKind.SETUP

    @property
    def has_succeeded(self) -> bool:
        return self.step is not None and not self.step.error and not self.exchange.in_flight

    @property
    def was_answered_from_tape(self) -> bool:
        return self.used and not self.ran_live

    @property
    def is_spared(self) -> bool:
        """Whether this call came from inside a tool that the tape answered for, so the replay cannot make it."""
        outer = self.outer_call
        while outer:
            if outer.was_answered_from_tape:
                return True
            outer = outer.outer_call
        return False

    @property
    def is_certainly_spared(self) -> bool:
        """Whether `is_spared` holds without relying on a guess."""
        call = self
        while call.outer_call and call.is_outer_call_certain:
            call = call.outer_call
            if call.was_answered_from_tape:
                return True
        return False


class RecordedCalls:
    """All calls of a recording, oldest first."""

    def __init__(self, recording: Recording, ignores: Ignores) -> None:
        self.steps = read_step_structure(recording)
        steps = steps_by_id(self.steps)
        self.all = [
            _build_call(steps.get(exchange.id), exchange, body, ignores)
            for exchange, body in (*_earlier_handshakes(recording), *recording.calls())
        ]
        self.by_id = {call.exchange.id: call for call in self.all}
        _guess_outer_calls(self.by_id)
        _read_outer_calls(self.by_id)
        _mark_unfinished(self.all, Exited.find_latest(recording.events))

    def offered_tools(self) -> list[str]:
        """Return the names of the tools that any model was offered."""
        one_call_per_version = {call.step.version: call for call in self.all if call.step and call.api}
        reader = PromptReader()
        names: list[str] = []
        for call in one_call_per_version.values():
            assert call.api
            names += [tool.name for tool in reader.read(call.api, call.exchange.request, call.body).tools]
        return list(dict.fromkeys(names))

    def forced_tools(self) -> set[str]:
        """Return the tools that the model was forced to call and that got no result. Such a call is a final answer."""
        reader = PromptReader()
        forced = set()
        for step in self.steps:
            if not step.tool or step.tool.state == "returned":
                continue
            parent = self.parent_of(step)
            if parent and parent.api and reader.read(parent.api, parent.exchange.request, parent.body).forces_a_tool:
                forced.add(step.tool.name)
        return forced

    def parent_of(self, step: Step) -> RecordedCall | None:
        """Return the model call that a step continues, or that asked for it."""
        return self.by_id.get(step.parent or "")


def _earlier_handshakes(recording: Recording) -> Iterator[tuple[Exchange, SplitBody]]:
    """Yield the MCP handshakes from before the run, which the recording keeps as events."""
    for event in recording.events:
        handshake = Handshake.from_event(event)
        if not handshake:
            continue
        exchange = handshake.as_exchange(event)
        rpc = mcp.parse_rpc(exchange.request)
        if rpc and rpc.kind is mcp.RpcKind.SETUP:
            yield with_request_body(exchange, b""), split_body(exchange.request.body)


def _build_call(step: Step | None, exchange: Exchange, body: SplitBody, ignores: Ignores) -> RecordedCall:
    request = with_request_body(exchange, body.join()).request
    form = normal_form(request, ignores)
    rpc = None if step and step.api else mcp.parse_rpc(request)
    return RecordedCall(step, exchange, body, form.endpoint, form.key(), rpc, form.tool)


def _mark_unfinished(calls: Sequence[RecordedCall], exited: Exited | None) -> None:
    """Mark the calls that the run's end cut off. If the agent abandoned a call and then continued, that call counts as
    finished.
    """
    if not calls:
        return
    last_start = max(call.started_at for call in calls)
    exited_cleanly = exited is not None and exited.code == 0
    for call in calls:
        error_kind = call.step.error.kind if call.step and call.step.error else None
        ended_the_run = error_kind == "abandoned" and call.ended_at >= last_start and not exited_cleanly
        call.is_unfinished = call.exchange.in_flight or error_kind == "interrupted" or ended_the_run


def _read_outer_calls(calls: Mapping[str, RecordedCall]) -> None:
    """Set the outer call of each call whose header names one. This overrides a guess."""
    for call in calls.values():
        outer = calls.get(get_header(call.exchange.request.headers, own_headers.WITHIN) or "")
        if outer and outer.started_at < call.started_at:
            call.outer_call = outer
            # A thread or a task that the function left running may be serving other callers by now.
            never_ended = outer.exchange.latency_ms is None
            call.is_outer_call_certain = never_ended or call.started_at <= outer.ended_at + STREAM_CLOSE_DELAY


def _guess_outer_calls(calls: Mapping[str, RecordedCall]) -> None:
    """Guess which of the calls that ran during a hooked function or a stdio server's tool were made by it.

    Model calls count as the tool's if one of them shares text with the tool's arguments or result. So do the calls
    that those models asked for. Any other call counts as the tool's unless a model asked for it.
    """
    # A hooked call that no model asked for would have named its outer call.
    candidates = [call for call in calls.values() if call.step and (call.parent_id or not call.is_hooked)]
    for outer in calls.values():
        if outer.tool is None or not (outer.is_hooked or outer.is_stdio):
            continue
        first = bisect.bisect_right(candidates, outer.started_at, key=by_start)
        last = bisect.bisect_right(candidates, outer.ended_at, key=by_start)
        during = [call for call in candidates[first:last] if _may_be_inside(call, outer, calls)]
        tool_called_models = _shares_text(outer, [call for call in during if call.api])
        for call in during:
            if tool_called_models or not (call.api or call.parent_id):
                call.outer_call = outer


def _may_be_inside(call: RecordedCall, outer: RecordedCall, calls: Mapping[str, RecordedCall]) -> bool:
    assert call.step
    if call.ended_at > outer.ended_at + STREAM_CLOSE_DELAY:
        return False
    if outer.is_stdio and (call.rpc or call.is_hooked):
        return False
    # If a call follows from a step that started before the tool, it ran in parallel with the tool, not inside it.
    predecessor = calls.get(call.step.parent or call.step.retry_of or "")
    return predecessor is None or predecessor.started_at > outer.started_at


def _shares_text(tool_call: RecordedCall, model_calls: Sequence[RecordedCall]) -> bool:
    """Return whether a model was sent one of the tool's arguments, or produced a part of its result."""
    if not model_calls:
        return False
    body = as_dict(jsontext.loads_or_none(tool_call.body.join()))
    parameters = as_dict(body.get("params")) or body  # MCP has `params`, and a hook does not
    argument_snippets = _snippets(parameters.get("arguments"))
    result = ""
    if tool_call.tool_use and tool_call.tool_use.result:
        result = tool_call.tool_use.result
    result_snippets = _snippets([jsontext.loads_or_none(result), result])

    for call in model_calls:
        assert call.step
        prompt = " ".join(_leaf_texts(jsontext.loads_or_none(call.body.join())))
        output = " ".join(_leaf_texts([call.step.text, *(requested.arguments for requested in call.step.tool_calls)]))
        if _contains_any(prompt, argument_snippets) or _contains_any(output, result_snippets):
            return True
        if _contains_any(result, _snippets(output)):
            return True
    return False


def _contains_any(text: str, snippets: Sequence[str]) -> bool:
    return any(snippet in text for snippet in snippets)


def _snippets(value: Any) -> list[str]:
    """Return the start of each string and number in a JSON value, if it is long enough to recognize."""
    starts = [text.strip()[:_MAX_SNIPPET_LENGTH] for text in _leaf_texts(value)]
    return [start for start in starts if len(start) >= _MIN_SNIPPET_LENGTH][:_MAX_SNIPPETS]


def _leaf_texts(value: Any) -> Iterator[str]:
    """Yield each string and number in a JSON value as text, breadth first."""
    queue = [value]
    for item in queue:
        if isinstance(item, dict):
            queue += item.values()
        elif isinstance(item, list):
            queue += item
        elif isinstance(item, str | int | float) and not isinstance(item, bool):
            yield str(item)
