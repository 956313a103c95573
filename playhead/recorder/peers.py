"""One recorder's dealings with the others on its server. The embedded engine has none."""

import logging
import math
import platform
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache

from playhead.analysis.digests import hash_strings
from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.proxy.run_commands import RunCommand, RunCommandLog, give
from playhead.recorder.cleanup import erase_traces
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Resolved, Stopped
from playhead.schemas.exchange import new_id
from playhead.store import peers as news
from playhead.store import read as reading
from playhead.store.database import ClickHouse
from playhead.store.peers import DONE, PeerEvent
from playhead.store.write import Batch

log = logging.getLogger(__name__)

ANY = "any"  # in the place of a cue
_PATIENCE_SECONDS = 60.0  # one that is waited for, and says nothing for so long, has died or lost the store
_MARK_SECONDS, _PRESENCE_SECONDS = 5.0, 60.0
_COMPANY_SECONDS = 180
_CONTEST_SECONDS = 300  # for so long, a summary may have been made without what another was just writing
_INSERT_SECONDS = 70  # a row may be this much older than its arrival, since a statement has a minute
_LONGEST_ABSENCE = 3600


class OutdatedError(Exception):
    """Something that this recorder remembers has been deleted."""


@dataclass
class PeerUpdates:
    steps: list[tuple[str, str]] = field(default_factory=list)  # each with its run first
    runs: set[str] = field(default_factory=set)
    contested: set[str] = field(default_factory=set)  # those whose summary this recorder has written too


class Position(NamedTuple):
    """A recorder has stored every reply from before `through`, but for those that it holds."""

    through: int = 0
    held: Mapping[str, int] | None = None  # None unless it is waiting


class _Peer(NamedTuple):
    version: int
    position: Position
    spoke_at: float


