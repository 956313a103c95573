"""Reports that belong to no run, such as a comparison's. One that is resumed is written again under its id."""

from datetime import datetime
from typing import TypeVar

from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError
from playhead.store.database import Database, as_hex, moment

_MOST = 100
_LATEST = "FROM events WHERE run = '' AND kind = {kind:String} %s ORDER BY ts DESC LIMIT 1 BY id"
_Report = TypeVar("_Report")


def list_reports(database: Database, kind: str, shape: type[_Report]) -> list[tuple[datetime, _Report]]:
    """Newest first. `shape` may have only some of the fields."""
    rows = database.query(f"SELECT toUnixTimestamp64Micro(ts), data {_LATEST % ''} LIMIT {_MOST}", {"kind": kind})
    return [(moment(time), jsontext.decode(data, shape)) for time, data in rows]


def get_report(database: Database, kind: str, id: str, shape: type[_Report]) -> tuple[datetime, _Report]:
    sql = f"SELECT toUnixTimestamp64Micro(ts), data {_LATEST % 'AND id = unhex({id:String})'}"
    for time, data in database.query(sql, {"kind": kind, "id": as_hex(id[:200])}):
        return moment(time), jsontext.decode(data, shape)
    raise NotFoundError(f"there is no {kind} '{id[:200]}'. The page of {kind}s lists them.")
