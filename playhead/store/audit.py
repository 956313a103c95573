"""Read the audit log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from playhead.schemas.audit import AuditAction, AuditEntry, AuditPage
from playhead.store.database import Database, Row, from_microseconds
from playhead.store.filters import START, Conditions, check_choice, check_length, continue_from, cursor_after

MAX_ENTRIES = 1000


@dataclass(frozen=True, kw_only=True)
class AuditFilter:
    """Which entries to list. An empty text keeps them all."""

    by: str = ""
    action: str = ""
    target: str = ""
    project: str = ""
    since: str = ""
    limit: int = 100
    cursor: str = ""


def list_audit_entries(database: Database, wanted: AuditFilter) -> AuditPage:
    """Return one page of the log, newest first."""
    check_choice("an action", wanted.action, get_args(AuditAction))
    check_length((), wanted.by, wanted.target, wanted.project)
    where = Conditions().since(wanted.since)
    columns = {"author": wanted.by, "action": wanted.action, "target": wanted.target, "project": wanted.project}
    for column, text in columns.items():
        if text:
            where.equals(column, text)
    if wanted.cursor:
        continue_from(where, wanted.cursor, "<")

    rows = database.query(
        f"SELECT {START}, id, author, action, target, project, detail FROM audit_log WHERE {where} "
        f"ORDER BY ts DESC, id DESC LIMIT 1 BY ts, id LIMIT {wanted.limit + 1}",
        where.parameters,
    )
    return AuditPage([_read_row(row) for row in rows[: wanted.limit]], cursor_after(rows, wanted.limit))


def iter_audit_log(database: Database) -> Iterator[AuditEntry]:
    """Yield the whole log, newest first."""
    cursor: str | None = ""
    while cursor is not None:
        page = list_audit_entries(database, AuditFilter(limit=MAX_ENTRIES, cursor=cursor))
        yield from page.entries
        cursor = page.next


def _read_row(row: Row) -> AuditEntry:
    microseconds, *texts = row
    entry_id, author, action, target, project, detail = (text.decode(errors="replace") for text in texts)
    return AuditEntry(entry_id, from_microseconds(microseconds), author, action, target, project, detail)
