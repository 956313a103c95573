"""Coordinate one recorder with the others that write to the same ClickHouse server.

Each recorder publishes which steps it has stored and how far it has read its journal, and polls for what the others
publish. A recorder can then link calls to its peers' steps, drop analyses that a peer has outdated, apply the peers'
stops, and start over when a peer deletes a run.

Two recorders may write one run's summary at the same time, each without the other's step. Both recorders then notice
the conflict and write the summary again, with a row version above any that they have seen.

With the embedded engine there are no peers, and nothing is published or polled.
"""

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
from playhead.proxy.run_commands import RunCommand, RunCommandLog, append_run_command
from playhead.recorder.deletion import erase_from_home
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Resolved, Stopped
from playhead.schemas.exchange import Event, new_id
from playhead.store import peers as peer_table
from playhead.store.database import ClickHouse
from playhead.store.peers import DONE, PeerEvent, PeerMessage
from playhead.store.read import get_events
from playhead.store.write import Batch

log = logging.getLogger(__name__)

ANY_RESPONSE = "any"
"""The key in `Position.held` that stands for a response to any request."""

_PEER_TIMEOUT_SECONDS = 60.0  # a peer that is awaited and stays silent this long has died or lost the store
_WAITING_HEARTBEAT_SECONDS = 5.0
_IDLE_HEARTBEAT_SECONDS = 60.0
_FORGET_PEER_SECONDS = 180
_CONTEST_SECONDS = 300  # for this long, a summary may turn out to lack a step that a peer was just writing
_MAX_INSERT_DELAY_SECONDS = 70  # a statement may take a minute, so a row can be this old when it becomes visible
_MAX_POLL_GAP_SECONDS = 3600
_MAX_WRITTEN_RUNS = 100_000


class OutdatedError(Exception):
    """What this recorder remembers may no longer be in the store, so it must start over."""


class Position(NamedTuple):
    """A recorder's progress: it has stored every response from before `through`, except those that it holds back."""

    through: int = 0
    """A time in microseconds."""
    held: Mapping[str, int] | None = None
    """None unless the recorder is waiting. Otherwise the time of its earliest held response, by the request's key."""


