"""Tells which calls of a recording a tool made while it ran. A replay that answers for the tool never sees those.

A call from inside a hooked function names that function's step. For any other, time and content give only a guess.
"""

import bisect
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from playhead.analysis.linking.endings import CLOSING
from playhead.replay.matching.take import RecordedCall
from playhead.schemas import jsontext, own_headers
from playhead.schemas.exchange import HOOK, STDIO, header
from playhead.wire.values import obj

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
