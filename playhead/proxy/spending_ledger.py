"""The file in which one instance keeps what each key, project and end user has spent, by day.

Two processes use it. The proxy adds its own calls, and reads the totals before each call that has a budget. The
recorder's process sends those own figures to the store, and brings back what was spent elsewhere. So the proxy never
waits for the store, and budgets hold while the store is down.
"""

import logging
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from playhead.proxy.run_usage import open_counts_file
from playhead.schemas.budgets import Account, DaySpending, period_start
from playhead.schemas.exchange import new_id

log = logging.getLogger(__name__)

PEER_SILENCE_SECONDS = 10.0
"""After this long without news of an instance, its reservations no longer hold."""

_LOCK_TIMEOUT_SECONDS = 5
_MAX_ROWS_PER_WRITE = 1000  # The proxy waits while the recorder writes.

# The columns are described in `LedgerEntry`. `changes` rises whenever one of this instance's own figures changes.
_SETUP = """
    CREATE TABLE IF NOT EXISTS spending (
        project, scope, name, day,
        usd DEFAULT 0.0, inexact_calls DEFAULT 0, reserved_usd DEFAULT 0.0, pending_usd DEFAULT 0.0, largest_call_usd,
        elsewhere_usd DEFAULT 0.0, changes DEFAULT 0, sent_changes DEFAULT 0,
        PRIMARY KEY (project, scope, name, day)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS unsent ON spending (day) WHERE changes > sent_changes;
    CREATE TABLE IF NOT EXISTS reserved_elsewhere (
        project, scope, name, usd, seen_at, PRIMARY KEY (project, scope, name)
    );
    CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value)
"""
_IS_ACCOUNT = "project = ? AND scope = ? AND name = ?"


class LedgerEntry(NamedTuple):
    """A change to the figures of an account."""

    usd: float = 0.0
    inexact_calls: int = 0
    reserved_usd: float = 0.0
    """What the call may cost, for as long as it is in flight."""
    pending_usd: float = 0.0
    """What to count for the call if the proxy dies before the call ends."""
    call_usd: float | None = None
    """The cost of the call's response, once that is known."""


class AccountHistory(NamedTuple):
    """An account's spending in this month."""

    days: list[DaySpending]
    reserved_usd: float
    """What all instances have reserved for their calls in flight."""
    largest_call_usd: float | None
    """The highest cost of a response at this instance. None before the first one."""


class UnsentSpending(NamedTuple):
    """One of this instance's own figures that the store does not have yet."""

    spending: DaySpending
    changes: int