class Peers:
    """One that `is_lasting` has a proxy beside it, so the others wait for it. It keeps its name across restarts."""

    def __init__(self, home: Home, database: ClickHouse, is_lasting: bool) -> None:
        self._home = home
        self._database = database
        self._is_lasting = is_lasting
        self._id = _name_of(home) if is_lasting and database.is_shared else new_id()
        self._version = 0
        self._peers: dict[str, _Peer] = {}
        self._written: TTLCache[str, None] = TTLCache(100_000, _CONTEST_SECONDS)
        self._orders = RunCommandLog(home.orders)
        self._listened_at: float | None = None
        self._spoke_at, self._told, self._asked_for = -math.inf, Position(), 0

    @property
    def are_about(self) -> bool:
        return any(peer.position.through != DONE for peer in self._peers.values())

    def may_have(self, cue: str | None, before: int, waiting_since: float) -> bool:
        """Whether one has yet to read up to that time, or holds an earlier reply to a request with that cue."""
        for writer, (version, position, spoke_at) in list(self._peers.items()):
            if position.through < before or (position.held or {}).get(cue or "", before) < before:
                if time.monotonic() - max(spoke_at, waiting_since) < _PATIENCE_SECONDS:
                    return True
                log.warning("another instance on this store has gone silent, so calls no longer wait for it")
                self._peers[writer] = _Peer(version, Position(DONE), spoke_at)
        return False

    def next_version(self) -> int:
        """Above all that it has heard of, even if its clock is behind or has stepped back."""
        self._version = max(self._version + 1, time.time_ns() // 1000)
        return self._version

    def pass_version(self, version: int) -> None:
        self._version = max(self._version, version)

    def tell(self, version: int, position: Position, batch: Batch, more: Sequence[PeerEvent] = ()) -> None:
        if not self._database.is_shared:
            return
        changed = defaultdict[str, list[str]](list, {event.run: [] for event in batch.events if event.run})
        for id, stored in batch.steps.items():
            changed[stored.step.run] += [id] * bool(stored.ending)
        for id, (_, ending) in batch.completed.items():
            changed[ending.placement.run].append(id)
        self._written.update(dict.fromkeys([*changed, *batch.touched]))
        items = [*(PeerEvent("changed", run, ids) for run, ids in changed.items()), *more]
        if position.held is not None:
            items.append(PeerEvent("waiting", "", [f"{cue} {at}" for cue, at in position.held.items()]))
        through = position.through if self._is_lasting or position.held is not None else DONE
        news.tell(self._database, self._id, version, through, items or [PeerEvent("mark")])
        self._spoke_at, self._told = time.monotonic(), position

    def keep_in_touch(self, position: Position) -> None:
        """Speaks while it waits, when another waits for it, and now and then so that it is not forgotten."""
        silent, told = time.monotonic() - self._spoke_at, self._told
        if position.held is not None:
            is_due = position.held != told.held or silent > _MARK_SECONDS
        else:
            is_due = told.held is not None or (self._is_lasting and silent > _PRESENCE_SECONDS)
        if is_due or (self._is_lasting and told.through < min(self._asked_for, position.through)):
            self.tell(self.next_version(), position, Batch())

    def listen(self) -> PeerUpdates:
        """Raises OutdatedError."""
        heard, deleted = PeerUpdates(), []
        if not self._database.is_shared:
            return heard
        before, self._listened_at = self._listened_at, time.time()
        if before is None:  # all that they have stored so far is read from the store
            self._meet()
            return heard
        if (absence := abs(self._listened_at - before)) > _LONGEST_ABSENCE:
            raise OutdatedError
        known = {writer: peer.version for writer, peer in self._peers.items()} | {self._id: self._version}
        for writer, voice, item in news.since(self._database, known, int(absence) + _INSERT_SECONDS):
            self._note(writer, voice, item)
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

    def _meet(self) -> None:
        """Those that were about when this one last was, since an outage has silenced them all."""
        voices = news.voices(self._database)
        own = voices.pop(self._id, None)
        for writer, voice in voices.items():
            if voice.age < _COMPANY_SECONDS + (own.age if own else 0):
                position = Position(0 if voice.is_waiting else voice.through)  # what it holds is told again soon
                self._peers[writer] = _Peer(voice.version, position, time.monotonic())
                self._asked_for = max(self._asked_for, voice.through * voice.is_waiting)
        self.pass_version(max((voice.version for voice in (*voices.values(), own) if voice), default=0))
        self._follow(news.orders(self._database))

    def _note(self, writer: str, voice: news.PeerStatus, item: PeerEvent) -> None:
        if item.kind == "waiting":
            position = Position(voice.through, {cue: int(at) for cue, at in map(str.split, item.ids)})
            self._asked_for = max(self._asked_for, voice.through)
        elif writer not in self._peers or self._peers[writer].version != voice.version:
            position = Position(voice.through)
        else:
            return
        self._peers[writer] = _Peer(voice.version, position, time.monotonic())
        self.pass_version(voice.version)

    def _follow(self, items: list[PeerEvent]) -> None:
        """A run that was stopped through one instance is stopped at this one's proxy too."""
        ids = {id for item in items for id in item.ids}
        for event in reading.events_of(self._database, list({item.run for item in items})):
            self._orders.refresh()
            if event.run and event.id in ids and self._orders.is_news(event.run, event.time):
                if stopped := Stopped.of(event):
                    give(self._home.orders, RunCommand(event.run, "stop", event.time, stopped.note))
                elif resolved := Resolved.of(event):
                    give(
                        self._home.orders, RunCommand(event.run, "resume" if resolved.resume else "resolve", event.time)
                    )


def _name_of(home: Home) -> str:
    """With its host and its path, since a home may have been copied."""
    try:
        if not home.instance_file.exists():
            with atomic_write(home.instance_file, 0o600) as file:
                file.write(new_id().encode())
        return hash_strings(home.instance_file.read_text("latin-1"), platform.node(), str(home.path)).hex()
    except (PlayheadError, OSError):
        return new_id()
