"""Works out what each run has used of its limits.

That takes three things: reading each response for its tokens and cost, finding the run of a call that has no label,
and keeping the counts.
"""

import asyncio
import contextlib
import hashlib
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from playhead.analysis.formatting import format_cost, format_count, format_duration
from playhead.analysis.spending import Spend
from playhead.formats.pieces import split_body
from playhead.journal.entries import AttemptEntry, Entry, ExchangeAssembler, RequestEntry, ResponseEntry, Sink
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.settings import Config, Limits

if TYPE_CHECKING:
    from playhead.analysis.reading.requests import PendingRequest

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
ExchangeCallback = Callable[[Exchange], None]
RunLookup = Callable[[list[str]], Mapping[str, str]]
"""Takes the ids of steps, and returns the run of each one that the store has."""

MAX_RUNS = 100_000
"""The number of runs whose counts are kept."""

ADMISSION_POLL_SECONDS = 0.01
"""How often a call that waits for the calls in flight looks whether it may go."""

_SAVED_FIELDS = ("resumed_at", "began", "steps", "tokens", "cost", "is_halted")
_LOOKUP_PAUSE_SECONDS = 0.5
_LOOKUP_TIMEOUT_SECONDS = 30
_MAX_STEPS_PER_LOOKUP = 1000


@dataclass(slots=True)
class RunUsage:
    """What one run has used since its first call at this proxy, or since a person resumed it."""

    resumed_at: float | None
    began: float = field(default_factory=time.time)
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    is_halted: bool = False
    """Whether its latest call was refused at a limit."""
    largest_call: Spend | None = None
    reserved: dict[object, Spend] = field(default_factory=dict)
    """The estimate for each call in flight."""
    admission_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps the calls that wait to be admitted in their order."""

    def reached_limit(self, limits: Limits) -> str | None:
        """Describe the limit that the run has reached, if it has reached one."""
        if limits.run_steps and self.steps >= limits.run_steps:
            return f"has made {format_count(self.steps, 'model call')}, and run_steps is {limits.run_steps:,}"
        if limits.run_tokens and self.tokens >= limits.run_tokens:
            return f"has used {format_count(self.tokens, 'token')}, and run_tokens is {limits.run_tokens:,}"
        if limits.run_cost_usd and round(self.cost, 12) >= limits.run_cost_usd:
            return f"has cost {format_cost(self.cost)}, and run_cost_usd is {limits.run_cost_usd:g}"
        return self.reached_time_limit(limits)

    def reached_time_limit(self, limits: Limits) -> str | None:
        seconds = time.time() - self.began
        if limits.run_seconds and seconds >= limits.run_seconds:
            return f"has lasted {format_duration(seconds * 1000)}, and run_seconds is {limits.run_seconds:g}"
        return None

    def is_fully_reserved(self, limits: Limits) -> bool:
        """Whether the calls in flight may use up all that is left of a limit."""
        estimates = self.reserved.values()
        reserved_tokens = sum(estimate.tokens for estimate in estimates)
        if limits.run_tokens and self.tokens + reserved_tokens >= limits.run_tokens:
            return True
        if not limits.run_cost_usd:
            return False

        costs = [estimate.cost for estimate in estimates]
        if self.largest_call is None and None in costs:
            return True  # With no known price, nothing says what a call costs until the first one has ended.
        return round(self.cost + sum(filter(None, costs)), 12) >= limits.run_cost_usd

    def add(self, other: "RunUsage") -> None:
        self.began = min(self.began, other.began)
        self.steps += other.steps
        self.tokens += other.tokens
        self.cost += other.cost
        self.reserved |= other.reserved


class UsageFile:
    """Keeps the counts in SQLite across a restart, under a hash of each run's id.

    If the file cannot be used, the counts go on in memory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._has_warned = False

    def load(self, run: str) -> RunUsage | None:
        rows = self._execute(f"SELECT {', '.join(_SAVED_FIELDS)} FROM usage WHERE run = ?", _hash_run(run))
        if not rows:
            return None
        return RunUsage(*rows[0])

    def save(self, run: str, usage: RunUsage) -> None:
        values = [getattr(usage, name) for name in _SAVED_FIELDS]
        self._execute("REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", _hash_run(run), *values)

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
        # A row that is replaced gets a new rowid, so the DELETE drops the runs that have been idle the longest.
        return open_counts_file(
            self._path,
            f"""
            PRAGMA locking_mode = EXCLUSIVE;
            CREATE TABLE IF NOT EXISTS usage (run BLOB PRIMARY KEY, {", ".join(_SAVED_FIELDS)});
            DELETE FROM usage WHERE rowid <= (SELECT rowid FROM usage ORDER BY rowid DESC LIMIT 1 OFFSET {MAX_RUNS});
            """,
        )


def open_counts_file(path: Path, setup: str, timeout_seconds: float = 0) -> sqlite3.Connection:
    """Open a private SQLite file, and run the script `setup`. It waits for another process for `timeout_seconds`.

    Like the journal, the file survives `kill -9`, and no call waits for the disk.
    """
    path.touch(0o600)
    database = sqlite3.connect(path, timeout=timeout_seconds, isolation_level=None, check_same_thread=False)
    try:
        database.executescript(f"PRAGMA synchronous = OFF; {setup}; PRAGMA journal_mode = WAL")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _hash_run(run: str) -> bytes:
    return hashlib.sha256(run.encode("utf-8", "surrogatepass")).digest()[:16]


