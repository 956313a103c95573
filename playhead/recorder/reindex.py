"""Derives steps and findings again from stored exchanges. Each step keeps its run and its links."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from playhead.analysis.judging.tally import Tally
from playhead.analysis.reading.steps import StepReader, setup_in
from playhead.journal.entries import Reread
from playhead.schemas.config import Config, Rules
from playhead.schemas.readings import Reading
from playhead.store import reading
from playhead.store.batch import Batch, StoredRun, day_of
from playhead.store.database import Database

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


def read_again(database: Database, order: Reread, in_flight: Collection[str]) -> tuple[Batch, list[StoredRun]]:
    recordings = reading.get_recordings(database, order.runs, verify=False)
    stored = {(one.step.run, one.step.id): one for one in reading.readings_of(database, order.runs)}
    versions = reading.row_versions(database, order.runs)
    reader = StepReader(Config(prices=order.prices), lambda run, step: recordings[run].call(step))
    batch, runs = Batch(), []
    for run, recording in recordings.items():
        readings: list[Reading] = []
        for exchange, body in recording.calls():
            if not (old := stored.get((run, exchange.id))):
                continue  # a crash came between the two tables, and the journal still has it
            rules = (order.rules or Rules()).over(exchange.rules or Rules())
            exchange = replace(exchange, rules=rules)
            opening, _ = reader.open(exchange, body, run, old.step.placement)
            new, ending = reader.read(opening, exchange)
            if exchange.id in in_flight:
                new = old
            else:
                if old.step.cost_usd is not None:  # prices change, and what a call cost does not
                    new = replace(new, step=replace(new.step, cost_usd=old.step.cost_usd, hints=old.step.hints))
                batch.read_again(new, ending, versions[run, exchange.id])
            if new.step.version:
                batch.add_version(day_of(exchange), new.step.version, setup_in(opening, exchange))
            readings.append(new)
        tally = Tally(run)
        tally.add(readings, recording.events)
        runs += [StoredRun(tally.summary(), tally.tools.counts)] * bool(readings or recording.events)
    return batch, runs