@dataclass
class PeerUpdates:
    """What other recorders have stored since the last poll."""

    steps: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a run and a step id."""
    runs: set[str] = field(default_factory=set)
    contested_runs: set[str] = field(default_factory=set)
    """The subset of `runs` whose summary this recorder has also written recently."""


class _Peer(NamedTuple):
    """The latest that is known about another recorder."""

    version: int
    position: Position
    last_heard: float


class Peers:
    """One recorder's view of the other recorders, and its channel to them.

    Peers wait only for a recorder that `has_proxy`. Such a recorder keeps its id across restarts.
    """

    def __init__(self, home: Home, database: ClickHouse, has_proxy: bool) -> None:
        self._home = home
        self._database = database
        self._has_proxy = has_proxy
        self._id = _get_instance_id(home) if has_proxy and database.is_shared else new_id()
        self._version = 0
        self._peers: dict[str, _Peer] = {}
        self._written_runs: TTLCache[str, None] = TTLCache(_MAX_WRITTEN_RUNS, _CONTEST_SECONDS)
        self._run_commands = RunCommandLog(home.run_commands)
        self._polled_at: float | None = None
        self._published_at = -math.inf
        self._published_position = Position()
        self._awaited_through = 0  # a waiting peer needs to know that this recorder has read up to this time

    @property
    def any_active(self) -> bool:
        """Whether any peer may still store calls."""
        return any(peer.position.through != DONE for peer in self._peers.values())

    def may_hold(self, request_key: str | None, before: int, waiting_since: float) -> bool:
        """Return whether a peer may have an unstored response from before a time, given in microseconds.

        A peer may have such a response if it has not read its journal that far, or if it holds back an earlier response
        under this key. If a peer stays silent for a minute while the caller waits, this recorder stops waiting for that
        peer.
        """
        for writer, peer in list(self._peers.items()):
            if not _may_hold(peer.position, request_key, before):
                continue
            if time.monotonic() - max(peer.last_heard, waiting_since) < _PEER_TIMEOUT_SECONDS:
                return True
            log.warning("another instance on this store has gone silent, so calls no longer wait for it")
            self._peers[writer] = peer._replace(position=Position(DONE))
        return False

    def next_version(self) -> int:
        """Return a row version above all that this recorder has seen, even if its clock is behind."""
        self._version = max(self._version + 1, time.time_ns() // 1000)
        return self._version

    def note_version(self, version: int) -> None:
        """Make sure that later row versions are higher than `version`."""
        self._version = max(self._version, version)

    # Publishing

    def publish_batch(self, version: int, position: Position, batch: Batch, orders: Sequence[PeerEvent]) -> None:
        """Tell the peers which runs a batch changes, which of its steps have ended, and about its stops."""
        if not self._database.is_shared:
            return
        ended_steps = _list_ended_steps(batch)
        self._written_runs.update(dict.fromkeys([*ended_steps, *batch.stale_runs]))
        changes = [PeerEvent("changed", run, step_ids) for run, step_ids in ended_steps.items()]
        self.publish(version, position, [*changes, *orders])

    def publish(self, version: int, position: Position, events: Sequence[PeerEvent] = ()) -> None:
        """Tell the peers about these events and this recorder's position."""
        if not self._database.is_shared:
            return
        events = list(events)
        through = position.through
        if position.held is not None:
            events.append(PeerEvent("waiting", ids=[f"{key} {held_at}" for key, held_at in position.held.items()]))
        elif not self._has_proxy:
            through = DONE  # no more calls will reach this journal, so nobody should wait for it
        peer_table.publish(self._database, self._id, version, through, events or [PeerEvent("mark")])
        self._published_at = time.monotonic()
        self._published_position = position

    def publish_position_if_due(self, position: Position) -> None:
        """Publish the position if this recorder's wait has changed, if a peer waits for it, or as a heartbeat."""
        if self._is_position_due(position):
            self.publish(self.next_version(), position)

    def announce_exit(self) -> None:
        self.publish(self.next_version(), Position(DONE))

    def _is_position_due(self, position: Position) -> bool:
        published = self._published_position
        silence = time.monotonic() - self._published_at
        if position.held != published.held:
            return True
        if position.held is not None and silence > _WAITING_HEARTBEAT_SECONDS:
            return True
        if not self._has_proxy:
            return False
        if position.held is None and silence > _IDLE_HEARTBEAT_SECONDS:
            return True
        return published.through < min(self._awaited_through, position.through)

    # Polling

    def poll(self) -> PeerUpdates:
        """Read what the peers have published since the last poll.

        Raises OutdatedError if runs were deleted, or if the last poll was so long ago that messages may have been lost.
        """
        if not self._database.is_shared:
            return PeerUpdates()
        previous_poll = self._polled_at
        self._polled_at = time.time()
        if previous_poll is None:  # what the peers have stored so far is read from the store's own tables
            self._discover_peers()
            return PeerUpdates()
        gap_seconds = abs(self._polled_at - previous_poll)
        if gap_seconds > _MAX_POLL_GAP_SECONDS:
            raise OutdatedError

        known_versions = {writer: peer.version for writer, peer in self._peers.items()} | {self._id: self._version}
        messages = peer_table.get_new_messages(
            self._database, known_versions, int(gap_seconds) + _MAX_INSERT_DELAY_SECONDS
        )
        updates = self._apply_messages(messages)

        cutoff = time.monotonic() - _FORGET_PEER_SECONDS
        self._peers = {writer: peer for writer, peer in self._peers.items() if peer.last_heard > cutoff}
        return updates

    def _apply_messages(self, messages: list[PeerMessage]) -> PeerUpdates:
        updates = PeerUpdates()
        deleted_runs = set()
        for message in messages:
            self._update_peer(message)
            event = message.event
            if event.kind == "changed":
                updates.runs.add(event.run)
                updates.steps += [(event.run, step_id) for step_id in event.ids]
            elif event.kind == "order":
                self._apply_orders([event])
            elif event.kind == "deleted":
                deleted_runs.add(event.run)
        if deleted_runs:
            erase_from_home(self._home, deleted_runs - {""})  # an expiry names no run
            raise OutdatedError
        updates.contested_runs = {run for run in updates.runs if run in self._written_runs}
        return updates

    def _update_peer(self, message: PeerMessage) -> None:
        known = self._peers.get(message.writer)
        if message.event.kind == "waiting":
            held = {key: int(held_at) for key, held_at in map(str.split, message.event.ids)}
            position = Position(message.through, held)
            self._awaited_through = max(self._awaited_through, message.through)
        elif known and known.version == message.version:
            return  # another row of the same insert, which may have been its `waiting` row, has set the position
        else:
            position = Position(message.through)
        self._peers[message.writer] = _Peer(message.version, position, time.monotonic())
        self.note_version(message.version)

    def _discover_peers(self) -> None:
        """Find the peers that were active when this recorder was last active. Recent activity is no guide, since an
        outage of the store silences every peer.
        """
        statuses = peer_table.get_statuses(self._database)
        for status in statuses.values():
            self.note_version(status.version)

        max_age: float = _FORGET_PEER_SECONDS
        if own_status := statuses.pop(self._id, None):
            max_age += own_status.age_seconds
        for writer, status in statuses.items():
            if status.age_seconds >= max_age:
                continue
            position = Position(status.through)
            if status.is_waiting:
                position = Position(0)  # assume that it holds everything, until its next heartbeat says what it holds
                self._awaited_through = max(self._awaited_through, status.through)
            self._peers[writer] = _Peer(status.version, position, time.monotonic())
        self._apply_orders(peer_table.get_orders(self._database))

    def _apply_orders(self, orders: list[PeerEvent]) -> None:
        """Pass on to this home's proxies the stops and resolutions that were made through other instances."""
        event_ids = set[str]().union(*(order.ids for order in orders))
        for event in get_events(self._database, list({order.run for order in orders})):
            command = _to_run_command(event)
            if command is None or event.id not in event_ids:
                continue
            self._run_commands.refresh()
            if self._run_commands.is_newest(command.run, event.time):
                append_run_command(self._home.run_commands, command)


