"""Sums up how a command used the tape: which calls it made again, in what order, and what could not be verified."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from playhead.formats.recording import Recording
from playhead.replay.matching.calls import RecordedCall, by_start
from playhead.replay.unrecorded_tools import call_has_side_effects
from playhead.schemas.events import Exited
from playhead.schemas.exchange import Exchange
from playhead.schemas.marks import REDACTED
from playhead.schemas.settings import Rules
from playhead.schemas.steps import Step
from playhead.wire.providers.registry import detect_api

_STARTED_TOGETHER = timedelta(seconds=0.2)
_MAX_NEIGHBOURS = 20  # checking a call's nearest neighbours is enough to see that it was reordered
_GUESSED_DOUBT = (
    "the agent did not make this call, and only its timing suggests that it came from inside a tool that the tape "
    "answered for"
)


class ReorderedCalls(NamedTuple):
    """Two calls with side effects that ran one after the other, and that the replay made the other way round."""

    first: RecordedCall
    """The call that came first in the recording."""
    second: RecordedCall
    is_certain: bool
    """False if the two may have been parallel, and only happened not to overlap."""

    def __str__(self) -> str:
        return f"{_describe(self.second)} now comes before {_describe(self.first)}, and both have side effects"


def _describe(call: RecordedCall) -> str:
    return f"{min(call.names)} (step {call.n})"


@dataclass(frozen=True, kw_only=True)
class TapeUsage:
    """How a command used the tape. The lists of numbers have the names and the meanings of the report's fields."""

    expected_count: int
    """How many recorded calls the command had to make again."""
    expected: list[Step]
    """The steps of those calls."""
    played: list[Step]
    """The calls that the tape answered, in the order of the replay."""
    unused_steps: list[int] = field(default_factory=list)
    spared_steps: list[int] = field(default_factory=list)
    redacted_steps: list[int] = field(default_factory=list)
    uncompared_steps: list[int] = field(default_factory=list)
    doubts: dict[int, str] = field(default_factory=dict)
    """For each step that cannot be verified, the reason."""
    reordering: str | None = None
    """A description of the first two side effects that have certainly changed places."""
    expects_model_calls: bool = False
    """Whether `expected` has a model call."""
    has_model_calls: bool = False
    """Whether the tape has a model call that was not spared, even if only after the command's recorded exit."""


def summarize_usage(
    recording: Recording, calls: Sequence[RecordedCall], played: Sequence[RecordedCall], rules: Rules
) -> TapeUsage:
    """Read the state of a tape's `calls` after a replay. `played` are those that were answered, in that order."""
    counted = _calls_that_count(recording, calls)
    spared = [call for call in counted if not call.used and call.is_spared]
    expected = [call for call in counted if call.used or not call.is_spared]
    counted_set = set(counted)
    counted_played = [call for call in played if call in counted_set]

    doubts = {call.n: call.doubt for call in played if call.doubt}
    doubts |= _doubts_about_spared(calls, {call.n for call in spared})
    certain_reorderings = []
    for reordering in find_reordered_calls(played, calls, rules):
        if reordering.is_certain:
            certain_reorderings.append(str(reordering))
        else:
            doubts[reordering.first.n] = f"{reordering}, but they ran in different threads"

    return TapeUsage(
        expected_count=len(expected),
        expected=_steps_of(expected),
        played=_steps_of(counted_played),
        unused_steps=[call.n for call in expected if not call.used],
        spared_steps=[call.n for call in spared],
        redacted_steps=sorted(call.n for call in counted_played if _is_redacted(call.exchange)),
        uncompared_steps=sorted(call.n for call in counted_played if call.doubt and call.is_hooked),
        doubts=doubts,
        reordering=next(iter(certain_reorderings), None),
        expects_model_calls=_has_model_calls(expected),
        has_model_calls=_has_model_calls(calls),
    )


