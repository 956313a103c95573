"""Recognizes *duplicates*: two reports of one call, which must become one step and be priced once.

A call may pass through the proxy and also come as a span. It may also come as two spans, one from a framework and one
from the SDK beneath it. The ids of the two responses decide, if both reports have an id. Otherwise nothing that both
reports know may differ, and their times must fit. The more they have in common, the more their clocks may differ.
"""

import bisect
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.linking.tool_traffic import NameMatch, match_name, normalize_name
from playhead.schemas.jsontext import canonical
from playhead.schemas.readings import Reading
from playhead.schemas.spans import UNKNOWN_ARGUMENTS, CallDigest, Span

MAX_CLOCK_DIFFERENCE = timedelta(minutes=1)
_USUAL_CLOCK_DIFFERENCE = timedelta(seconds=1)
_NESTING_TOLERANCE = timedelta(milliseconds=20)


class ProxiedCall(NamedTuple):
    """A finished call that passed through the proxy."""

    step: str
    run: str
    kind: str
    started_at: datetime
    ended_at: datetime
    trace: str | None  # from its `traceparent` header
    digest: CallDigest


def digest_call(reading: Reading, response_id: str | None) -> CallDigest:
    """Reduce a model's or a tool's step to what another report of the same call would share with it."""
    step = reading.step
    if tool := step.tool:
        has_arguments = tool.arguments and tool.arguments != UNKNOWN_ARGUMENTS
        return CallDigest(
            names=(tool.name,),
            id=short_hash(tool.call_id) if tool.call_id else "",
            asked=short_hash(canonical(tool.arguments)) if has_arguments else "",
            has_failed=step.error is not None and not tool.guess,
        )
    said = [*step.text.split(), *(f"{call.name} {canonical(call.arguments)}" for call in step.tool_calls)]
    # Instrumentations write tool results in their own ways, so only a user's message is compared.
    ends_with_user = bool(reading.facts.new) and not reading.facts.results
    return CallDigest(
        names=tuple(filter(None, (step.requested_model, step.model))),
        id=short_hash(response_id) if response_id else "",
        asked=reading.facts.heard if ends_with_user else "",
        answer=short_hash("".join(said)) if said else "",
        input_tokens=step.usage.input_tokens,
        output_tokens=step.usage.output_tokens,
        has_failed=step.error is not None,
    )


def count_details(call: CallDigest) -> tuple[bool, ...]:
    """Rank a report by how much of its call it shows. A higher value is better."""
    return bool(call.answer), bool(call.asked), call.input_tokens is not None


def may_share_step(span: Span, others: Iterable[Span]) -> bool:
    """Whether a span may report the same call as these spans do. One instrumentation reports a call only once, unless
    it nests its own spans.
    """
    return all(
        other.trace == span.trace and (other.scope != span.scope or _is_nested(span, other)) and _overlap(span, other)
        for other in others
    )


