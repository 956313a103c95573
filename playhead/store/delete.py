"""Remove rows from the store's disk.

`DELETE FROM` would only hide rows, so these functions drop or rewrite the parts that hold them. ALTER statements cannot
take parameters, so values are written into the SQL as hex literals.
"""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event
from playhead.store import id_filters
from playhead.store.database import ClickHouse, from_microseconds, sql_literal, to_microseconds
from playhead.store.filters import START, Conditions
from playhead.store.id_filters import query_batches
from playhead.store.write import Batch

# The tables that are partitioned by day, with each one's expression for the day. Days are dropped in this order.
_DAY_EXPRESSIONS = {
    "exchanges": "toDate(ts)",
    "steps": "toDate(ts)",
    "events": "toDate(ts)",
    "pieces": "day",
    "terms": "day",
    "versions": "day",
}
_MAX_LIST_LENGTH = 100_000  # a statement may have 256 KB, and may contain a list twice
_RUN_MENTION = r'"(?:run|baseline_run|replay)":("(?:[^"\\]|\\.)*")'  # the JSON fields in which reports name runs
_IS_REPORT = "run = '' AND kind IN ('comparison', 'experiment')"
_CLEANUP_TIMEOUT_SECONDS = 60
_REWRITE_SIZE_FACTOR = 1.2
_REWRITE_SPARE_BYTES = 2**21


def erase_runs(database: ClickHouse, runs: Collection[str]) -> None:
    """Remove these runs, their rows in reports, and the prompt versions that no other run has used.

    A run's summary goes last, so that a run which is only partly gone can still be found and deleted again.
    """
    erase_from_reports(database, set(runs))
    for run_list in _format_lists(runs):
        _erase_exclusive_versions(database, run_list)
        for table in ("exchanges", "pieces", "terms", "steps", "events"):
            _erase(database, table, f"run IN {run_list}")
        _erase(database, "runs", f"id IN {run_list}")


def erase_merged_runs(database: ClickHouse, runs: Collection[str]) -> None:
    """Remove the runs whose rows have been copied into other runs. The events go last, since they show that the merge
    is unfinished.
    """
    for run_list in _format_lists(runs):
        _erase(database, "runs", f"id IN {run_list}")
        for table in ("steps", "exchanges", "pieces", "terms", "events"):
            _erase(database, table, f"run IN {run_list}")


def erase_steps(database: ClickHouse, run: str, steps: Collection[str]) -> None:
    """Remove some of a run's steps with their exchanges. Their pieces stay, because other steps may share them."""
    for step_list in _format_lists(steps):
        for table in ("exchanges", "steps"):
            _erase(database, table, f"run = {sql_literal(run)} AND id IN {step_list}")


def _erase_exclusive_versions(database: ClickHouse, run_list: str) -> None:
    used = _query_texts(database, f"SELECT DISTINCT setup FROM steps WHERE run IN {run_list} AND setup != ''")
    for used_list in _format_lists(used):
        sql = f"SELECT setup FROM steps WHERE setup IN {used_list} GROUP BY setup HAVING min(run IN {run_list})"
        for exclusive_list in _format_lists(_query_texts(database, sql)):
            _erase(database, "versions", f"id IN {exclusive_list}")


def wait_for_cleanup(database: ClickHouse) -> bool:
    """Wait until the embedded engine has removed the parts that it replaced. Returns whether they are gone.

    A server removes them on its own schedule, so for a server this returns False at once.
    """
    if database.is_shared:
        return False
    sql = "SELECT count() FROM system.parts WHERE database = currentDatabase() AND _state != 'Active'"
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        [(replaced_parts,)] = database.query(sql)
        if not replaced_parts:
            return True
        database.execute("SYSTEM START CLEANUP")  # otherwise the next cleanup may be seconds away
        time.sleep(0.1)
    return False


# Reports


def erase_from_reports(database: ClickHouse, runs: set[str]) -> None:
    """Remove the rows that mention these runs from comparisons and experiments. Their figures stay."""
    mentions = f"arrayMap(mention -> JSONExtractString(mention), extractAll(data, {sql_literal(_RUN_MENTION)}))"
    sql = f"SELECT id, groupUniqArrayArray({mentions}) FROM events WHERE {_IS_REPORT} GROUP BY id"
    for report_id, mentioned_runs in database.query(sql):
        if not runs.isdisjoint(run.decode(errors="replace") for run in mentioned_runs):
            _rewrite_report(database, report_id.decode(), runs)


def _rewrite_report(database: ClickHouse, report_id: str, runs: set[str]) -> None:
    """Store a copy of a report without these runs, dated a microsecond later, and then erase its earlier forms."""
    where = Conditions(_IS_REPORT).equals("id", report_id)
    sql = f"SELECT {START}, kind, data FROM events WHERE {where} ORDER BY ts DESC LIMIT 1"
    [(written_at, kind, data)] = database.query(sql, where.parameters)

    new_time = from_microseconds(written_at) + timedelta(microseconds=1)
    batch = Batch()
    batch.events.append(Event(report_id, new_time, None, kind.decode(), _remove_mentions(jsontext.loads(data), runs)))
    batch.write(database, runs=(), version=0)
    _erase(database, "events", f"run = '' AND id = {sql_literal(report_id)} AND {_began_before(new_time)}")


