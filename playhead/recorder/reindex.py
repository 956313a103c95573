"""Derive steps and findings again from stored exchanges, for `playhead reindex`. Each step keeps its run and links."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.reading.steps import StepReader, step_version
from playhead.formats.recording import Recording
from playhead.journal.entries import ReindexEntry
from playhead.schemas.exchange import Exchange
from playhead.schemas.readings import Reading
from playhead.schemas.settings import Config, Rules
from playhead.store import read
from playhead.store.database import Database
from playhead.store.id_filters import IDS_PER_QUERY
from playhead.store.runs import get_step_counts
from playhead.store.search import extract_decoded_texts, extract_texts
from playhead.store.write import Batch, StoredRun, utc_day
from playhead.wire.neutral import Prompt

_STEPS_PER_GROUP = 1000  # live calls wait in the journal while a group is reindexed


def iter_run_groups(database: Database, runs: Collection[str] | None) -> Iterator[list[str]]:
    """Split these runs, or with None all runs, into groups that are small enough to load at once, newest first."""
    group: list[str] = []
    group_steps = 0
    for run, step_count in get_step_counts(database).items():
        if runs is not None and run not in runs:
            continue
        group.append(run)
        group_steps += step_count
        if group_steps >= _STEPS_PER_GROUP or len(group) == IDS_PER_QUERY:
            yield group
            group = []
            group_steps = 0
    if group:
        yield group


def reindex_runs(
    database: Database, request: ReindexEntry, in_flight: Collection[str]
) -> tuple[Batch, list[StoredRun]]:
    """Read the requested runs again, and return the rows and summaries to write. Calls in flight stay as they are."""
    reindexer = _Reindexer(database, request, in_flight)
    summaries = []
    for recording in reindexer.recordings.values():
        readings = reindexer.reindex_steps(recording)
        if readings or recording.events:
            analyzer = RunAnalyzer(recording.run)
            analyzer.add(readings, recording.events)
            summaries.append(StoredRun.from_analyzer(analyzer))
    return reindexer.batch, summaries


class _Reindexer:
    """Loads a group of runs, and collects their new rows in `batch`."""

    def __init__(self, database: Database, request: ReindexEntry, in_flight: Collection[str]) -> None:
        self.batch = Batch()
        self.recordings = read.get_recordings(database, request.runs, verify=False)
        readings = read.get_readings(database, request.runs)
        self._old_readings = {(reading.step.run, reading.step.id): reading for reading in readings}
        self._row_versions = read.get_row_versions(database, request.runs)
        self._in_flight = in_flight
        self._rules = request.rules or Rules()
        self._step_reader = StepReader(Config(prices=request.prices), lambda run, step: self.recordings[run].call(step))

    def reindex_steps(self, recording: Recording) -> list[Reading]:
        """Add one run's new rows to the batch, and return the readings that the run now has."""
        for event in recording.events:
            self.batch.add_event_texts(event)
        readings = []
        for step_id, (reading, link_record) in self._read_calls(recording).items():
            key = (recording.run, step_id)
            if step_id in self._in_flight:
                readings.append(self._old_readings[key])
                continue
            reading = _keep_old_cost(reading, self._old_readings[key])
            self.batch.add_reindexed_step(reading, link_record, self._row_versions[key])
            readings.append(reading)
        return readings

    def _read_calls(self, recording: Recording) -> dict[str, tuple[Reading, LinkRecord | None]]:
        run = recording.run
        results: dict[str, tuple[Reading, LinkRecord | None]] = {}
        indexed_pieces: set[bytes] = set()
        for exchange, body in recording.calls():
            old = self._old_readings.get((run, exchange.id))
            if old is None:  # a crash came between writing the exchange and its step, and the journal still has it
                continue
            exchange = replace(exchange, rules=self._rules.with_defaults(exchange.rules or Rules()))
            request, prompt = self._step_reader.open(exchange, body, run, old.step.placement)
            reading, link_record = self._step_reader.read(request, exchange)
            results[exchange.id] = reading, link_record
            for earlier in self._step_reader.completed:
                results[earlier.exchange.id] = earlier.reading, earlier.record

            new_pieces = prompt.by_piece.keys() - indexed_pieces
            indexed_pieces |= new_pieces
            self._index_pieces(run, exchange, prompt, new_pieces, is_model_call=bool(request.api))
            self.batch.add_long_result(reading, exchange)
            if reading.step.version:
                self.batch.add_version(utc_day(exchange), reading.step.version, step_version(request, exchange))
        return results

    def _index_pieces(
        self, run: str, exchange: Exchange, prompt: Prompt, piece_hashes: set[bytes], is_model_call: bool
    ) -> None:
        """Make searchable the text that an earlier release may not have indexed."""
        # Every release has indexed the plain texts of a model call.
        extract = extract_decoded_texts if is_model_call else extract_texts
        for piece_hash in piece_hashes:
            texts = []
            for item in prompt.by_piece[piece_hash]:
                texts += extract(item)
            self.batch.add_search_texts(run, utc_day(exchange), texts)


def _keep_old_cost(new: Reading, old: Reading) -> Reading:
    """Keep a call's stored cost, since prices change over time. Use the new cost only if the old cost was unknown or
    misread.
    """
    has_new_rates = new.facts.has_special_rates and not old.facts.has_special_rates
    if old.step.cost_usd is None or old.step.usage != new.step.usage or has_new_rates:
        return new
    step = replace(new.step, cost_usd=old.step.cost_usd, cost_at_least_usd=None, hints=old.step.hints)
    return Reading(step, replace(new.facts, has_special_rates=old.facts.has_special_rates))
