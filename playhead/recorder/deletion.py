"""Delete runs on request, and expire the days that are older than `keep_days`.

After either, a `Recorder` must start over, because it remembers what it has stored.
"""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.config.home import Home
from playhead.journal.folder import DiskReserve, JournalFolder
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.store import delete
from playhead.store.database import ClickHouse, Database
from playhead.store.peers import publish_deletion
from playhead.store.read import get_events, get_latest_row_version, get_readings, get_step_ids
from playhead.store.runs import find_judges_runs, find_replays
from playhead.store.tasks import get_run_rows, outdate_dependents
from playhead.store.write import Batch, StoredRun

log = logging.getLogger(__name__)

_NOTE_FIELD = re.compile(rb',"note":"(?:[^"\\]|\\.)*"')
_POSSIBLE_STEP_ID = re.compile(rb"(?=([0-9a-f]{16}))")  # a lookahead, so that overlapping matches are found too
_ENTRY_HEAD_BYTES = 1000  # a journal entry names its step near its start


class Deletion(msgspec.Struct, frozen=True):
    """The runs that a deletion removes, and their replays that it leaves."""

    deleted: list[str]
    """The ids of the deleted runs."""
    replays_kept: list[str]
    """The ids of their replays that were kept. These hold copies of the prompts."""


def plan_deletion(database: Database, runs: list[str], with_replays: bool) -> Deletion:
    """Work out what deleting these runs would remove and what it would leave."""
    replays = find_replays(database, runs)
    if with_replays:
        return Deletion([*runs, *replays], [])
    return Deletion(runs, replays)


def delete_runs(home: Home, database: ClickHouse, runs: list[str]) -> bool:
    """Delete runs from the store and from the home. Returns whether they are known to be gone from the store's disk.

    This also removes the judges' runs that quote them, the prompt versions that only these runs used, their rows in
    reports, the notes of their stops, their webhook notices and their damaged journal entries.

    It keeps their replays, their stops, and the figures of reports. It cannot delete tapes, backups and exported spans,
    calls in another home's journal, or calls that arrive later. A run's id stays in the record of a stop, and for a day
    in the message that tells other recorders about the deletion.
    """
    # The judges' runs go first, so that an interrupted deletion finds the rest of them when it is repeated.
    runs = list(dict.fromkeys([*find_judges_runs(database, runs), *runs]))
    if _list_damaged_entries(home):
        _erase_damaged_entries(home, runs, get_step_ids(database, runs))
    erase_from_home(home, set(runs))
    with DiskReserve(home).released():
        publish_deletion(database, runs)
        deleted = get_run_rows(database, runs)
        delete.erase_runs(database, runs)
        outdate_dependents(database, deleted)
        publish_deletion(database, runs)  # again, for a recorder that has read the runs back in the meantime
        return delete.wait_for_cleanup(database)


def get_retention_start(keep_days: int) -> datetime:
    """Return the start of the oldest UTC day that is kept. A day expires only when all of it is too old."""
    oldest_day = now().date() - timedelta(days=keep_days)
    return datetime.combine(oldest_day, datetime.min.time(), UTC)


def expire(home: Home, database: ClickHouse, keep_days: int | None) -> bool:
    """Remove everything that is older than `keep_days`. Returns whether anything may have been removed.

    A failure is only logged, so that it never stops the recording. The next call finishes the work.
    """
    if keep_days is None:
        return False
    try:
        return _expire_before(home, database, get_retention_start(keep_days))
    except (PlayheadError, OSError) as error:
        log.error("could not remove what is older than keep_days: %s", error)
        return True


def _expire_before(home: Home, database: ClickHouse, start: datetime) -> bool:
    _expire_damaged_entries(home, start)
    old_runs = delete.find_runs_before(database, start)
    old_days = delete.find_days_before(database, start.date())
    if not old_runs and not old_days:
        return False

    expired = get_run_rows(database, old_runs)
    for table, day in old_days:
        delete.drop_day(database, table, day)
    # A run that spans the boundary keeps its later steps. A run with only a later event left, such as a score, is
    # deleted.
    surviving_runs = delete.find_runs_with_rows(database, "steps", old_runs)
    runs_with_events = delete.find_runs_with_rows(database, "events", old_runs)
    delete.erase_runs(database, runs_with_events - surviving_runs)
    delete.erase_from_reports(database, set(old_runs))
    erase_from_home(home, set(old_runs) - surviving_runs)

    _rewrite_summaries(database, surviving_runs)
    delete.erase_summaries_before(database, start)
    outdate_dependents(database, expired)
    publish_deletion(database, [""])
    delete.wait_for_cleanup(database)
    return True


def _rewrite_summaries(database: ClickHouse, runs: set[str]) -> None:
    """Summarize runs again, because their titles and figures came from steps that have expired."""
    version = max(get_latest_row_version(database) + 1, time.time_ns() // 1000)
    for run in runs:
        analyzer = RunAnalyzer(run)
        analyzer.add(get_readings(database, [run]), get_events(database, [run]))
        if len(analyzer):  # an empty run has just been deleted
            Batch().write(database, [StoredRun.from_analyzer(analyzer)], version)


# The home's other files


def erase_from_home(home: Home, runs: set[str]) -> None:
    """Erase these runs from the progress of comparisons and experiments, and from queued webhook notices.

    A stop stays in force, but loses its note.
    """
    try:
        _overwrite_lines(home.run_commands, runs, _blank_note)
        paths = [*home.comparisons.glob("*.jsonl"), *home.experiments.glob("*.jsonl"), *home.outbox.glob("*/**/*.json")]
        for path in paths:
            _overwrite_lines(path, runs, _blank)
    except OSError as error:
        raise PlayheadError(f"cannot clear {error.filename}: {error.strerror}. Check its permissions.") from None


def _overwrite_lines(path: Path, runs: set[str], rewrite: Callable[[bytes], bytes]) -> None:
    """Overwrite the lines that mention these runs, in place, because other processes may be appending to the file."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        offset = 0
        for line in file.read().split(b"\n"):
            if delete.mentions_any_run(line, runs):
                file.seek(offset)
                file.write(rewrite(line))
            offset += len(line) + 1


def _blank(text: bytes) -> bytes:
    return b" " * len(text)


def _blank_note(line: bytes) -> bytes:
    return _NOTE_FIELD.sub(lambda note: _blank(note[0]), line)


def _list_damaged_entries(home: Home) -> list[Path]:
    """Return the files of the journal entries that were set aside because they could not be stored."""
    return list(JournalFolder(home.journal).damaged.glob("*"))


def _erase_damaged_entries(home: Home, runs: Collection[str], step_ids: set[str]) -> None:
    """Remove the damaged journal entries in which one of these runs or steps can still be recognized."""
    run_fields = [msgspec.msgpack.encode({"run": run})[1:] for run in runs]  # the key and value, without the map header
    for path in _list_damaged_entries(home):
        entry = path.read_bytes()
        possible_ids = {match[1].decode() for match in _POSSIBLE_STEP_ID.finditer(entry, 0, _ENTRY_HEAD_BYTES)}
        if possible_ids & step_ids or any(run_field in entry for run_field in run_fields):
            path.unlink(missing_ok=True)


def _expire_damaged_entries(home: Home, before: datetime) -> None:
    for path in _list_damaged_entries(home):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < before.timestamp():
                path.unlink()
