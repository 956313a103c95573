"""One recorder's dealings with the others on its server. The embedded engine has none."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache

from playhead.proxy.orders import Order, OrderBook, give
from playhead.recorder.traces import erase_traces
from playhead.schemas.attention import Resolved, Stopped
from playhead.schemas.exchange import new_id
from playhead.schemas.home import Home
from playhead.store import news, reading
from playhead.store.batch import Batch
from playhead.store.database import ClickHouse
from playhead.store.news import Item

PATIENCE_SECONDS = 5.0  # one that has been silent for so long has nothing left to store
_MARK_SECONDS, _PRESENCE_SECONDS = 1.0, 60.0
_COMPANY_SECONDS = 180
_CONTEST_SECONDS = 300  # for so long, a summary may have been made without what another was just writing
_INSERT_SECONDS = 70  # a row may be this much older than its arrival, since a statement has a minute
_LONGEST_ABSENCE = 3600


class OutdatedError(Exception):
    """Something that this recorder remembers has been deleted."""


@dataclass
class Heard:
    steps: list[tuple[str, str]] = field(default_factory=list)  # each with its run first
    runs: set[str] = field(default_factory=set)
    contested: set[str] = field(default_factory=set)  # those whose summary this recorder has written too


class _Peer(NamedTuple):
    version: int
    through: int
    spoke_at: float


class Peers:
    def __init__(self, home: Home, database: ClickHouse) -> None:
        self._home = home
        self._database = database
        self._id = new_id()
        self._version = 0
        self._peers: dict[str, _Peer] = {}
        self._written: TTLCache[str, None] = TTLCache(100_000, _CONTEST_SECONDS)
        self._orders = OrderBook(home.orders)
        self._began = time.monotonic()
        self._listened_at: float | None = None
        self._spoke_at, self._through = -math.inf, 0

    @property
    def listened_for(self) -> float:
        return time.monotonic() - self._began

    @property
    def are_about(self) -> bool:
        return bool(self._peers)

    def are_behind(self, at: int) -> bool:
        """Whether one that is at work may still have a reply from before this time."""
        lately = time.monotonic() - PATIENCE_SECONDS
        return any(peer.through < at and peer.spoke_at > lately for peer in self._peers.values())

    def next_version(self) -> int:
        """Above all that it has heard of, even if its clock is behind or has stepped back."""
        self._version = max(self._version + 1, time.time_ns() // 1000)
        return self._version

    def pass_version(self, version: int) -> None:
        self._version = max(self._version, version)

    def tell(self, version: int, through: int, batch: Batch, more: Sequence[Item] = ()) -> None:
        if not self._database.is_shared:
            return
        changed = defaultdict[str, list[str]](list, {event.run: [] for event in batch.events if event.run})
        for id, stored in batch.steps.items():
            changed[stored.step.run] += [id] * bool(stored.ending)
        self._written.update(dict.fromkeys([*changed, *batch.touched]))
        items = [*(Item("changed", run, ids) for run, ids in changed.items()), *more]
        news.tell(self._database, self._id, version, through, items or [Item("mark")])
        self._spoke_at, self._through = time.monotonic(), through

    def keep_in_touch(self, through: int) -> None:
        """While it waits, so that the others do not take it to have finished."""
        if through != self._through or time.monotonic() - self._spoke_at > _MARK_SECONDS:
            self.tell(self.next_version(), through, Batch())

    def show_presence(self, through: int) -> None:
        if time.monotonic() - self._spoke_at > _PRESENCE_SECONDS:
            self.tell(self.next_version(), through, Batch())

    def listen(self) -> Heard:
        """Raises OutdatedError."""
        heard, deleted = Heard(), []
        if not self._database.is_shared:
            return heard
        before, self._listened_at = self._listened_at, time.time()
        if before is None:  # all that they have stored so far is read from the store
            for writer, voice in news.voices(self._database, _COMPANY_SECONDS).items():
                self._note(writer, voice)
            self._follow(news.orders(self._database))
            return heard
        if (absence := abs(self._listened_at - before)) > _LONGEST_ABSENCE:
            raise OutdatedError
        known = {writer: peer.version for writer, peer in self._peers.items()} | {self._id: self._version}
        for writer, voice, item in news.since(self._database, known, int(absence) + _INSERT_SECONDS):
            self._note(writer, voice)
            if item.kind == "changed":
                heard.runs.add(item.run)
                heard.steps += [(item.run, id) for id in item.ids]
            elif item.kind == "order":
                self._follow([item])
            elif item.kind == "deleted":
                deleted.append(item.run)
        if deleted:
            erase_traces(self._home, set(filter(None, deleted)))
            raise OutdatedError
        long_ago = time.monotonic() - _COMPANY_SECONDS
        self._peers = {writer: peer for writer, peer in self._peers.items() if peer.spoke_at > long_ago}
        heard.contested = {run for run in heard.runs if run in self._written}
        return heard

    def _note(self, writer: str, voice: news.Voice) -> None:
        self._peers[writer] = _Peer(voice.version, voice.through, time.monotonic() - voice.age)
        self.pass_version(voice.version)

    def _follow(self, items: list[Item]) -> None:
        """A run that was stopped through one instance is stopped at this one's proxy too."""
        ids = {id for item in items for id in item.ids}
        for event in reading.events_of(self._database, list({item.run for item in items})):
            self._orders.refresh()
            if event.run and event.id in ids and self._orders.is_news(event.run, event.time):
                if stopped := Stopped.of(event):
                    give(self._home.orders, Order(event.run, "stop", event.time, stopped.note))
                elif resolved := Resolved.of(event):
                    give(self._home.orders, Order(event.run, "resume" if resolved.resume else "resolve", event.time))
