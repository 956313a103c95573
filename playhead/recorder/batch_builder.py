"""Turn journal entries into batches of rows: read each call, link it to its run, and update the run's summary."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.linking.index import REMEMBERED_STEPS
from playhead.analysis.linking.missing_parents import MissingParent
from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.steps import CompletedCall, StepReader, step_version
from playhead.formats.pieces import BodySplitter, SplitBody, split_body
from playhead.formats.recording import with_request_body
from playhead.journal.entries import (
    AssembledCall,
    AttemptEntry,
    EndEntry,
    Entry,
    EventEntry,
    ExchangeAssembler,
    ImportEntry,
    ReindexEntry,
    RequestEntry,
    ResponseEntry,
    SpanEntry,
    interruption,
    mark_interrupted,
)
from playhead.journal.folder import WriterPosition
from playhead.journal.reader import JournalReader
from playhead.recorder.analyzers import AnalyzerCache
from playhead.recorder.causes import CauseUpdater
from playhead.recorder.late_events import LateEvents
from playhead.recorder.observers import FinishedCall, StoredBatch
from playhead.recorder.peers import Peers, Position
from playhead.recorder.reindex import reindex_runs
from playhead.recorder.traces import TraceRecorder
from playhead.schemas.audit import Audited, read_audit_entry
from playhead.schemas.errors import NotFoundError
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Scored, Started, Stopped
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.projects import project_of
from playhead.schemas.readings import Reading, get_exchange_id
from playhead.schemas.settings import Config
from playhead.schemas.spending import SpendingRecord
from playhead.schemas.steps import Placement, Step
from playhead.store import read
from playhead.store.database import ClickHouse
from playhead.store.peers import PeerEvent
from playhead.store.search import extract_texts
from playhead.store.write import Batch, RequestLayout, StoredStep, WriteCache, utc_day

_MAX_KEPT_MCP_BYTES = 2**16


@dataclass
class _CallContext:
    """What the builder keeps about a call in place of its request's body."""

    layout: RequestLayout
    request: PendingRequest
    mcp_body: bytes
    """The request's body if it is a short MCP message, which telemetry reads. Otherwise empty."""
    reading: Reading | None = None


_Call = AssembledCall[_CallContext]


@dataclass
class _Import:
    """The run that is being imported, and the steps that it has so far."""

    run: str
    steps: dict[str, Step]


