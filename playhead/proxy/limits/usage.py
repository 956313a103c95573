"""What each run has used of its limits."""

import asyncio
import contextlib
import hashlib
import logging
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playhead.analysis.spending import Spend
from playhead.analysis.wording import counted, dollars, duration
from playhead.schemas.policy import Limits

log = logging.getLogger(__name__)

MOST_RUNS = 100_000
_SAVED = ("resumed_at", "began", "steps", "tokens", "cost", "is_halted")


@dataclass(slots=True)
class RunUsage:
    """Counts from the run's first call at this proxy, or from the time at which a person resumed it."""

    resumed_at: float | None
    began: float = field(default_factory=time.time)
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    is_halted: bool = False  # its latest call was refused at a limit
    largest_call: Spend | None = None
    reserved: dict[object, Spend] = field(default_factory=dict)  # for each call in flight
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)  # of the calls that wait to be admitted

    def overdue(self, limits: Limits) -> str | None:
        seconds = time.time() - self.began
        if limits.run_seconds and seconds >= limits.run_seconds:
            return f"has lasted {duration(seconds * 1000)}, and run_seconds is {limits.run_seconds:g}"
        return None

    def excess(self, limits: Limits) -> str | None:
        """The limit that the run has met, in words."""
        if limits.run_steps and self.steps >= limits.run_steps:
            return f"has made {counted(self.steps, 'model call')}, and run_steps is {limits.run_steps:,}"
        if limits.run_tokens and self.tokens >= limits.run_tokens:
            return f"has used {counted(self.tokens, 'token')}, and run_tokens is {limits.run_tokens:,}"
        if limits.run_cost_usd and round(self.cost, 12) >= limits.run_cost_usd:
            return f"has cost {dollars(self.cost)}, and run_cost_usd is {limits.run_cost_usd:g}"
        return self.overdue(limits)

    def is_fully_reserved(self, limits: Limits) -> bool:
        """Whether the calls in flight may use up all that is left."""
        estimates = self.reserved.values()
        if limits.run_tokens and self.tokens + sum(one.tokens for one in estimates) >= limits.run_tokens:
            return True
        if not limits.run_cost_usd:
            return False
        if self.largest_call is None and any(one.cost is None for one in estimates):
            return True  # nothing says what a call costs, until the first one has ended
        return round(self.cost + sum(one.cost or 0.0 for one in estimates), 12) >= limits.run_cost_usd

    def add(self, other: "RunUsage") -> None:
        self.began = min(self.began, other.began)
        self.steps += other.steps
        self.tokens += other.tokens
        self.cost += other.cost
        self.reserved |= other.reserved


class UsageFile:
    """Keeps the counts across a restart, under a hash of each run's id. If it fails, they go on in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._has_warned = False

    def load(self, run: str) -> RunUsage | None:
        rows = self._execute(f"SELECT {', '.join(_SAVED)} FROM usage WHERE run = ?", _key(run))
        return RunUsage(*rows[0]) if rows else None

    def save(self, run: str, usage: RunUsage) -> None:
        values = [getattr(usage, name) for name in _SAVED]
        self._execute("REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", _key(run), *values)

    def close(self) -> None:
        if self._database:
            with contextlib.suppress(sqlite3.Error):
                self._database.close()
            self._database = None

    def _execute(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        try:
            self._database = self._database or self._open()
            return self._database.execute(sql, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.error("cannot use %s (%s), so limits may count from zero after a restart", self._path, error)
            return []

    def _open(self) -> sqlite3.Connection:
        self._path.touch(0o600)
        database = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        # Like the journal, it survives `kill -9`, and no call waits for the disk.
        # A row that is replaced gets a new rowid, so the runs that are dropped are those that were idle the longest.
        database.executescript(
            f"""
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS usage (run BLOB PRIMARY KEY, {", ".join(_SAVED)});
            DELETE FROM usage WHERE rowid <= (SELECT rowid FROM usage ORDER BY rowid DESC LIMIT 1 OFFSET {MOST_RUNS});
            """
        )
        return database


def _key(run: str) -> bytes:
    return hashlib.sha256(run.encode("utf-8", "surrogatepass")).digest()[:16]
