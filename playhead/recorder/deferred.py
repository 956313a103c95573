"""On a shared store, hold back the calls whose parent step may still be in another instance's journal.

A step's run is chosen only once, so placing a turn too early would split its conversation permanently.

- A call that continues an unknown turn is stored when that turn arrives. Otherwise it is stored after 4 s, provided
  that the other recorders have caught up with it.
- A call that starts a conversation, or that comes from a tool, is stored after 2 s on the same condition. If no other
  recorder is active, it is stored at once.

A fixed delay would not be enough, because another recorder may lag by any amount.
A call waits only for responses that came before it, so two calls cannot wait for each other. Other calls are stored
meanwhile, since holding up the whole journal would make two instances take turns at every call. The batch is
acknowledged when no deferred call is left.
"""

import time
from typing import NamedTuple

from playhead.analysis.linking.missing_parents import MissingParent
from playhead.journal.entries import AttemptEntry, EndEntry, Entry, EventEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import WriterPosition
from playhead.recorder.batch_builder import BatchBuilder
from playhead.recorder.peers import ANY_RESPONSE, Peers

_MIN_TURN_WAIT_SECONDS = 4.0  # an instance that has just started relays calls before its peers know of it
_MIN_ORIGIN_WAIT_SECONDS = 2.0  # the call that led to this call may itself be deferred


class _DeferredEntry(NamedTuple):
    """A journal entry that is held back, with its writer and its time in microseconds."""

    writer: WriterPosition
    entry: Entry | None
    written_at: int


class DeferredCalls:
    """The entries of one batch that wait for other recorders. Its length is the number of those entries."""

    def __init__(self, builder: BatchBuilder, peers: Peers) -> None:
        self.held_responses: dict[str, int] = {}
        """The time of the earliest deferred response, by the key of its request and under `ANY_RESPONSE`."""
        self._builder = builder
        self._peers = peers
        self._entries: list[_DeferredEntry] = []
        self._request_keys: dict[str, bytes | None] = {}  # by call id: the digest of the request's last message
        self._labelled_runs: set[str | None] = set()
        self._started = time.monotonic()

    def __len__(self) -> int:
        return len(self._entries)

    def defer(self, writer: WriterPosition, entry: Entry | None, written_at: int) -> bool:
        """Hold an entry back if it has to wait, and return whether it was held. None means that the writer has died."""
        match entry:
            case ResponseEntry():
                must_wait = entry.id in self._request_keys
                self._note_held_response(entry.id, written_at)
            case AttemptEntry() | EndEntry():
                must_wait = entry.id in self._request_keys
            case EventEntry() if entry.event.run:
                must_wait = entry.event.run in self._labelled_runs
            case None:
                must_wait = any(deferred.writer is writer for deferred in self._entries)
            case _:
                must_wait = self._defer_for_parent(writer, entry, written_at)
        if must_wait:
            self._entries.append(_DeferredEntry(writer, entry, written_at))
        return must_wait

    def reconsider(self) -> None:
        """Pass the entries that no longer have to wait to the batch builder, in their original order."""
        entries = self._entries
        self._entries = []
        self._request_keys = {}
        self._labelled_runs = set()
        self.held_responses = {}
        for writer, entry, written_at in entries:
            if not self.defer(writer, entry, written_at):
                self._builder.add(writer, entry)

    def _defer_for_parent(self, writer: WriterPosition, entry: Entry, written_at: int) -> bool:
        missing = self._builder.find_missing_parent(writer, entry)
        if missing is None or not self._should_wait(missing, written_at):
            return False
        if isinstance(entry, RequestEntry):  # the call's later entries and its run's events must wait behind it
            self._request_keys[entry.exchange.id] = missing.last_input
            self._labelled_runs.add(entry.exchange.labels.run)
        return True

    def _note_held_response(self, call_id: str, written_at: int) -> None:
        request_key = self._request_keys.get(call_id)
        if request_key is not None:
            self.held_responses.setdefault(request_key.hex(), written_at)
            self.held_responses.setdefault(ANY_RESPONSE, written_at)

    def _should_wait(self, missing: MissingParent, written_at: int) -> bool:
        age_seconds = abs(time.time() - written_at / 10**6)
        if missing.kind == "origin":
            if not self._peers.any_active:
                return False
            return age_seconds < _MIN_ORIGIN_WAIT_SECONDS or self._peers.may_hold(None, written_at, self._started)

        if missing.kind == "turn" and age_seconds < _MIN_TURN_WAIT_SECONDS:
            return True
        parent_key = ANY_RESPONSE if missing.parent_input is None else missing.parent_input.hex()
        return parent_key in self.held_responses or self._peers.may_hold(parent_key, written_at, self._started)
