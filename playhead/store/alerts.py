"""Read and write the notices of alerts. Instances that share a store agree through them on what was reported."""

import time
from typing import NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.alerts import AlertNotice, AlertSettings
from playhead.schemas.webhooks import Delivery
from playhead.store.database import ClickHouse, Database
from playhead.store.filters import Conditions

_COLUMNS = {
    "project": "String",
    "alert": "String",
    "number": "UInt64",
    "writer": "String",
    "ts": "DateTime64(6, 'UTC')",
    "version": "UInt64",
    "notice": "String",
    "delivery": "String",
}


class StoredNotice(NamedTuple):
    """A notice, with its place in its alert's history."""

    number: int
    writer: str
    """The id of the process that wrote it first, and that therefore sends it."""
    notice: AlertNotice
    delivery: Delivery


def list_notices(database: Database, limit: int, alert: AlertSettings | None = None) -> list[StoredNotice]:
    """Return the latest notices of one alert or of all, newest first. Of several with one number, the first counts."""
    where = Conditions()
    order = "ts DESC"
    if alert:
        where.equals("project", alert.project or "").equals("alert", alert.name)
        order = "number DESC"
    firsts = f"SELECT * FROM alert_notices FINAL WHERE {where} ORDER BY ts, writer LIMIT 1 BY project, alert, number"
    sql = f"SELECT number, writer, notice, delivery FROM ({firsts}) ORDER BY {order} LIMIT {limit}"
    return [
        StoredNotice(number, writer.decode(), jsontext.decode(notice, AlertNotice), jsontext.decode(delivery, Delivery))
        for number, writer, notice, delivery in database.query(sql, where.parameters)
    ]


def write_notice(database: ClickHouse, stored: StoredNotice) -> None:
    """Store a notice, or a newer state of its delivery."""
    notice = stored.notice
    key = (notice.project or "", notice.alert, stored.number, stored.writer)
    version = time.time_ns() // 1000
    row = (*key, notice.time, version, jsontext.dumps(notice), jsontext.dumps(stored.delivery))
    database.insert("alert_notices", _COLUMNS, [row])


def get_history_id(database: Database) -> str:
    """Return a value that tells this store's history of alerts from another store's: when its table was made."""
    [(created_at,)] = database.query("SELECT toUnixTimestamp(max(applied_at)) FROM migrations WHERE number = 11")
    return str(created_at)
