"""Derives steps and findings again from stored exchanges. Each step keeps its run and its links."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.reading.steps import StepReader, step_version
from playhead.journal.entries import ReindexEntry
from playhead.schemas.readings import Reading
from playhead.schemas.settings import Config, Rules
from playhead.store import read as reading
from playhead.store.database import Database
from playhead.store.search import decoded_texts_of, texts_of
from playhead.store.write import Batch, StoredRun, day_of

_STEPS_AT_ONCE = 1000  # live calls wait in the journal meanwhile


def in_portions(database: Database, runs: Collection[str] | None) -> Iterator[list[str]]:
    """These runs, or all, newest first."""
    rows = database.query("SELECT id, JSONExtractUInt(summary, 'step_count') FROM runs FINAL ORDER BY ts DESC")
    portion: list[str] = []
    size = 0
    for id, steps in rows:
        if runs is None or id.decode() in runs:
            portion.append(id.decode())
            size += steps
        if size >= _STEPS_AT_ONCE or len(portion) == reading.IDS_PER_QUERY:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


def verdicts(database: Database) -> dict[bytes, bytes]:
    """Each run's status and cause, to count what changed."""
    return {row[0]: row[1] for row in database.query("SELECT id, concat(toString(status), cause) FROM runs FINAL")}


def read_again(database: Database, order: ReindexEntry, in_flight: Collection[str]) -> tuple[Batch, list[StoredRun]]:
    recordings = reading.get_recordings(database, order.runs, verify=False)
    stored = {(one.step.run, one.step.id): one for one in reading.readings_of(database, order.runs)}
    versions = reading.row_versions(database, order.runs)
    reader = StepReader(Config(prices=order.prices), lambda run, step: recordings[run].call(step))
    batch, runs = Batch(), []
    for run, recording in recordings.items():
        read: dict[str, tuple[Reading, LinkRecord | None]] = {}
        searchable: set[bytes] = set()
        for event in recording.events:
            batch.add_words_of(event)
        for exchange, body in recording.calls():
            if not (old := stored.get((run, exchange.id))):
                continue  # a crash came between the two tables, and the journal still has it
            rules = (order.rules or Rules()).over(exchange.rules or Rules())
            exchange = replace(exchange, rules=rules)
            opening, prompt = reader.open(exchange, body, run, old.step.placement)
            read[exchange.id] = reader.read(opening, exchange)
            for hash in prompt.by_piece.keys() - searchable:
                searchable.add(hash)
                texts = decoded_texts_of if opening.api else texts_of  # a model call's plain texts are stored
                batch.add_words(run, day_of(exchange), (text for item in prompt.by_piece[hash] for text in texts(item)))
            batch.add_long_result(read[exchange.id][0], exchange)
            if version := read[exchange.id][0].step.version:
                batch.add_version(day_of(exchange), version, step_version(opening, exchange))
            read |= {call.exchange.id: (call.reading, call.ending) for call in reader.completed}
        readings: list[Reading] = []
        for id, (new, ending) in read.items():
            if id in in_flight:
                readings.append(stored[run, id])
            else:
                readings.append(_with_its_old_cost(new, stored[run, id]))
                batch.read_again(readings[-1], ending, versions[run, id])
        tally = RunAnalyzer(run)
        tally.add(readings, recording.events)
        if readings or recording.events:
            runs.append(StoredRun(tally.summary(), tally.tools.counts))
    return batch, runs


def _with_its_old_cost(new: Reading, old: Reading) -> Reading:
    """Prices change, and what a call cost does not. It is priced again only if its reply was misread before."""
    was_misread = old.step.usage != new.step.usage or (new.facts.has_special_rates and not old.facts.has_special_rates)
    if old.step.cost_usd is None or was_misread:
        return new
    step = replace(new.step, cost_usd=old.step.cost_usd, cost_at_least_usd=None, hints=old.step.hints)
    return Reading(step, replace(new.facts, has_special_rates=old.facts.has_special_rates))
