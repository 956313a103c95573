"""Tells the webhook and the proxy of what only the recorder can see, since it takes a whole run or a linked one.

What the recorder shows to alarms, metrics and telemetry, once a batch is stored and will not be read again.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from playhead.proxy.run_commands import RunCommand, RunCommandLog, give
from playhead.proxy.webhooks import WebhookQueue
from playhead.schemas.exchange import Event, Exchange, now
from playhead.schemas.readings import Reading
from playhead.schemas.runs import Attention, RunSummary
from playhead.store.database import Database
from playhead.wire.providers.base import Prompt


class FinishedCall(NamedTuple):
    exchange: Exchange  # its request has a body only if that is a short one of MCP
    reading: Reading


@dataclass
class StoredBatch:
    """Of live traffic. An import is not news."""

    database: Database
    prompt_of: Callable[[str, str], Prompt | None]  # by run and step
    runs: dict[str, RunSummary] = field(default_factory=dict)
    calls: list[FinishedCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    starts: set[tuple[str, datetime]] = field(default_factory=set)  # of the calls that began, by run
    steps: set[str] = field(default_factory=set)  # all that were written, an import's too


Observer = Callable[[StoredBatch], None]


_REMIND_SECONDS = 60
_QUIET_SECONDS = 5.0  # an SDK's next retry, or an agent's next turn, may still get over the error


class AlertObserver:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.outbox: WebhookQueue | None = None
        self._clock = clock
        self._due: dict[str, tuple[float, Attention]] = {}

    def observe(self, stored: StoredBatch) -> None:
        for run in stored.runs.values():
            self.see(run)

    def see(self, run: RunSummary) -> None:
        """The `playhead run` of a command has its own settings, and tells its own webhook."""
        self._due.pop(run.id, None)
        if self.outbox and run.attention and run.command is None:
            self._due[run.id] = self._clock() + _QUIET_SECONDS * (run.attention.kind == "repeated_error"), run.attention

    def ring(self, even_early: bool = False) -> None:
        for run, (due, attention) in list(self._due.items()):
            if even_early or due <= self._clock():
                del self._due[run]
                if outbox := self.outbox:
                    outbox.drop(run, attention.kind, attention.message, attention.since)


class StopReminder:
    """Tells the proxy when a stopped run's call has got through for lack of a label, so that it links calls again."""

    def __init__(self, orders: Path) -> None:
        self._path = orders
        self._orders = RunCommandLog(orders)
        self._quiet_until = 0.0

    def observe(self, stored: StoredBatch) -> None:
        self._orders.refresh()
        for exchange, reading in stored.calls:
            got_through = not (exchange.labels.run or exchange.refused)
            if got_through and self._orders.stop_of(reading.step.run) and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _REMIND_SECONDS
                give(self._path, RunCommand(reading.step.run, "watch", now()))
