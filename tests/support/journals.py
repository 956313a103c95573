"""Writes calls to a journal as a proxy would."""

from msgspec.structs import replace

from playhead.journal.entries import EventEntry, RequestEntry, ResponseEntry
from playhead.journal.reader import Backlog
from playhead.journal.writer import JournalWriter

TABLES = ["terms", "pieces", "exchanges", "versions", "steps", "events", "runs"]


def pending(folder):
    return Backlog(folder).pending()


def append(journal, *calls):
    for call in calls:
        journal.append(RequestEntry(replace(call, response=None, fault=None, latency_ms=None)))
        if not call.in_flight:
            journal.append(ResponseEntry(call.id, call.latency_ms, call.response, fault=call.fault))


def write(home, *calls, events=()):
    with JournalWriter(home) as journal:
        append(journal, *calls)
        for event in events:
            journal.append(EventEntry(event))


def everything_in(database):
    """All rows of all tables as one text, the hidden ones too. On disk they are compressed."""
    sql = "SELECT formatRow('TSVRaw', *) FROM {} SETTINGS apply_deleted_mask = 0"
    return b"".join(row for table in [*TABLES, "news"] for (row,) in database.query(sql.format(table)))
