"""On a shared store, holds back the calls whose parent may be in another instance's journal.

A step's run is chosen once, so a turn that was placed too early would split its conversation for good. Other calls
pass those that wait, and the batch is acknowledged when none is left. A call waits only for replies that came before
it, so no two can wait for each other.

Turns entries of the journal into rows, from what is known of the calls and runs before them.

What the recorder remembers so as not to ask the store, or write to it, again. All of it is bounded.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.linking.index import REMEMBERED_STEPS
from playhead.analysis.linking.linker import MissingParent
from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.steps import CompletedCall, StepReader, step_version
from playhead.formats.pieces import BodySplitter, SplitBody, cut
from playhead.formats.recording import with_request_body
from playhead.journal.entries import (
    AttemptEntry,
    EndEntry,
    Entry,
    EventEntry,
    ImportEntry,
    ReindexEntry,
    RequestEntry,
    ResponseEntry,
    interruption,
    with_attempt,
    with_reply,
)
from playhead.journal.folder import WriterPosition
from playhead.journal.reader import JournalReader
from playhead.recorder.observers import FinishedCall, StoredBatch
from playhead.recorder.peers import ANY, Peers, Position
from playhead.recorder.reindex import read_again
from playhead.schemas.errors import NotFoundError
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Started, Stopped
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.readings import Reading, get_exchange_id
from playhead.schemas.runs import Placement, Step
from playhead.schemas.settings import Config
from playhead.store import read as reading
from playhead.store.database import ClickHouse, Database
from playhead.store.peers import PeerEvent
from playhead.store.search import TermCache, texts_of
from playhead.store.write import Batch, Layout, StoredRun, StoredStep, day_of

_MOST_HELD = 150_000  # steps, findings and events
_RUN_OVERHEAD = 15  # an empty tally weighs about as much as so many steps
_MOST_RUN_DAYS = 2000
_MOST_VERSIONS = 5000


class WriteCache:
    """Forgetting something only means that it is written again, and the table drops the copy."""

    def __init__(self) -> None:
        self.terms = TermCache()
        self._pieces: LRUCache[tuple[str, date], set[bytes]] = LRUCache(_MOST_RUN_DAYS)
        self._versions: LRUCache[tuple[str, date], bool] = LRUCache(_MOST_VERSIONS)

    def pieces(self, run: str, day: date) -> set[bytes]:
        return self._pieces.setdefault((run, day), set())

    def is_new_version(self, version: str, day: date) -> bool:
        known = self._versions.get((version, day), False)
        self._versions[version, day] = True
        return not known


class AnalyzerCache:
    """Those of the runs that changed lately. One that was forgotten is made again from the store, once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tallies: LRUCache[str, RunAnalyzer] = LRUCache(_MOST_HELD, _weight)

    def updated(self, readings: Sequence[Reading], events: Sequence[Event], also: Collection[str]) -> list[StoredRun]:
        """The runs of these steps and events, and those in `also`. Give all of a run's that are not stored yet."""
        new = _by_run(readings, events)
        tallies = {run: self._tallies.get(run) for run in (*also, *new)}
        missing = [
            run
            for run, tally in tallies.items()
            if tally is None or tally.is_outdated_by(new[run][0].values(), new[run][1])
        ]
        stored = _by_run(reading.readings_of(self._database, missing), reading.events_of(self._database, missing))
        runs = []
        for run, known in (tallies | dict.fromkeys(missing)).items():
            tally = RunAnalyzer(run) if known is None else known
            tally.add((stored[run][0] | new[run][0]).values(), stored[run][1] + new[run][1])
            if len(tally):  # or it has just been deleted
                self._tallies[run] = tally
                runs.append(StoredRun(tally.summary(), tally.tools.counts))
        return runs

    def forget(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._tallies.pop(run, None)


def _weight(tally: RunAnalyzer) -> int:
    """Capped, so that a very long run is kept all the same."""
    return min(len(tally) + _RUN_OVERHEAD, _MOST_HELD // 10)


def _by_run(
    readings: Iterable[Reading], events: Iterable[Event]
) -> defaultdict[str, tuple[dict[str, Reading], list[Event]]]:
    runs: defaultdict[str, tuple[dict[str, Reading], list[Event]]] = defaultdict(lambda: ({}, []))
    for one in readings:
        runs[one.step.run][0][one.step.id] = one
    for event in events:
        if event.run:
            runs[event.run][1].append(event)
    return runs


_LONGEST_KEPT_RPC = 2**16


@dataclass
class _OpenCall:
    exchange: Exchange  # without its request's body
    layout: Layout
    opening: PendingRequest
    rpc: bytes  # that body, if it is a short one of MCP
    reading: Reading | None = None


class BatchBuilder:
    """It is of no use after an error."""

    def __init__(self, tail: JournalReader, database: ClickHouse, config: Config, peers: Peers) -> None:
        self.reread: ReindexEntry | None = None  # it ends a batch
        self.opened: str | None = None  # the call that the latest entry began
        self._database = database
        self._tail = tail
        self._peers = peers
        self._reader = StepReader(config, self._recall)
        self._runs = AnalyzerCache(database)
        self._written = WriteCache()
        self._cutter = BodySplitter()
        self._importing: tuple[str, dict[str, Step]] | None = None  # a run, and its steps so far
        self._calls: dict[str, _OpenCall] = {}
        self._gone: set[str] = set()  # calls in flight whose run was deleted
        self._batch = Batch(self._written.terms)
        self._lively: set[str | None] = set()  # the runs of this batch that no import brought
        self._orders: list[PeerEvent] = []
        self._stored = StoredBatch(database, self._reader.requests.prompt_of)
        self._has_resumed = False

    @property
    def new_bytes(self) -> int:
        """Of the requests that are taken and not yet written, without what they repeat."""
        return self._batch.size

    def hear(self) -> bool:
        """Takes in what other recorders have stored. Returns whether there was any."""
        heard = self._peers.listen()
        if heard.steps and self._has_resumed:
            for began, ending in reading.endings_of(self._database, heard.steps):
                self._reader.endings.remember(ending, began)
        self._runs.forget(heard.runs)
        self._batch.touched |= heard.contested
        return bool(heard.runs)

    def lack_of(self, progress: WriterPosition, entry: Entry | None) -> MissingParent | None:
        """Whether its place may depend on a step that another recorder has yet to store."""
        self._resume()
        if isinstance(entry, EventEntry):
            event = entry.event
            return (
                MissingParent("turn")
                if not event.run and _step_of(event) and not self._with_its_run(event).run
                else None
            )
        if not isinstance(entry, RequestEntry) or entry.exchange.id in self._tail.stored.placed:
            return None
        if entry.exchange.labels.run in progress.processes:  # all of it passes through one private proxy
            return None
        return self._reader.requests.lack_of(entry.exchange, cut(entry.exchange.request.body))

    def take(self, progress: WriterPosition, entry: Entry | None) -> None:
        self._resume()
        self.opened = entry.exchange.id if isinstance(entry, RequestEntry) else None
        self._take(progress, entry)

    def write(self, position: Position) -> None:
        """All that was taken."""
        batch, self._batch = self._batch, Batch(self._written.terms)
        if not (batch.steps or batch.events or batch.touched):
            return
        self._tail.remember({id: stored.step.placement for id, stored in batch.steps.items()})
        runs = self._runs.updated(batch.readings, batch.events, batch.touched)
        version, orders, self._orders = self._peers.next_version(), self._orders, []
        batch.write(self._database, runs, version, lambda: self._peers.tell(version, position, batch, orders))
        self._stored.steps.update(batch.steps)
        self._stored.runs.update({run.summary.id: run.summary for run in runs if run.summary.id in self._lively})
        self._lively.clear()

    def finish(self, position: Position) -> StoredBatch:
        """Ends a batch, and returns what it has stored."""
        if reread := self.reread:
            again, runs = read_again(self._database, reread, self._calls.keys())
            self._runs.forget(reread.runs)
            version, told = self._peers.next_version(), [PeerEvent("changed", run) for run in reread.runs]
            again.write(self._database, runs, version, lambda: self._peers.tell(version, position, Batch(), told))
            self.reread = None
        stored, self._stored = self._stored, StoredBatch(self._database, self._reader.requests.prompt_of)
        return stored

    def _recall(self, run: str, step: str) -> tuple[Exchange, SplitBody] | None:
        return reading.get_recording(self._database, run, step, verify=False).call(step)

    def _resume(self) -> None:
        """Put off until there is something to store, so that a command that only reads does not pay for it."""
        if self._has_resumed:
            return
        self._has_resumed = True
        self._peers.pass_version(reading.latest_version(self._database))
        for ending in reading.latest_endings(self._database, REMEMBERED_STEPS):
            self._reader.endings.remember(ending)
        for progress in self._tail.stored.writers.values():
            for id in progress.calls:
                with contextlib.suppress(NotFoundError):
                    step = reading.stored_step(self._database, id)
                    for exchange in reading.get_recording(self._database, step.run, id, verify=False).exchanges():
                        call = self._calls[id] = self._open(exchange, placement=step.placement)
                        call.reading = self._reader.read(call.opening, call.exchange)[0]
            self._gone |= progress.calls - self._calls.keys()

    def _take(self, progress: WriterPosition, entry: Entry | None) -> None:
        match entry:
            case RequestEntry(exchange):
                progress.calls.add(exchange.id)
                self._store(begun := self._calls.setdefault(exchange.id, self._open(exchange)))
                self._stored.starts.add((begun.opening.placement.run, exchange.started_at))
            case AttemptEntry():
                if call := self._calls.get(entry.id):
                    call.exchange = with_attempt(call.exchange, entry)
                    self._store(call)
            case ResponseEntry():
                if call := self._calls.get(entry.id):
                    call.exchange = with_reply(call.exchange, entry)
                    self._store(call)
                elif entry.id not in self._gone:  # its request was damaged, or set aside
                    self._tail.set_aside_latest()
                if entry.final:
                    self._take(progress, EndEntry(entry.id))
            case EndEntry():
                progress.calls.discard(entry.id)
                self._gone.discard(entry.id)
                call = self._calls.pop(entry.id, None)
                if call and call.reading and not call.reading.facts.is_pending:
                    self._stored.calls.append(FinishedCall(with_request_body(call.exchange, call.rpc), call.reading))
            case EventEntry(event):
                self._batch.events.append(placed := self._with_its_run(event))
                if not entry.is_imported:
                    self._lively.add(placed.run)
                    self._stored.events.append(placed)
                    if placed.run and placed.kind in (Stopped.KIND, Resolved.KIND):
                        self._orders.append(PeerEvent("order", placed.run, [placed.id]))
                if event.run and event.kind == Started.KIND:
                    progress.processes.add(event.run)
                elif event.run and event.kind == Exited.KIND:
                    progress.processes.discard(event.run)
            case ImportEntry():
                self._import(entry)
            case ReindexEntry():
                self.reread = entry
            case None:
                self._end_what_was_left(progress)

    def _with_its_run(self, event: Event) -> Event:
        """A gate or a handoff in an agent that uses no label names a step."""
        if event.run or not (id := _step_of(event)):
            return event
        if call := self._calls.get(id):
            return replace(event, run=call.opening.placement.run)
        if ending := self._reader.endings.get(id):
            return replace(event, run=ending.placement.run)
        with contextlib.suppress(NotFoundError):
            return replace(event, run=reading.stored_step(self._database, id).run)
        return event

    def _open(self, exchange: Exchange, run: str | None = None, placement: Placement | None = None) -> _OpenCall:
        body, digest = self._cutter.cut(exchange.request.body)
        opening, prompt = self._reader.open(exchange, body, run, placement or self._tail.stored.placed.get(exchange.id))
        run, day = opening.placement.run, day_of(exchange)
        written = self._written.pieces(run, day)
        pieces = dict(zip(body.hashes, body.pieces, strict=True))
        for hash in pieces.keys() - written:
            texts = [text for item in prompt.by_piece.get(hash, ()) for text in texts_of(item)]
            self._batch.add_piece(run, day, hash, pieces[hash], texts)
            written.add(hash)
        whole = exchange.request.body
        rpc = whole if opening.asked and opening.asked.rpc and len(whole) <= _LONGEST_KEPT_RPC else b""
        return _OpenCall(with_request_body(exchange, b""), Layout(body.gaps, body.hashes, digest), opening, rpc)

    def _store(self, call: _OpenCall) -> None:
        stored = StoredStep(call.exchange, call.layout, *self._reader.read(call.opening, call.exchange))
        self._batch.steps[call.exchange.id], call.reading = stored, stored.reading
        self._batch.add_long_result(stored.reading, call.exchange)
        self._add_version(stored.step, call.opening, call.exchange)
        for earlier in self._reader.completed:
            self._complete(earlier, is_imported=bool(self._importing and self._importing[0] == stored.step.run))
        if self._importing and self._importing[0] == stored.step.run:
            self._importing[1][call.exchange.id] = stored.step
        else:
            self._lively.add(stored.step.run)

    def _complete(self, call: CompletedCall, is_imported: bool) -> None:
        self._batch.complete(call.reading, call.ending)
        self._add_version(call.reading.step, call.opening, call.exchange)
        if still_open := self._calls.get(call.exchange.id):
            still_open.reading = call.reading
        elif call.was_pending and not (call.reading.facts.is_pending or is_imported):
            self._stored.calls.append(FinishedCall(call.exchange, call.reading))

    def _add_version(self, step: Step, opening: PendingRequest, exchange: Exchange) -> None:
        if step.version and self._written.is_new_version(step.version, day := day_of(exchange)):
            self._batch.add_version(day, step.version, step_version(opening, exchange))

    def _import(self, entry: ImportEntry) -> None:
        exchange = entry.exchange
        if not self._importing or self._importing[0] != entry.run:
            self._importing = (
                entry.run,
                {one.step.id: one.step for one in reading.readings_of(self._database, [entry.run])},
            )
        stored = self._batch.steps.get(exchange.id)
        known = stored.step if stored else self._importing[1].get(exchange.id)
        # What is stored stays, unless the tape has the reply that the store never got.
        if known and (known.status or not exchange.response):
            self._batch.touched.add(entry.run)  # a crash may have come between the step and its run's summary
            return
        if exchange.in_flight:
            exchange = with_reply(exchange, interruption(exchange.id))
        self._store(self._open(exchange, entry.run, known.placement if known else None))

    def _end_what_was_left(self, progress: WriterPosition) -> None:
        for id in sorted(progress.calls):
            call = self._calls.get(id)
            self._take(progress, interruption(id) if call and call.exchange.in_flight else EndEntry(id))
        # An imported tape may be of a command that is still running here.
        elsewhere = [other.processes for other in self._tail.progress.values() if other is not progress]
        for run in sorted(progress.processes.difference(*elsewhere)):
            readings = [one for one in self._batch.readings if one.step.run == run]
            events = [event for event in self._batch.events if event.run == run]
            for stored in self._runs.updated(readings, events, {run}):
                if stored.summary.status == "running":
                    self._batch.events.append(Exited(None).as_event(run, stored.summary.ended_at))
        progress.processes.clear()
        self._importing = None


def _step_of(event: Event) -> str:
    said = Checked.of(event) or HandedOff.of(event)
    return get_exchange_id(said.step or "") if said else ""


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
