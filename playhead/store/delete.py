"""Removes rows from the disk. `DELETE FROM` would only hide them, so the parts that hold them are written anew."""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from datetime import date, timedelta
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event
from playhead.store.database import ClickHouse, as_hex, literal, microseconds, moment
from playhead.store.write import Batch

_DAYS = dict.fromkeys(("exchanges", "steps", "events"), "toDate(ts)") | dict.fromkeys(
    ("pieces", "terms", "versions"), "day"
)
_LONGEST_LIST = 100_000  # a statement may have 256 KB, and may hold a list twice
_NAMING_A_RUN = ("run", "baseline_run", "replay")
_MENTION = rf'"(?:{"|".join(_NAMING_A_RUN)})":("(?:[^"\\]|\\.)*")'
_REPORTS = "FROM events WHERE run = '' AND kind IN ('comparison', 'experiment')"
_SWEEP_SECONDS = 60
_COPY_MARGIN = 1.2
_SPARE_BYTES = 2**21


def erase_runs(database: ClickHouse, runs: Collection[str]) -> None:
    """A run's summary goes last, so that one which is only partly gone can be found, and deleted again."""
    erase_from_reports(database, set(runs))
    for listed in _lists(runs):
        used = database.query(f"SELECT DISTINCT setup FROM steps WHERE run IN {listed} AND setup != ''")
        for versions in _lists(id.decode() for (id,) in used):
            sql = f"SELECT setup FROM steps WHERE setup IN {versions} GROUP BY setup HAVING min(run IN {listed})"
            for only_theirs in _lists(id.decode() for (id,) in database.query(sql)):
                erase(database, "versions", f"id IN {only_theirs}")
        for table in ("exchanges", "pieces", "terms", "steps", "events"):
            erase(database, table, f"run IN {listed}")
        erase(database, "runs", f"id IN {listed}")


def erase(database: ClickHouse, table: str, condition: str) -> None:
    if not database.query(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1"):
        return
    if database.is_shared:
        rows = database.topology.rows_of(table)
        database.execute(f"ALTER TABLE {rows} DELETE WHERE {condition} SETTINGS mutations_sync = 2", patient=True)
    else:
        _erase_by_partition(database, table, condition)


def _erase_by_partition(database: ClickHouse, table: str, condition: str) -> None:
    """Needs as little free space as can be, since the embedded engine's disk may be full."""
    sql = f"SELECT _partition_id, min({condition}) AS whole FROM {table} GROUP BY 1 HAVING max({condition})"
    for id, goes_whole in database.query(f"{sql} ORDER BY whole DESC"):
        partition = f"PARTITION ID '{id.decode()}'"
        if goes_whole:
            database.execute(f"ALTER TABLE {table} DROP {partition}", patient=True)
            continue
        _check_room(database, table, id.decode())
        rewrite = f"ALTER TABLE {table} DELETE IN {partition} WHERE {condition} SETTINGS mutations_sync = 2"
        database.execute(rewrite, patient=True)


def _check_room(database: ClickHouse, table: str, partition: str) -> None:
    """Without room for a copy of the partition's largest part, the engine would wait for ever."""
    parts = f"FROM system.parts WHERE database = currentDatabase() AND table = '{table}' AND active"
    [(largest,)] = database.query(f"SELECT max(bytes_on_disk) {parts} AND partition_id = '{partition}'")
    needed = int(largest * _COPY_MARGIN) + _SPARE_BYTES
    if _free_bytes(database) < needed:
        sweep(database)
    if (free := _free_bytes(database)) < needed:
        raise PlayheadError(
            f"the disk has {free / 2**20:.1f} MB free, and the deletion needs {needed / 2**20:.1f} MB to write a file "
            "of the store anew. Free that much, and delete the runs again."
        )


def _free_bytes(database: ClickHouse) -> int:
    return int(database.query("SELECT min(free_space) FROM system.disks")[0][0])


def days_before(database: ClickHouse, first_kept: date) -> list[tuple[str, str]]:
    """Each table's, with its name."""
    sql = " UNION ALL ".join(
        f"SELECT DISTINCT '{table}', toString({day}) FROM {table} WHERE {day} < '{first_kept}'"
        for table, day in _DAYS.items()
    )
    found = [(table.decode(), day.decode()) for table, day in database.query(sql)]
    return sorted(found, key=lambda one: list(_DAYS).index(one[0]))


def drop_day(database: ClickHouse, table: str, day: str) -> None:
    database.execute(f"ALTER TABLE {database.topology.rows_of(table)} DROP PARTITION '{day}'", patient=True)


def erase_from_reports(database: ClickHouse, runs: set[str]) -> None:
    """A comparison or an experiment keeps its figures, and loses the rows that quote these runs."""
    mentions = f"arrayMap(one -> JSONExtractString(one), extractAll(data, {literal(_MENTION)}))"
    for id, mentioned in database.query(f"SELECT id, groupUniqArrayArray({mentions}) {_REPORTS} GROUP BY id"):
        if runs.isdisjoint(one.decode(errors="replace") for one in mentioned):
            continue
        sql = f"SELECT toUnixTimestamp64Micro(ts), kind, data {_REPORTS} AND id = unhex({{id:String}})"
        [(at, kind, data)] = database.query(f"{sql} ORDER BY ts DESC LIMIT 1", {"id": as_hex(id.decode())})
        later, batch = moment(at) + timedelta(microseconds=1), Batch()
        batch.events.append(Event(id.decode(), later, None, kind.decode(), _without(jsontext.loads(data), runs)))
        batch.write(database, (), 0)
        earlier = f"toUnixTimestamp64Micro(ts) < {microseconds(later)}"
        erase(database, "events", f"run = '' AND id = {literal(id.decode())} AND {earlier}")


def sweep(database: ClickHouse) -> bool:
    """Waits for the embedded engine to remove the parts that it has replaced. A server takes its own time."""
    sql = "SELECT count() FROM system.parts WHERE database = currentDatabase() AND _state != 'Active'"
    deadline = time.monotonic() + _SWEEP_SECONDS
    while not database.is_shared and time.monotonic() < deadline:
        if not database.query(sql)[0][0]:
            return True
        database.execute("SYSTEM START CLEANUP")  # it would otherwise come round only within seconds
        time.sleep(0.1)
    return False


def _without(value: Any, runs: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(one, runs) for key, one in value.items()}
    if isinstance(value, list):
        return [_without(one, runs) for one in value if runs.isdisjoint(mentioned_in(jsontext.dumps(one)))]
    return value


def mentioned_in(document: bytes) -> list[str]:
    """The runs that a report, or a line of a progress file, names."""
    return [jsontext.loads_or_none(found) for found in re.findall(_MENTION.encode(), document)]


def _lists(texts: Iterable[str]) -> Iterator[str]:
    listed: list[str] = []
    size = 0
    for one in map(literal, texts):
        listed.append(one)
        if (size := size + len(one) + 1) > _LONGEST_LIST:
            yield f"({','.join(listed)})"
            listed, size = [], 0
    if listed:
        yield f"({','.join(listed)})"
