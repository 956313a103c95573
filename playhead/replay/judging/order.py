"""Finds two tools with side effects that ran one after the other, and were asked for the other way round."""

import bisect
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.replay.matching.take import RecordedCall
from playhead.replay.side_effects import has_side_effects
from playhead.schemas import own_headers
from playhead.schemas.config import Rules
from playhead.schemas.exchange import header

_STARTED_TOGETHER = timedelta(seconds=0.2)
_MOST_COMPARED = 20  # for each call; a swap shows among its nearest neighbours


class ReorderedCalls(NamedTuple):
    first: RecordedCall  # in the recording
    second: RecordedCall
    is_certain: bool  # or they may have been parallel, and only happened not to overlap

    def __str__(self) -> str:
        first, second = (f"{min(take.names)} (step {take.n})" for take in (self.first, self.second))
        return f"{second} now comes before {first}, and both have side effects"


def swaps_in(
    played: Sequence[RecordedCall], recorded: Sequence[RecordedCall], rules: Rules
) -> Iterator[ReorderedCalls]:
    """`played` is in the order of the replay."""
    overlapping = _overlapping([take for take in recorded if take.is_work and not take.inside])
    earlier: list[RecordedCall] = []  # by their start in the recording
    for take in played:
        if not (take.is_work and any(has_side_effects(name, rules) for name in take.names)):
            continue
        after_it = bisect.bisect_left(earlier, take.ended_at, key=_start)
        for other in earlier[after_it : after_it + _MOST_COMPARED]:
            if swap := _swap(take, other, is_parallel=take in overlapping or other in overlapping):
                yield swap
        bisect.insort(earlier, take, key=_start)


def _swap(first: RecordedCall, second: RecordedCall, is_parallel: bool) -> ReorderedCalls | None:
    threads = {header(take.exchange.request.headers, own_headers.THREAD) for take in (first, second)}
    replayed_threads = {first.replayed_thread, second.replayed_thread}
    has_threads = None not in threads | replayed_threads
    if has_threads and len(threads) == len(replayed_threads) == 1:
        return ReorderedCalls(first, second, is_certain=True)
    askers = {take.step.parent if take.step else None for take in (first, second)}
    are_of_two_agents = len(askers) == 2 and None not in askers
    if is_parallel or are_of_two_agents:
        return None
    if not has_threads:
        return ReorderedCalls(first, second, is_certain=True)
    are_of_one_turn = None not in askers
    if are_of_one_turn and _start(second) - _start(first) < _STARTED_TOGETHER:  # a framework ran them side by side
        return None
    return ReorderedCalls(first, second, is_certain=False)


def _overlapping(takes: Sequence[RecordedCall]) -> set[RecordedCall]:
    """The calls during which another was in flight. A tool may begin before the stream that asks for it has closed."""
    found: set[RecordedCall] = set()
    longest: RecordedCall | None = None  # of those so far, the one that ends last
    for take in sorted(takes, key=_start):
        is_its_asker = longest and take.step and take.step.parent == longest.exchange.id
        if longest and _start(take) < longest.ended_at and not is_its_asker:
            found |= {take, longest}
        if not longest or is_its_asker or take.ended_at > longest.ended_at:
            longest = take
    return found


def _start(take: RecordedCall) -> datetime:
    return take.exchange.started_at
