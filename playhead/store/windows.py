"""Cuts a span of time into slots of a round length."""

from datetime import datetime

from playhead.schemas.exchange import now
from playhead.schemas.trends import Window
from playhead.store.conditions import Conditions
from playhead.store.database import Database, microseconds, moment

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_LENGTHS = (
    *(1, 2, 5, 10, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * _DAY for days in (1, 2, 7, 30)),
)


def window_of(database: Database, source: str, conditions: Conditions, most_slots: int) -> tuple[Window, int]:
    """From `since` until now, or with no `since`, from the first of the rows to the last; and their count."""
    sql = f"SELECT count(), toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)) FROM {source}"
    [(rows, first, last)] = database.query(f"{sql} WHERE {conditions}", conditions.parameters)
    start, end = (moment(first), moment(last)) if rows else (now(), now())
    if conditions.start:
        start, end = max(conditions.start, moment(0)), max(end, now())
    return _cut(min(start, end), end, most_slots), rows


def _cut(start: datetime, end: datetime, most_slots: int) -> Window:
    first, last = (microseconds(one) // 10**6 for one in (start, end))
    fitting = (one for one in _LENGTHS if last // one - first // one < most_slots)
    length = next(fitting, None) or ((last - first) // (most_slots - 2) // _DAY + 1) * _DAY
    return Window(moment(first // length * length * 10**6), length, last // length - first // length + 1)


def slot_in(window: Window) -> str:
    """The SQL for a row's slot. A row that came since the window was chosen goes into the nearest."""
    offset = f"toUnixTimestamp64Micro(ts) - {microseconds(window.start)}"
    return f"toUInt32(greatest(0, least({window.slots - 1}, intDiv({offset}, {window.slot_seconds * 10**6}))))"
