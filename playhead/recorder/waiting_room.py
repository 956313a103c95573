"""On a shared store, holds back the calls whose parent may be in another instance's journal.

A step's run is chosen once, so a turn that was placed too early would split its conversation for good. Other calls
pass those that wait, and the batch is acknowledged when none is left.
"""

import time
from typing import NamedTuple

from playhead.analysis.linking.linker import Lack
from playhead.journal.entries import Attempted, Entry, Noted, Opened, Replied, Settled
from playhead.journal.folder import Progress
from playhead.recorder.intake import Intake
from playhead.recorder.peers import PATIENCE_SECONDS, Peers
from playhead.wire.apis import api_of

_ORIGIN_SECONDS = 2.0  # an instance stores a reply within a second
_STALL_SECONDS = 20.0  # turns without a parent on both sides take turns to be given up


class _Kept(NamedTuple):
    progress: Progress
    entry: Entry | None
    time: int


class WaitingRoom:
    """For one batch."""

    def __init__(self, intake: Intake, peers: Peers) -> None:
        self._intake = intake
        self._peers = peers
        self._kept: list[_Kept] = []
        self._calls: dict[str, bool] = {}  # and whether each is a model's
        self._runs: set[str | None] = set()
        self._first = 0
        self._moved_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keeps(self, progress: Progress, entry: Entry | None, at: int) -> bool:
        self._first = self._first or at
        return self._keeps(_Kept(progress, entry, at), is_new=True)

    def reconsider(self) -> None:
        if self._peers.are_behind(self._first):  # they are still on their way to this batch
            self._moved_at = time.monotonic()
        kept, self._kept, self._calls, self._runs = self._kept, [], {}, set()
        for one in kept:
            if not self._keeps(one, is_new=False):
                self._intake.take(one.progress, one.entry)

    def through(self, read_to: int) -> int:
        """Before this time, no reply that another's turn could follow is left here."""
        replies = (one.time for one in self._kept if isinstance(one.entry, Replied) and self._calls[one.entry.id])
        return min(replies, default=read_to)

    def _keeps(self, one: _Kept, is_new: bool) -> bool:
        match entry := one.entry:
            case Attempted() | Replied() | Settled():
                waits = entry.id in self._calls
            case Noted() if entry.event.run:
                waits = entry.event.run in self._runs
            case None:
                waits = any(other.progress is one.progress for other in self._kept)
            case _:
                lack = self._intake.lack_of(one.progress, entry)
                waits = lack is not None and self._is_worth_waiting(lack, one.time)
                self._moved_at = self._moved_at if lack or is_new else time.monotonic()
        if waits:
            self._kept.append(one)
            if isinstance(entry, Opened):
                self._calls[entry.exchange.id] = api_of(entry.exchange.request) is not None
                self._runs.add(entry.exchange.labels.run)
        return waits

    def _is_worth_waiting(self, lack: Lack, at: int) -> bool:
        age = abs(time.time() - at / 10**6)  # the clock may have stepped back
        if lack != "turn" and not self._peers.are_about:
            return False
        if lack == "origin":
            return age < _ORIGIN_SECONDS
        if min(age, self._peers.listened_for) < PATIENCE_SECONDS:  # one that has said nothing yet may still
            return True
        return self._peers.are_behind(at) and time.monotonic() - self._moved_at < _STALL_SECONDS
