"""Deletes runs, and expires days. Afterwards a Recorder must start over, since it remembers what it has stored."""

import logging
import time
from datetime import UTC, datetime, timedelta

from playhead.config.home import Home
from playhead.journal.folder import DiskReserve
from playhead.recorder.batch_builder import AnalyzerCache
from playhead.recorder.cleanup import erase_set_aside, erase_traces, expire_set_aside
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.store import delete as erasing
from playhead.store import peers as news
from playhead.store import read as reading
from playhead.store.database import ClickHouse, microseconds
from playhead.store.write import Batch

log = logging.getLogger(__name__)


def delete_runs(home: Home, database: ClickHouse, runs: list[str]) -> bool:
    """Returns whether they are known to be off the store's disk."""
    if any(home.journal.glob("damaged/*")):
        steps = reading.about_runs(database, "SELECT id FROM steps WHERE %s", runs)
        erase_set_aside(home, runs, {id.decode() for (id,) in steps})
    erase_traces(home, set(runs))
    with DiskReserve(home).released():
        news.tell_of_deletion(database, runs)
        erasing.erase_runs(database, runs)
        news.tell_of_deletion(database, runs)  # again, for one that has read them back meanwhile
        return erasing.sweep(database)


def first_kept(keep_days: int) -> datetime:
    return datetime.combine(now().date() - timedelta(days=keep_days), datetime.min.time(), UTC)


def expire(home: Home, database: ClickHouse, keep_days: int | None) -> bool:
    """Returns whether anything may have gone. A failure is only logged, so that it never stops the recording."""
    try:
        return keep_days is not None and _expire(home, database, first_kept(keep_days))
    except (PlayheadError, OSError) as error:
        log.error("could not remove what is older than keep_days: %s", error)
        return True


def _expire(home: Home, database: ClickHouse, start: datetime) -> bool:
    expire_set_aside(home, start)
    is_old = f"toUnixTimestamp64Micro(ts) < {microseconds(start)}"
    runs = [id.decode() for (id,) in database.query(f"SELECT DISTINCT id FROM runs WHERE {is_old}")]
    if not (days := erasing.days_before(database, start.date())) and not runs:
        return False
    for table, day in days:
        erasing.drop_day(database, table, day)
    going_on, noted = (
        {run.decode() for (run,) in reading.about_runs(database, f"SELECT DISTINCT run FROM {table} WHERE %s", runs)}
        for table in ("steps", "events")
    )
    erasing.erase_runs(database, noted - going_on)  # nothing is left but a later score, or the like
    erasing.erase_from_reports(database, set(runs))
    erase_traces(home, set(runs) - going_on)
    version = max(reading.latest_version(database) + 1, time.time_ns() // 1000)
    for run in going_on:  # its title and its figures were of steps that are gone
        Batch().write(database, AnalyzerCache(database).updated((), (), {run}), version)
    erasing.erase(database, "runs", is_old)
    news.tell_of_deletion(database, [""])
    erasing.sweep(database)
    return True
