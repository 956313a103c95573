"""Tells which tool a call on the wire belongs to, by the names that a mock may give it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from playhead.replay.matching.take import RecordedCall
from playhead.schemas.exchange import Request
from playhead.schemas.messages import ToolCallPart
from playhead.wire import mcp
from playhead.wire.tools import call_in
from playhead.wire.values import as_text, obj


class ToolIdentity(NamedTuple):
    name: str  # on the wire, if it has one there
    names: frozenset[str]  # with those that a model has called it by
    arguments: Any


class ToolNames:
    def __init__(self, takes: Sequence[RecordedCall]) -> None:
        self._aliases: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._paths: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        for take in takes:
            if not (tool := take.step and take.step.tool):
                continue
            exchange = take.exchange
            if take.tool is None:
                self._paths[tool.name, exchange.upstream, exchange.request.method].append(_place(exchange.request))
            else:
                self._aliases[exchange.upstream, take.tool].add(tool.name)

    def of(
        self, upstream: str, request: Request, rpc: mcp.Rpc | None, asked: Sequence[ToolCallPart]
    ) -> ToolIdentity | None:
        """`asked` are the model's latest calls. An HTTP request names no tool, so it is taken for the nearest one's."""
        if call := call_in(request, rpc):
            return ToolIdentity(call.name, frozenset({call.name, *self._aliases[upstream, call.name]}), call.arguments)
        fitting = [] if rpc else [one for one in asked if (one.name, upstream, request.method) in self._paths]
        sent, place = unquote_plus(request.path) + request.body.decode("utf-8", "replace"), _place(request)

        def nearness(call: ToolCallPart) -> tuple[bool, int]:
            is_there = any(_is_alike(path, place) for path in self._paths[call.name, upstream, request.method])
            return is_there, sum(as_text(value) in sent for value in obj(call.arguments).values())

        nearest = max(fitting, key=nearness, default=None)
        if nearest is None or not any(nearness(nearest)):
            return None
        return ToolIdentity(nearest.name, frozenset({nearest.name}), nearest.arguments)


def _place(request: Request) -> str:
    return request.path.partition("?")[0]


def _is_alike(one: str, other: str) -> bool:
    """The same, or the same up to a last part that may be an argument."""
    return one == other or (one.count("/") > 1 and one.rpartition("/")[0] == other.rpartition("/")[0])
