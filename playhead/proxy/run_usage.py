"""Reads replies for the proxy's own ends, such as a limit on tokens, in a thread so that no token waits for it.

What each run has used of its limits.

Finds the run of a call that has no label, in time to refuse it.

The recorder links calls too late for that, so the proxy links them as well, by the same rules. It knows only the calls
that it has linked itself. So for each conversation that is new to it, it asks the recorder which run that is part of.
"""

import asyncio
import contextlib
import hashlib
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from playhead.analysis.formatting import counted, dollars, duration
from playhead.analysis.pricing import Spend
from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.steps import StepReader
from playhead.formats.pieces import cut
from playhead.journal.entries import AttemptEntry, Entry, RequestEntry, ResponseEntry, Sink, with_attempt, with_reply
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.settings import Config, Limits

RunLookup = Callable[[list[str]], Mapping[str, str]]  # for some steps, the runs of those that are stored

_LOOKUP_PAUSE_SECONDS = 0.5
_LOOKUP_PATIENCE_SECONDS = 30
_MOST_STEPS_PER_LOOKUP = 1000


class ConversationLinker:
    """For one thread. `on_same_run` is called from another, with a run's id here and its id in the store."""

    def __init__(self, look_up: RunLookup | None, on_same_run: Callable[[str, str], None]) -> None:
        self._reader = StepReader(Config(), shape_only=True)
        self._look_up = look_up
        self._on_same_run = on_same_run
        self._unconfirmed: queue.SimpleQueue[tuple[str, str, float]] = queue.SimpleQueue()  # step, run, deadline
        if look_up:
            threading.Thread(target=self._confirm_runs, args=(look_up,), name="run lookup", daemon=True).start()

    def place(self, exchange: Exchange) -> PendingRequest:
        opening, _ = self._reader.open(exchange, cut(exchange.request.body))
        placement = opening.placement
        follows_a_step = placement.parent or placement.retry_of or placement.spawned_by
        if self._look_up and opening.api and not follows_a_step:
            self._unconfirmed.put((exchange.id, placement.run, time.monotonic() + _LOOKUP_PATIENCE_SECONDS))
        return opening

    def remember(self, opening: PendingRequest, exchange: Exchange) -> None:
        """Takes a reply, which later calls may then follow."""
        self._reader.read(opening, exchange)

    def _confirm_runs(self, look_up: RunLookup) -> None:
        while True:
            waiting = [self._unconfirmed.get()]
            while len(waiting) < _MOST_STEPS_PER_LOOKUP and not self._unconfirmed.empty():
                waiting.append(self._unconfirmed.get())
            stored: Mapping[str, str] = {}
            with contextlib.suppress(PlayheadError):  # the store may be down
                stored = look_up([step for step, _, _ in waiting])
            for step, run, deadline in waiting:
                if step in stored:
                    self._on_same_run(run, stored[step])
                elif time.monotonic() < deadline:
                    self._unconfirmed.put((step, run, deadline))
            time.sleep(_LOOKUP_PAUSE_SECONDS)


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


_Result = TypeVar("_Result")
Reader = Callable[[Exchange], None]  # called whenever more of the reply is written, first at its terminal event


class ResponseReader:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "read-back")
        self._latest: Future[None] | None = None

    def around(self, sink: Sink, readers: Sequence[Reader], on_open: Reader | None = None) -> Sink:
        """For one call. `on_open` gets its request as it was recorded, at once."""
        return _Tap(sink, readers, on_open, self.submit) if readers or on_open else sink

    async def call(self, work: Callable[[], _Result]) -> _Result:
        """Does the work in the thread, once all the replies before it are read."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def finish(self) -> None:
        if self._latest:
            self._latest.result()

    async def caught_up(self) -> None:
        """With every reply that a client has had."""
        if (latest := self._latest) and not latest.done():
            await asyncio.shield(asyncio.wrap_future(latest))

    def submit(self, work: Callable[[], None]) -> None:
        self._latest = self._thread.submit(work)


class _Tap:
    def __init__(
        self,
        sink: Sink,
        readers: Sequence[Reader],
        on_open: Reader | None,
        submit: Callable[[Callable[[], None]], None],
    ) -> None:
        self._on_open = on_open
        self._sink = sink
        self._readers = readers
        self._submit = submit
        self._exchange: Exchange | None = None

    def append(self, entry: Entry) -> None:
        self._sink.append(entry)
        if isinstance(entry, RequestEntry):
            self._exchange = entry.exchange if self._readers else None
            if self._on_open:
                self._on_open(entry.exchange)
        elif isinstance(entry, AttemptEntry) and self._exchange:
            self._exchange = with_attempt(self._exchange, entry)
        elif isinstance(entry, ResponseEntry) and self._exchange:
            self._submit(lambda: self._read(entry))

    def _read(self, entry: ResponseEntry) -> None:
        assert self._exchange
        try:
            self._exchange = with_reply(self._exchange, entry)
            for reader in self._readers:
                reader(self._exchange)
        except Exception:
            log.exception("could not read the reply of step %s, so it counts towards no limit", entry.id)