class ResponseReader:
    """Reads recorded responses in a background thread, so that parsing never delays a stream.

    There is only one thread, so its work is done in order: whatever runs there sees every earlier response.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "response-reader")
        self._latest: Future[None] | None = None

    def watch(
        self, sink: Sink, *, on_request: ExchangeCallback | None = None, on_response: ExchangeCallback | None = None
    ) -> Sink:
        """Wrap the sink of one call.

        `on_request` gets the exchange as soon as its request is recorded. `on_response` gets it in the background
        thread whenever more of its response is recorded, first at its terminal event.
        """
        return _WatchedSink(sink, self, on_request, on_response)

    def submit(self, work: Callable[[], None]) -> None:
        """Run `work` in the background thread, without waiting for it."""
        self._latest = self._executor.submit(work)

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` in the background thread, and return its result."""
        return await asyncio.wrap_future(self._executor.submit(work))

    async def catch_up(self) -> None:
        """Wait until the background thread has read every response that a client has received."""
        latest = self._latest
        if latest and not latest.done():
            await asyncio.shield(asyncio.wrap_future(latest))

    def finish(self) -> None:
        """The same as `catch_up`, but it blocks."""
        if self._latest:
            self._latest.result()


class _WatchedSink:
    """The sink that `ResponseReader.watch` returns."""

    def __init__(
        self,
        sink: Sink,
        reader: ResponseReader,
        on_request: ExchangeCallback | None,
        on_response: ExchangeCallback | None,
    ) -> None:
        self._sink = sink
        self._reader = reader
        self._on_request = on_request
        self._on_response = on_response
        self._assembler = ExchangeAssembler[None]()

    def append(self, entry: Entry) -> None:
        self._sink.append(entry)
        if isinstance(entry, RequestEntry) and self._on_request:
            self._on_request(entry.exchange)
        on_response = self._on_response
        if on_response is None:
            return
        match entry:
            case RequestEntry():
                self._assembler.open(entry.exchange, None)
            case AttemptEntry():
                self._assembler.apply(entry)
            case ResponseEntry():
                self._reader.submit(lambda: self._read(entry, on_response))

    def _read(self, entry: ResponseEntry, on_response: ExchangeCallback) -> None:
        try:
            call = self._assembler.apply(entry)
            if call:
                on_response(call.exchange)
        except Exception:
            log.exception("could not read the response of step %s, so it counts towards no limit or budget", entry.id)


class _UnconfirmedRun(NamedTuple):
    """A conversation that is new to the proxy, and that the store may know as part of an older run."""

    step: str
    run: str
    give_up_at: float


class ConversationLinker:
    """Finds the run of a call that has no label, in time to refuse the call.

    The recorder links calls too late for that, so the proxy links them as well, by the same rules. But the proxy knows
    only the calls that it has linked itself. So for each new conversation, it asks the recorder which run the
    conversation belongs to. Until the answer comes, the run may make a few more calls than it should.

    Use the linker from one thread. `on_same_run` is called from a different thread, with a run's id in this proxy and
    its id in the store.
    """

    def __init__(self, look_up: RunLookup | None, on_same_run: Callable[[str, str], None]) -> None:
        from playhead.analysis.reading.steps import StepReader  # Most proxies never need it.

        self._reader = StepReader(Config(), shape_only=True)
        self._can_look_up = look_up is not None
        self._on_same_run = on_same_run
        self._unconfirmed: queue.SimpleQueue[_UnconfirmedRun] = queue.SimpleQueue()
        if look_up:
            threading.Thread(target=self._confirm_runs, args=(look_up,), name="run lookup", daemon=True).start()

    def link_request(self, exchange: Exchange) -> "PendingRequest":
        pending, _ = self._reader.open(exchange, split_body(exchange.request.body))
        placement = pending.placement
        follows_a_step = placement.parent or placement.retry_of or placement.spawned_by
        if self._can_look_up and pending.api and not follows_a_step:
            give_up_at = time.monotonic() + _LOOKUP_TIMEOUT_SECONDS
            self._unconfirmed.put(_UnconfirmedRun(exchange.id, placement.run, give_up_at))
        return pending

    def add_response(self, pending: "PendingRequest", exchange: Exchange) -> None:
        """Remember a response, so that later calls can be linked to it."""
        self._reader.read(pending, exchange)

    def _confirm_runs(self, look_up: RunLookup) -> None:
        while True:
            batch = self._take_batch()
            stored_runs: Mapping[str, str] = {}
            with contextlib.suppress(PlayheadError):  # The store may be down.
                stored_runs = look_up([unconfirmed.step for unconfirmed in batch])
            for unconfirmed in batch:
                if unconfirmed.step in stored_runs:
                    self._on_same_run(unconfirmed.run, stored_runs[unconfirmed.step])
                elif time.monotonic() < unconfirmed.give_up_at:
                    self._unconfirmed.put(unconfirmed)
            time.sleep(_LOOKUP_PAUSE_SECONDS)

    def _take_batch(self) -> list[_UnconfirmedRun]:
        """Wait for an unconfirmed run, and return it with any others that are queued."""
        batch = [self._unconfirmed.get()]
        while len(batch) < _MAX_STEPS_PER_LOOKUP and not self._unconfirmed.empty():
            batch.append(self._unconfirmed.get())
        return batch
