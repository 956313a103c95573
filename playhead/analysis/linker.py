"""Chooses each step's run and parent. It remembers a bounded number of the latest steps."""

import hashlib
from collections import OrderedDict
from datetime import datetime, timedelta

from msgspec import Struct

from playhead.analysis.history import Trace
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Placement

REMEMBERED_STEPS = 50_000
_MOST_TWINS = 1000  # steps with one history; it bounds the work of breaking a tie
_RETRY_WINDOW = timedelta(minutes=2)  # as long as the SDKs wait on a retry-after
_CLOCK_SLACK = timedelta(milliseconds=50)


class Ending(Struct, frozen=True, array_like=True):
    """What linking keeps of a finished step. It is stored with the step, so that links outlive a process."""

    step: str
    placement: Placement
    at: datetime
    keys: tuple[bytes, ...]  # for a failed step, only the key of its attempt: it is never a parent
    setup: bytes
    call_ids: frozenset[str]


class Linker:
    def __init__(self) -> None:
        self._endings: OrderedDict[str, Ending] = OrderedDict()
        self._by_key: dict[bytes, dict[str, Ending]] = {}
        self._followed: set[str] = set()  # continued or retried

    def place(self, exchange: Exchange, trace: Trace, run: str | None = None) -> Placement:
        """`run` is given when it is already known, as on a tape. Otherwise a label decides, if there is one."""
        run = run or exchange.labels.run
        if (known := self._endings.get(exchange.id)) and run in (None, known.placement.run):
            return known.placement  # read again, as after the journal's position was lost
        if failed := self._retried(exchange, trace, run):
            placement = Placement(failed.placement.run, failed.placement.parent, failed.step, "retry")
        elif found := self._continued(trace, run):
            parent, rule = found
            placement = Placement(parent.placement.run, parent.step, None, rule)
        else:
            own = hashlib.sha256(exchange.id.encode()).hexdigest()[:16]
            placement = Placement(run or own, linked_by="label" if exchange.labels.run else None)
        self.note(placement)
        return placement

    def note(self, placement: Placement) -> None:
        earlier = (placement.parent, placement.retry_of)
        self._followed.update(step for step in earlier if step and step in self._endings)

    def remember(self, ending: Ending) -> None:
        self._unindex(self._endings.get(ending.step))
        self._endings[ending.step] = ending
        self.note(ending.placement)
        for key in ending.keys:
            twins = self._by_key.setdefault(key, {})
            twins[ending.step] = ending
            if len(twins) > _MOST_TWINS:
                del twins[next(iter(twins))]
        if len(self._endings) > REMEMBERED_STEPS:
            step, oldest = self._endings.popitem(last=False)
            self._unindex(oldest)
            self._followed.discard(step)

    def _unindex(self, ending: Ending | None) -> None:
        if ending:
            for key in ending.keys:
                self._by_key.get(key, {}).pop(ending.step, None)
                if not self._by_key.get(key):
                    self._by_key.pop(key, None)

    def _candidates(self, key: bytes, run: str | None) -> list[Ending]:
        return [ending for ending in self._by_key.get(key, {}).values() if run in (None, ending.placement.run)]

    def _retried(self, exchange: Exchange, trace: Trace, run: str | None) -> Ending | None:
        failures = [
            ending
            for ending in self._candidates(trace.attempt, run)
            if ending.step not in self._followed and -_CLOCK_SLACK <= exchange.started_at - ending.at <= _RETRY_WINDOW
        ]
        return min(failures, key=lambda ending: ending.setup != trace.setup, default=None)

    def _continued(self, trace: Trace, run: str | None) -> tuple[Ending, str] | None:
        for key in trace.states:
            if candidates := self._candidates(key, run):
                return candidates[-1], "state"

        def distance(ending: Ending) -> tuple[bool, bool, bool]:
            shares_ids = not ending.call_ids.isdisjoint(trace.call_ids)
            return not shares_ids, ending.step in self._followed, ending.setup != trace.setup

        for key in trace.prefixes:
            if candidates := self._candidates(key, run):
                return min(candidates, key=distance), "history"  # of equals, the oldest
        return None