class BatchBuilder:
    """Collects journal entries into a batch and writes it to the store.

    It remembers the calls in flight and the recent runs from one batch to the next. After any of its methods has
    raised, that state may be wrong, so create a new builder.
    """

    def __init__(
        self, journal: JournalReader, database: ClickHouse, config: Config, peers: Peers, causes: CauseUpdater
    ) -> None:
        self.latest_request_id: str | None = None
        """The id of the call that the latest entry began, if that entry was a request."""
        self._journal = journal
        self._database = database
        self._peers = peers
        self._step_reader = StepReader(config, self._load_call)
        self._splitter = BodySplitter()
        self._analyzers = AnalyzerCache(database)
        self._causes = causes
        self._write_cache = WriteCache()
        self._calls = ExchangeAssembler[_CallContext]()
        self._deleted_call_ids: set[str] = set()  # calls in flight whose run has been deleted
        self._import: _Import | None = None
        self._is_restored = False
        self._traces = TraceRecorder(database, self, self._step_reader.index)

        # What has been collected for the current batch
        self._batch = Batch(self._write_cache)
        self._live_runs: set[str | None] = set()  # the runs that changed other than by an import
        self._orders: list[PeerEvent] = []  # stops and resolutions, for the other recorders
        self._late_events = LateEvents(database)
        self._reindex_request: ReindexEntry | None = None
        self._stored = StoredBatch(database, self._step_reader.requests.load_prompt)

    @property
    def new_bytes(self) -> int:
        """The size of the requests that are waiting to be written, without the pieces that they repeat."""
        return self._batch.size

    def add(self, writer: WriterPosition, entry: Entry | None) -> None:
        """Add a journal entry to the batch. An `entry` of None means that `writer` has died."""
        self._restore_state()
        self.latest_request_id = None
        match entry:
            case RequestEntry():
                self.latest_request_id = entry.exchange.id
                self._begin_call(writer, entry.exchange)
            case AttemptEntry():
                if call := self._calls.apply(entry):
                    self._add_step(call)
            case ResponseEntry():
                self._add_response(writer, entry)
            case EndEntry():
                self._end_call(writer, entry.id, self._calls.apply(entry))
            case EventEntry():
                self._add_event(writer, entry)
            case ImportEntry():
                self._import_call(entry)
            case SpanEntry():
                self._traces.add_span(entry)
            case ReindexEntry():
                self._reindex_request = entry
            case None:
                self._close_dead_writer(writer)

    def write(self, position: Position) -> None:
        """Write everything that has been added, and tell other recorders about it and about this position."""
        self.flush(position)
        self._traces.store(position)

    def flush(self, position: Position) -> None:
        """Write the rows of the current batch, and start another."""
        batch = self._batch
        self._batch = Batch(self._write_cache)
        self._late_events.drop_orphans(batch)
        if not (batch.steps or batch.events or batch.stale_runs or batch.audit_entries or batch.spending):
            return
        orders = self._orders
        self._orders = []

        self._journal.save_placements({step_id: stored.step.placement for step_id, stored in batch.steps.items()})
        runs = self._analyzers.update(batch.readings, batch.events, batch.stale_runs)
        version = self._peers.next_version()
        batch.write(self._database, runs, version, lambda: self._peers.publish_batch(version, position, batch, orders))
        self._causes.on_write([run.summary for run in runs], batch.events)

        self._stored.step_ids.update(batch.steps)
        self._stored.runs.update({run.summary.id: run.summary for run in runs if run.summary.id in self._live_runs})
        self._live_runs.clear()

    def finish(self, position: Position) -> StoredBatch:
        """End the batch, after its last `write`, and return what was stored.

        A requested reindex happens now, and the causes of failed runs are brought up to date.
        """
        if self._reindex_request:
            self._reindex(self._reindex_request, position)
            self._reindex_request = None
        self._causes.update()
        stored = self._stored
        stored.remove_judges()
        self._stored = StoredBatch(self._database, self._step_reader.requests.load_prompt)
        return stored

    def sync_with_peers(self) -> bool:
        """Learn what other recorders have stored since the last call. Returns whether any run has changed."""
        updates = self._peers.poll()
        if updates.steps and self._is_restored:
            for started_at, link_record in read.get_link_records(self._database, updates.steps):
                self._step_reader.index.remember(link_record, started_at)
        self._analyzers.forget(updates.runs)
        self._batch.stale_runs |= updates.contested_runs
        return bool(updates.runs)

    def find_missing_parent(self, writer: WriterPosition, entry: Entry) -> MissingParent | None:
        """Return how this entry's run may depend on a step that is not known yet, or None if it does not."""
        self._restore_state()
        if isinstance(entry, EventEntry):
            if _get_named_call_id(entry.event) and not self._assign_run(entry).run:
                return MissingParent("turn")
            return None
        if not isinstance(entry, RequestEntry):
            return None
        exchange = entry.exchange
        if exchange.id in self._journal.checkpoint.placed:  # its run was chosen before a crash
            return None
        if exchange.labels.run in writer.processes:  # the whole run passes through this writer's private proxy
            return None
        return self._step_reader.requests.missing_parent(exchange, split_body(exchange.request.body))

    # Calls

    def _begin_call(self, writer: WriterPosition, exchange: Exchange) -> None:
        writer.calls.add(exchange.id)
        call = self._calls.open(*self._read_request(exchange))
        self._add_step(call)
        self._stored.call_starts.add((call.context.request.placement.run, exchange.started_at))

    def _add_response(self, writer: WriterPosition, entry: ResponseEntry) -> None:
        call = self._calls.apply(entry)
        if call:
            self._add_step(call)
        elif entry.id not in self._deleted_call_ids:  # its request was damaged or set aside
            self._journal.set_aside_latest()
        if entry.final:
            self._end_call(writer, entry.id, call)

    def _end_call(self, writer: WriterPosition, call_id: str, call: _Call | None) -> None:
        writer.calls.discard(call_id)
        self._deleted_call_ids.discard(call_id)
        if call is None:
            return
        reading = call.context.reading
        if reading and not reading.facts.is_pending:  # a pending call is reported when its result arrives
            finished = FinishedCall(with_request_body(call.exchange, call.context.mcp_body), reading)
            self._stored.calls.append(finished)
            self._traces.add_proxied_call(finished)

    def _read_request(
        self, exchange: Exchange, run: str | None = None, placement: Placement | None = None
    ) -> tuple[Exchange, _CallContext]:
        """Place a request in its run, and add its new pieces to the batch.

        Returns the exchange without the request's body, and what is kept instead. Give `run` or the whole `placement`
        if it was chosen earlier.
        """
        body, body_digest = self._splitter.split(exchange.request.body)
        placement = placement or self._journal.checkpoint.placed.get(exchange.id)
        request, prompt = self._step_reader.open(exchange, body, run, placement)

        run = request.placement.run
        day = utc_day(exchange)
        pieces = dict(zip(body.hashes, body.pieces, strict=True))
        for piece_hash in self._write_cache.claim_pieces(run, day, pieces):
            texts = []
            for item in prompt.by_piece.get(piece_hash, ()):
                texts += extract_texts(item)
            self._batch.add_piece(run, day, piece_hash, pieces[piece_hash], texts)

        mcp_body = b""
        if request.wire_call and request.wire_call.rpc and len(exchange.request.body) <= _MAX_KEPT_MCP_BYTES:
            mcp_body = exchange.request.body
        layout = RequestLayout(body.gaps, body.hashes, body_digest)
        return with_request_body(exchange, b""), _CallContext(layout, request, mcp_body)

    def _add_step(self, call: _Call) -> None:
        """Read a call as far as it has got, and put its step in the batch."""
        exchange = call.exchange
        context = call.context
        reading, link_record = self._step_reader.read(context.request, exchange)
        context.reading = reading
        self._batch.steps[exchange.id] = StoredStep(exchange, context.layout, reading, link_record)
        self._batch.add_long_result(reading, exchange)
        self._add_version(reading.step, context.request, exchange)

        if self._import and self._import.run == reading.step.run:
            self._import.steps[exchange.id] = reading.step
            is_imported = True
        else:
            self._live_runs.add(reading.step.run)
            is_imported = False
        for earlier_call in self._step_reader.completed:
            self._complete_earlier_call(earlier_call, is_imported)

    def _complete_earlier_call(self, call: CompletedCall, is_imported: bool) -> None:
        """Update the step of a call whose late result has just arrived."""
        self._batch.complete_step(call.reading, call.record)
        self._add_version(call.reading.step, call.request, call.exchange)
        if open_call := self._calls.get(call.exchange.id):
            open_call.context.reading = call.reading
        elif call.was_pending and not call.reading.facts.is_pending and not is_imported:
            self._stored.calls.append(FinishedCall(call.exchange, call.reading))

    def _add_version(self, step: Step, request: PendingRequest, exchange: Exchange) -> None:
        day = utc_day(exchange)
        if step.version and self._write_cache.claim_version(step.version, day):
            self._batch.add_version(day, step.version, step_version(request, exchange))

    def _import_call(self, entry: ImportEntry) -> None:
        if not self._import or self._import.run != entry.run:
            readings = read.get_readings(self._database, [entry.run])
            self._import = _Import(entry.run, {reading.step.id: reading.step for reading in readings})

        exchange = entry.exchange
        existing = self._import.steps.get(exchange.id)
        if in_batch := self._batch.steps.get(exchange.id):
            existing = in_batch.step
        # A stored step stays as it is, unless the tape has a response that the store never got.
        if existing and (existing.status or not exchange.response):
            self._batch.stale_runs.add(entry.run)  # a crash may have come between the step and its run's summary
            return

        if exchange.in_flight:
            exchange = mark_interrupted(exchange)
        placement = existing.placement if existing else None
        self._add_step(AssembledCall(*self._read_request(exchange, entry.run, placement)))

    # What `TraceRecorder` needs

    def add_whole_call(self, exchange: Exchange, run: str, placement: Placement | None, is_new: bool) -> None:
        call = AssembledCall(*self._read_request(exchange, run, placement))
        self._add_step(call)
        if is_new and call.context.reading:
            self._stored.calls.append(FinishedCall(call.exchange, call.context.reading))

    def add_run_events(self, run: str, events: Iterable[Event]) -> None:
        self._batch.events += events
        self._batch.stale_runs.add(run)
        self._live_runs.add(run)

    def forget_runs(self, runs: Collection[str]) -> None:
        self._analyzers.forget(runs)
        self._write_cache.forget(runs)
        for run in runs:
            self._stored.runs.pop(run, None)

    def list_calls_in_flight(self) -> dict[str, str]:
        calls = filter(None, map(self._calls.get, self._calls.open_ids))
        return {call.exchange.id: call.context.request.placement.run for call in calls}

    # Events

    def _add_event(self, writer: WriterPosition, entry: EventEntry) -> None:
        event = self._assign_run(entry)
        is_from_tape = entry.is_imported and event.run  # A tape's events were caused on another server.
        if not is_from_tape and (audit_entry := read_audit_entry(event)):
            self._batch.audit_entries.append(audit_entry)
        if event.kind == Audited.KIND:
            return
        if not event.run and (spending := SpendingRecord.from_event(event)):
            self._batch.spending.append(spending)
            return

        self._batch.events.append(event)
        if not entry.is_imported:
            self._live_runs.add(event.run)
            self._stored.events.append(event)
            self._late_events.add(event)
        if not event.run:
            return
        if event.kind == Started.KIND:
            writer.processes.add(event.run)
        elif event.kind == Exited.KIND:
            writer.processes.discard(event.run)
        elif event.kind in (Stopped.KIND, Resolved.KIND) and not entry.is_imported:
            self._orders.append(PeerEvent("order", event.run, [event.id]))

    def _assign_run(self, entry: EventEntry) -> Event:
        """Give an event the run of the step that it names. Unlabelled agents name a step in gates and handoffs.

        Another project's step counts as unknown.
        """
        event = entry.event
        if event.run:
            return event
        if call_id := _get_named_call_id(event):
            run = self._find_run_of_call(call_id)
            if run and project_of(run) == entry.project:
                return replace(event, run=run)
        return event

    def _find_run_of_call(self, call_id: str) -> str | None:
        if call := self._calls.get(call_id):
            return call.context.request.placement.run
        if link_record := self._step_reader.index.get(call_id):
            return link_record.placement.run
        try:
            return read.get_stored_step(self._database, call_id).run
        except NotFoundError:
            return None

    # Restarts and dead writers

    def _restore_state(self) -> None:
        """Load the recent steps and the calls in flight from the store.

        Loading is delayed until the first journal entry, so that a command with nothing to store skips it.
        """
        if self._is_restored:
            return
        self._is_restored = True
        self._peers.note_version(read.get_latest_row_version(self._database))
        for link_record in read.get_latest_link_records(self._database, REMEMBERED_STEPS):
            self._step_reader.index.remember(link_record)
        for writer in self._journal.checkpoint.writers.values():
            for call_id in writer.calls:
                with contextlib.suppress(NotFoundError):
                    self._reopen_call(call_id)
                if not self._calls.get(call_id):
                    self._deleted_call_ids.add(call_id)

    def _reopen_call(self, call_id: str) -> None:
        step = read.get_stored_step(self._database, call_id)
        for exchange in read.get_recording(self._database, step.run, call_id, verify=False).exchanges():
            call = self._calls.open(*self._read_request(exchange, placement=step.placement))
            call.context.reading, _ = self._step_reader.read(call.context.request, call.exchange)

    def _close_dead_writer(self, writer: WriterPosition) -> None:
        """End the calls and the commands that a writer left unfinished when it died."""
        for call_id in sorted(writer.calls):
            call = self._calls.get(call_id)
            if call and call.exchange.in_flight:
                self.add(writer, interruption(call_id))
            else:
                self.add(writer, EndEntry(call_id))

        # An imported tape may come from a command that is still running under another writer.
        other_processes = [other.processes for other in self._journal.positions.values() if other is not writer]
        for run in sorted(writer.processes.difference(*other_processes)):
            self._end_orphaned_run(run)
        writer.processes.clear()
        self._import = None

    def _end_orphaned_run(self, run: str) -> None:
        """Record that a run's command ended with an unknown exit code, if the run would otherwise stay `running`."""
        readings = [reading for reading in self._batch.readings if reading.step.run == run]
        events = [event for event in self._batch.events if event.run == run]
        for stored in self._analyzers.update(readings, events, {run}):
            if stored.summary.status == "running":
                self._batch.events.append(Exited(code=None).as_event(run, stored.summary.ended_at))

    def _reindex(self, request: ReindexEntry, position: Position) -> None:
        batch, runs = reindex_runs(self._database, request, in_flight=set(self._calls.open_ids))
        self._analyzers.forget(request.runs)
        version = self._peers.next_version()
        changes = [PeerEvent("changed", run) for run in request.runs]
        batch.write(self._database, runs, version, lambda: self._peers.publish(version, position, changes))
        self._causes.on_write([run.summary for run in runs], events=())

    def _load_call(self, run: str, step_id: str) -> tuple[Exchange, SplitBody] | None:
        return read.get_recording(self._database, run, step_id, verify=False).call(step_id)


def _get_named_call_id(event: Event) -> str | None:
    """Return the id of the call that a gate, a handoff or a score is about, if it names one."""
    content = Checked.from_event(event) or HandedOff.from_event(event) or Scored.from_event(event)
    if content and content.step:
        return get_exchange_id(content.step)
    return None