def _remove_mentions(value: Any, runs: set[str]) -> Any:
    """Return a JSON value without the list items that mention one of these runs."""
    if isinstance(value, dict):
        return {key: _remove_mentions(item, runs) for key, item in value.items()}
    if isinstance(value, list):
        return [_remove_mentions(item, runs) for item in value if not mentions_any_run(jsontext.dumps(item), runs)]
    return value


def mentions_any_run(document: bytes, runs: set[str]) -> bool:
    """Return whether a JSON text, such as a report or a line of a progress file, names one of these runs."""
    return any(jsontext.loads_or_none(mention) in runs for mention in re.findall(_RUN_MENTION.encode(), document))


# Expiry


def find_days_before(database: ClickHouse, first_kept: date) -> list[tuple[str, str]]:
    """Return each table's partitions from before this day, as pairs of table and day in the order to drop them."""
    sql = " UNION ALL ".join(
        f"SELECT DISTINCT '{table}', toString({day}) FROM {table} WHERE {day} < '{first_kept}'"
        for table, day in _DAY_EXPRESSIONS.items()
    )
    partitions = [(table.decode(), day.decode()) for table, day in database.query(sql)]
    table_order = list(_DAY_EXPRESSIONS)
    return sorted(partitions, key=lambda partition: table_order.index(partition[0]))


def drop_day(database: ClickHouse, table: str, day: str) -> None:
    database.execute_slow(f"ALTER TABLE {database.topology.local_table(table)} DROP PARTITION '{day}'")


def find_runs_before(database: ClickHouse, time: datetime) -> list[str]:
    """Return the runs that have a summary, current or not, that begins before this time."""
    return _query_texts(database, f"SELECT DISTINCT id FROM runs WHERE {_began_before(time)}")


def find_runs_with_rows(database: ClickHouse, table: str, runs: Sequence[str]) -> set[str]:
    """Return the subset of `runs` that has any row in this table."""
    rows = query_batches(database, f"SELECT DISTINCT run FROM {table} WHERE $where", id_filters.by_runs(runs))
    return {run.decode() for (run,) in rows}


def erase_summaries_before(database: ClickHouse, time: datetime) -> None:
    _erase(database, "runs", _began_before(time))


def _began_before(time: datetime) -> str:
    return f"{START} < {to_microseconds(time)}"


# Removing rows


def _erase(database: ClickHouse, table: str, condition: str) -> None:
    """Remove the rows of a table that meet a condition, and wait until that is done."""
    if not database.query(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1"):
        return
    if database.is_shared:
        local_table = database.topology.local_table(table)
        database.execute_slow(f"ALTER TABLE {local_table} DELETE WHERE {condition} SETTINGS mutations_sync = 2")
    else:
        _erase_by_partition(database, table, condition)


def _erase_by_partition(database: ClickHouse, table: str, condition: str) -> None:
    """Remove rows with as little free space as possible, because the embedded engine's disk may be full.

    Partitions that can be dropped whole go first, since that needs no space and frees some for the rewrites.
    """
    rows = database.query(
        f"SELECT _partition_id, min({condition}) AS all_match FROM {table} "
        f"GROUP BY 1 HAVING max({condition}) ORDER BY all_match DESC"
    )
    for partition_id, all_match in rows:
        partition = f"PARTITION ID '{partition_id.decode()}'"
        if all_match:
            database.execute_slow(f"ALTER TABLE {table} DROP {partition}")
            continue
        _check_space_for_rewrite(database, table, partition_id.decode())
        database.execute_slow(
            f"ALTER TABLE {table} DELETE IN {partition} WHERE {condition} SETTINGS mutations_sync = 2"
        )


def _check_space_for_rewrite(database: ClickHouse, table: str, partition_id: str) -> None:
    """Raise PlayheadError unless a copy of the partition's largest part fits. Without enough space, the engine would
    wait forever.
    """
    [(largest_part_bytes,)] = database.query(
        "SELECT max(bytes_on_disk) FROM system.parts "
        f"WHERE database = currentDatabase() AND table = '{table}' AND active AND partition_id = '{partition_id}'"
    )
    needed = int(largest_part_bytes * _REWRITE_SIZE_FACTOR) + _REWRITE_SPARE_BYTES
    if _get_free_bytes(database) < needed:
        wait_for_cleanup(database)
    free = _get_free_bytes(database)
    if free < needed:
        raise PlayheadError(
            f"the disk has {free / 2**20:.1f} MB free, and the deletion needs {needed / 2**20:.1f} MB to rewrite a "
            "file of the store. Free that much, and delete the runs again."
        )


def _get_free_bytes(database: ClickHouse) -> int:
    [(free,)] = database.query("SELECT min(free_space) FROM system.disks")
    return int(free)


def _query_texts(database: ClickHouse, sql: str) -> list[str]:
    return [text.decode() for (text,) in database.query(sql)]


def _format_lists(texts: Iterable[str]) -> Iterator[str]:
    """Format texts as one or more SQL lists, each short enough for a statement."""
    literals: list[str] = []
    length = 0
    for text in texts:
        literals.append(sql_literal(text))
        length += len(literals[-1]) + 1
        if length > _MAX_LIST_LENGTH:
            yield f"({','.join(literals)})"
            literals = []
            length = 0
    if literals:
        yield f"({','.join(literals)})"