def _may_hold(position: Position, request_key: str | None, before: int) -> bool:
    if position.through < before:
        return True
    if request_key is None or not position.held or request_key not in position.held:
        return False
    return position.held[request_key] < before


def _list_ended_steps(batch: Batch) -> dict[str, list[str]]:
    """Map each run that a batch changes to the ids of its steps that have ended, which later calls can link to."""
    steps_by_run = defaultdict[str, list[str]](list, {event.run: [] for event in batch.events if event.run})
    for step_id, stored in batch.steps.items():
        ended_steps = steps_by_run[stored.step.run]  # a step in flight changes its run too
        if stored.link_record:
            ended_steps.append(step_id)
    for step_id, (_, link_record) in batch.completed.items():
        steps_by_run[link_record.placement.run].append(step_id)
    return steps_by_run


def _to_run_command(event: Event) -> RunCommand | None:
    if not event.run:
        return None
    if stop := Stopped.from_event(event):
        return RunCommand(event.run, "stop", event.time, stop.note)
    if resolution := Resolved.from_event(event):
        return RunCommand(event.run, "resume" if resolution.resume else "resolve", event.time)
    return None


def _get_instance_id(home: Home) -> str:
    """Return this home's lasting id. It includes the host and the path, because a home may have been copied."""
    try:
        if not home.instance_file.exists():
            with atomic_write(home.instance_file, 0o600) as file:
                file.write(new_id().encode())
        return hash_strings(home.instance_file.read_text("latin-1"), platform.node(), str(home.path)).hex()
    except (PlayheadError, OSError):
        return new_id()
