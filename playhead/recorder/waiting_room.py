"""On a shared store, holds back the calls whose parent may be in another instance's journal.

A step's run is chosen once, so a turn that was placed too early would split its conversation for good. Other calls
pass those that wait, and the batch is acknowledged when none is left. A call waits only for replies that came before
it, so no two can wait for each other.
"""

import time
from typing import NamedTuple

from playhead.analysis.linking.linker import MissingParent
from playhead.journal.entries import AttemptEntry, EndEntry, Entry, EventEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import WriterPosition
from playhead.recorder.intake import BatchBuilder
from playhead.recorder.peers import ANY, Peers

_TURN_SECONDS = 4.0  # an instance that has just started relays calls before it is known
_ORIGIN_SECONDS = 2.0  # the call that it comes from may be waiting itself


class _DeferredCall(NamedTuple):
    progress: WriterPosition
    entry: Entry | None
    time: int


class DeferredCalls:
    """For one batch."""

    def __init__(self, intake: BatchBuilder, peers: Peers) -> None:
        self.held: dict[str, int] = {}  # by their request's cue, the time of the first of the replies that wait
        self._intake = intake
        self._peers = peers
        self._kept: list[_DeferredCall] = []
        self._calls: dict[str, bytes | None] = {}  # with their cues
        self._runs: set[str | None] = set()
        self._since = time.monotonic()

    def __len__(self) -> int:
        return len(self._kept)

    def keeps(self, progress: WriterPosition, entry: Entry | None, at: int) -> bool:
        match entry:
            case AttemptEntry() | ResponseEntry() | EndEntry():
                waits = entry.id in self._calls
                if isinstance(entry, ResponseEntry) and (cue := self._calls.get(entry.id)) is not None:
                    for key in (cue.hex(), ANY):
                        self.held.setdefault(key, at)
            case EventEntry() if entry.event.run:
                waits = entry.event.run in self._runs
            case None:
                waits = any(other.progress is progress for other in self._kept)
            case _:
                waits = (lack := self._intake.lack_of(progress, entry)) is not None and self._is_worth_waiting(lack, at)
                if lack and waits and isinstance(entry, RequestEntry):
                    self._calls[entry.exchange.id] = lack.cue
                    self._runs.add(entry.exchange.labels.run)
        if waits:
            self._kept.append(_DeferredCall(progress, entry, at))
        return waits

    def reconsider(self) -> None:
        kept, self._kept, self._calls, self._runs, self.held = self._kept, [], {}, set(), {}
        for one in kept:
            if not self.keeps(*one):
                self._intake.take(one.progress, one.entry)

    def _is_worth_waiting(self, lack: MissingParent, at: int) -> bool:
        age, key = abs(time.time() - at / 10**6), ANY if lack.after is None else lack.after.hex()
        if lack.kind == "origin":
            return self._peers.are_about and (age < _ORIGIN_SECONDS or self._peers.may_have(None, at, self._since))
        is_early = lack.kind == "turn" and age < _TURN_SECONDS
        return is_early or key in self.held or self._peers.may_have(key, at, self._since)