def _calls_that_count(recording: Recording, calls: Sequence[RecordedCall]) -> list[RecordedCall]:
    """Return the calls that a replay is judged by. Calls after the recorded exit, as in a test's teardown, are left
    out.
    """
    exit_times = [event.time for event in recording.events if Exited.from_event(event)]
    if exit_times:
        calls = [call for call in calls if call.started_at <= max(exit_times)]
    work = [call for call in calls if call.is_work]
    if work:
        return work
    # All that the command did was to look at an MCP server, so that must count.
    return [call for call in calls if call.step and call.is_setup]


def _doubts_about_spared(calls: Sequence[RecordedCall], spared_steps: set[int]) -> dict[int, str]:
    unused = [call for call in calls if call.n in spared_steps and not call.used]
    return {call.n: _GUESSED_DOUBT for call in unused if not call.is_certainly_spared}


def _steps_of(calls: Sequence[RecordedCall]) -> list[Step]:
    return [call.step for call in calls if call.step]


def _has_model_calls(calls: Sequence[RecordedCall]) -> bool:
    return any(call.api and not call.is_spared for call in calls)


def _is_redacted(exchange: Exchange) -> bool:
    # A model call's ?key= is certainly a credential. Another service's may have been part of the question.
    has_redacted_url = REDACTED in exchange.request.path and not detect_api(exchange.request)
    return exchange.redacted or has_redacted_url


def find_reordered_calls(
    played: Sequence[RecordedCall], recorded: Sequence[RecordedCall], rules: Rules
) -> Iterator[ReorderedCalls]:
    """Yield the side effects that have changed places. `played` is in the order of the replay.

    Two calls with side effects that ran one after the other must do so again. That does not hold if they belong to two
    agents, or if the recording shows that calls ran in parallel at the time.
    """
    overlapping = _find_overlapping([call for call in recorded if call.is_work and not call.outer_call])
    already_played: list[RecordedCall] = []  # sorted by their start in the recording
    for call in played:
        if not call.is_work or not call_has_side_effects(call, rules):
            continue
        # These were recorded after this call had ended, but the replay made them before it.
        start = bisect.bisect_left(already_played, call.ended_at, key=by_start)
        for later in already_played[start : start + _MAX_NEIGHBOURS]:
            reordering = _judge_order(call, later, ran_in_parallel=call in overlapping or later in overlapping)
            if reordering:
                yield reordering
        bisect.insort(already_played, call, key=by_start)


def _judge_order(first: RecordedCall, second: RecordedCall, ran_in_parallel: bool) -> ReorderedCalls | None:
    """Decide whether it matters that the replay made `second` before `first`."""
    threads_are_known = None not in (first.thread, second.thread, first.replayed_thread, second.replayed_thread)
    if threads_are_known and first.thread == second.thread and first.replayed_thread == second.replayed_thread:
        return ReorderedCalls(first, second, is_certain=True)

    models_asked_for_both = first.parent_id is not None and second.parent_id is not None
    belong_to_two_agents = models_asked_for_both and first.parent_id != second.parent_id
    if ran_in_parallel or belong_to_two_agents:
        return None
    if not threads_are_known:
        return ReorderedCalls(first, second, is_certain=True)
    if models_asked_for_both and second.started_at - first.started_at < _STARTED_TOGETHER:
        return None  # they are calls of one turn, which a framework ran side by side
    return ReorderedCalls(first, second, is_certain=False)


def _find_overlapping(calls: Sequence[RecordedCall]) -> set[RecordedCall]:
    """Return the calls that overlapped in time with another call."""
    ordered = sorted(calls, key=by_start)
    if not ordered:
        return set()
    overlapping = set()
    last_to_end = ordered[0]
    for call in ordered[1:]:
        # A tool may start before the stream that asks for it has closed. That is no overlap.
        if call.parent_id == last_to_end.exchange.id:
            last_to_end = call
            continue
        if call.started_at < last_to_end.ended_at:
            overlapping |= {call, last_to_end}
        if call.ended_at > last_to_end.ended_at:
            last_to_end = call
    return overlapping