class SpendingLedger:
    """The spending in a home's file. Use it from one thread at a time. Its methods raise `sqlite3.Error` or `OSError`.

    With `is_vital`, they do not: if the file cannot be used, the counts go on in memory.
    """

    def __init__(self, path: Path, is_vital: bool = False) -> None:
        self._path = path
        self._is_vital = is_vital
        self._database: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    # What the proxy uses

    def recover(self, today: date) -> None:
        """Count the calls that were in flight when an earlier proxy died, and forget earlier months."""
        self._write(
            "UPDATE spending SET usd = usd + pending_usd, inexact_calls = inexact_calls + 1, pending_usd = 0.0, "
            "reserved_usd = 0.0, changes = changes + 1 WHERE reserved_usd > 0 OR pending_usd > 0"
        )
        self._write("DELETE FROM spending WHERE day < ?", [(period_start("month", today).isoformat(),)])

    def history(self, account: Account, today: date) -> AccountHistory:
        [(reserved_elsewhere,)] = self._read(
            f"SELECT total(usd) FROM reserved_elsewhere WHERE {_IS_ACCOUNT} AND seen_at > ?",
            (*account, time.time() - PEER_SILENCE_SECONDS),
        )
        rows = self._read(
            "SELECT day, usd + elsewhere_usd, reserved_usd, largest_call_usd "
            f"FROM spending WHERE {_IS_ACCOUNT} AND day >= ?",
            (*account, period_start("month", today).isoformat()),
        )
        days = [DaySpending(account, date.fromisoformat(day), usd, 0, reserved) for day, usd, reserved, _ in rows]
        largest_call = max((usd for *_, usd in rows if usd is not None), default=None)
        return AccountHistory(days, reserved_elsewhere + sum(day.reserved_usd for day in days), largest_call)

    def count_instances(self) -> int:
        """Return how many instances share the budgets, including this one."""
        rows = self._read("SELECT value FROM facts WHERE name = 'other instances'")
        if not rows:
            return 1
        return 1 + int(rows[0][0])

    def add(self, day: date, entries: Mapping[Account, LedgerEntry]) -> None:
        self._write(
            """
            INSERT INTO spending (
                project, scope, name, day, usd, inexact_calls, reserved_usd, pending_usd, largest_call_usd, changes
            )
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 1)
            ON CONFLICT (project, scope, name, day) DO UPDATE SET
                usd = usd + excluded.usd,
                inexact_calls = inexact_calls + excluded.inexact_calls,
                reserved_usd = round(reserved_usd + excluded.reserved_usd, 9),
                pending_usd = round(pending_usd + excluded.pending_usd, 9),
                largest_call_usd = coalesce(
                    max(largest_call_usd, excluded.largest_call_usd), largest_call_usd, excluded.largest_call_usd
                ),
                changes = changes + 1
            """,
            [(*account, day.isoformat(), *entry) for account, entry in entries.items()],
        )

    def has_synced(self, settings_digest: str, since: float) -> bool:
        """Whether the recorder has tried to bring in the store's figures for these settings, after a given time."""
        rows = self._read("SELECT value FROM facts WHERE name = ?", (f"synced {settings_digest}",))
        return bool(rows) and rows[0][0] >= since

    # What the recorder uses

    def source(self) -> str:
        """Return the id under which the store keeps this file's figures. A new file gets a new id."""
        rows = self._read("SELECT value FROM facts WHERE name = 'source'")
        if rows:
            return str(rows[0][0])
        self._write("INSERT OR IGNORE INTO facts VALUES ('source', ?)", [(new_id(),)])
        return self.source()

    def list_unsent(self) -> list[UnsentSpending]:
        rows = self._read(
            "SELECT project, scope, name, day, usd, inexact_calls, reserved_usd, changes "
            "FROM spending WHERE changes > sent_changes"
        )
        return [
            UnsentSpending(DaySpending(Account(*account), date.fromisoformat(day), usd, inexact, reserved), changes)
            for *account, day, usd, inexact, reserved, changes in rows
        ]

    def mark_sent(self, sent: Iterable[UnsentSpending]) -> None:
        self._write(
            f"UPDATE spending SET sent_changes = ? WHERE {_IS_ACCOUNT} AND day = ?",
            [(changes, *spending.account, spending.day.isoformat()) for spending, changes in sent],
        )

    def mark_all_unsent(self) -> None:
        self._write("UPDATE spending SET sent_changes = 0")

    def set_spent_elsewhere(self, days: Iterable[DaySpending]) -> None:
        """Note what the store knows beyond this file's own figures."""
        self._write(
            "INSERT INTO spending (project, scope, name, day, elsewhere_usd) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (project, scope, name, day) DO UPDATE SET elsewhere_usd = excluded.elsewhere_usd",
            [(*spending.account, spending.day.isoformat(), spending.usd) for spending in days],
        )

    def set_other_instances(self, count: int, reserved: Mapping[Account, float]) -> None:
        """Note how many other instances are running, and what they have reserved."""
        seen_at = time.time()
        rows = [(*account, usd, seen_at) for account, usd in reserved.items()]
        self._write("REPLACE INTO reserved_elsewhere VALUES (?, ?, ?, ?, ?)", rows)
        self._write("DELETE FROM reserved_elsewhere WHERE seen_at != ?", [(seen_at,)])
        self._write("REPLACE INTO facts VALUES ('other instances', ?)", [(count,)])

    def mark_synced(self, settings_digest: str, began: float) -> None:
        self._write("REPLACE INTO facts VALUES (?, ?)", [(f"synced {settings_digest}", began)])

    def _read(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._open().execute(sql, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            return self._move_to_memory(error).execute(sql, values).fetchall()

    def _write(self, sql: str, rows: Sequence[Sequence[object]] = ((),)) -> None:
        for start in range(0, len(rows), _MAX_ROWS_PER_WRITE):
            some_rows = rows[start : start + _MAX_ROWS_PER_WRITE]
            try:
                _write_together(self._open(), sql, some_rows)
            except (sqlite3.Error, OSError) as error:
                _write_together(self._move_to_memory(error), sql, some_rows)

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = open_counts_file(self._path, _SETUP, _LOCK_TIMEOUT_SECONDS)
        return self._database

    def _move_to_memory(self, error: Exception) -> sqlite3.Connection:
        """Go on in memory with what can still be read of the file. Raises `error` unless the ledger is vital."""
        if not self._is_vital:
            raise error
        log.error(
            "cannot use %s (%s). Until a restart, this instance counts its budgets alone and in memory.",
            self._path,
            error,
        )
        memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        memory.executescript(_SETUP)
        if self._database:
            _copy_spending(self._database, memory)
        self.close()
        self._database = memory
        return memory


def _write_together(database: sqlite3.Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    with database:
        database.execute("BEGIN IMMEDIATE")
        database.executemany(sql, rows)


def _copy_spending(file: sqlite3.Connection, memory: sqlite3.Connection) -> None:
    try:
        for row in file.execute("SELECT * FROM spending"):
            memory.execute(f"INSERT INTO spending VALUES ({', '.join('?' * len(row))})", row)
    except sqlite3.Error:
        log.error("the file cannot be read either, so the budgets count from zero")