class ReportedCalls:
    """The spans of one trace that have a step, indexed by that step and by time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.by_step: dict[str, list[Span]] = {}
        self._by_start: list[Span] = []
        self._longest = timedelta()
        for span in spans:
            self.add(span)

    def add(self, span: Span) -> None:
        if span.step:
            self.by_step.setdefault(span.step, []).append(span)
            bisect.insort(self._by_start, span, key=_get_start)
            self._longest = max(self._longest, span.ended_at - span.started_at)

    def find_duplicate(self, span: Span) -> str | None:
        """Return the step of a call that this span reports too, if there is one."""
        first = bisect.bisect_left(self._by_start, span.started_at - self._longest - _NESTING_TOLERANCE, key=_get_start)
        last = bisect.bisect_right(self._by_start, span.ended_at + _NESTING_TOLERANCE, key=_get_start)
        candidates = []
        for other in self._by_start[first:last]:
            if other.step and may_share_step(span, self.by_step[other.step]) and _is_same_span_call(span, other):
                candidates.append((abs(span.ended_at - other.ended_at), other.step))
        return min(candidates)[1] if candidates else None


def _get_start(span: Span) -> datetime:
    return span.started_at


def rank_proxied_duplicates(
    span: Span, calls: Sequence[ProxiedCall], runs: Collection[str] | None
) -> list[ProxiedCall]:
    """List the proxied calls that a span may report, best first. `runs` are those of its trace, or None for any."""
    digest = span.call
    assert digest

    def penalties(call: ProxiedCall) -> tuple[bool, bool, timedelta]:
        distance = abs(span.ended_at - call.ended_at) + abs(span.started_at - call.started_at)
        return call.trace != span.trace, _contradict(digest, call.digest), distance

    return sorted((call for call in calls if _is_same_proxied_call(span, digest, call, runs)), key=penalties)


def _is_same_span_call(span: Span, other: Span) -> bool:
    call = span.call
    other_call = other.call
    if not call or not other_call or span.kind != other.kind:
        return False
    if _differ(call.id, other_call.id) or call.has_failed != other_call.has_failed:
        return False
    if span.kind == "tool" and not _have_same_name(call, other_call):
        return False
    if _agree(call.id, other_call.id) or _is_nested(span, other):
        return True
    return not _contradict(call, other_call) and _have_same_name(call, other_call)


def _is_same_proxied_call(span: Span, digest: CallDigest, call: ProxiedCall, runs: Collection[str] | None) -> bool:
    other = call.digest
    if call.kind != span.kind or call.trace not in (None, span.trace) or _differ(digest.id, other.id):
        return False
    if _agree(digest.id, other.id):
        return _is_within(call, span, MAX_CLOCK_DIFFERENCE)
    if span.kind == "tool":  # A hook also reports the default values of arguments, so they may differ.
        is_related = runs is None or call.run in runs or _agree(digest.asked, other.asked)
        return is_related and _have_same_name(digest, other) and _is_within(call, span, _USUAL_CLOCK_DIFFERENCE)
    if _contradict(digest, other) or set(digest.names).isdisjoint(other.names):
        return False
    if call.trace or (_agree(digest.answer, other.answer) and _agree(digest.input_tokens, other.input_tokens)):
        return _is_within(call, span, MAX_CLOCK_DIFFERENCE)
    return not _differ(digest.input_tokens, other.input_tokens) and _is_within(call, span, _USUAL_CLOCK_DIFFERENCE)


def _contradict(first: CallDigest, second: CallDigest) -> bool:
    # The input tokens may differ, since some instrumentations leave out those that were cached.
    return (
        first.has_failed != second.has_failed
        or _differ(first.asked, second.asked)
        or _differ(first.answer, second.answer)
        or _differ(first.output_tokens, second.output_tokens)
    )


def _have_same_name(first: CallDigest, second: CallDigest) -> bool:
    """Whether two reports have the same name, except for a prefix such as `mcp__trip__` or `openai/`."""
    for name in map(normalize_name, first.names):
        for other in map(normalize_name, second.names):
            if max(match_name(name, other), match_name(other, name)) >= NameMatch.PREFIXED:
                return True
    return False


def _differ(first: str | int | None, second: str | int | None) -> bool:
    return bool(first and second) and first != second


def _agree(first: str | int | None, second: str | int | None) -> bool:
    return bool(first) and first == second


def _is_within(inner: ProxiedCall | Span, outer: Span, tolerance: timedelta) -> bool:
    return outer.started_at - tolerance <= inner.started_at and inner.ended_at <= outer.ended_at + tolerance


def _overlap(first: Span, second: Span) -> bool:
    return _is_within(first, second, _NESTING_TOLERANCE) or _is_within(second, first, _NESTING_TOLERANCE)


def _is_nested(first: Span, second: Span) -> bool:
    return first.parent == second.id or second.parent == first.id
