"""Observers: callbacks that the recorder runs after it has durably stored each batch.

The two observers here report what only the recorder can see, because it needs a whole run or a linked step. Metrics
and telemetry have modules of their own.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from playhead.proxy.handoffs import HandoffNotifier
from playhead.proxy.run_commands import RunCommand, RunCommandLog, append_run_command
from playhead.schemas.exchange import Event, Exchange, now
from playhead.schemas.readings import Reading
from playhead.schemas.runs import JUDGE_TAG, Attention, RunSummary
from playhead.store.database import Database
from playhead.wire.neutral import Prompt

_REPEATED_ERROR_DELAY_SECONDS = 5.0  # an SDK's next retry, or an agent's next turn, may still recover from the error
_STOP_REMINDER_SECONDS = 60


class FinishedCall(NamedTuple):
    """A call that has ended and is stored."""

    exchange: Exchange
    """The exchange. Its request's body is kept only if the body is a short MCP message."""
    reading: Reading


@dataclass
class StoredBatch:
    """What one batch has stored.

    Except for `step_ids`, it covers only live traffic, without imports and judges' runs.
    """

    database: Database
    get_prompt: Callable[[str, str], Prompt | None]
    """Returns the prompt of a model call, given its run and its step id."""
    runs: dict[str, RunSummary] = field(default_factory=dict)
    """The new summaries of the runs that changed."""
    calls: list[FinishedCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    call_starts: set[tuple[str, datetime]] = field(default_factory=set)
    """The run and the start time of each call that began."""
    step_ids: set[str] = field(default_factory=set)
    """Every step that was written."""

    def remove_judges(self) -> None:
        """Remove the judges' runs and calls, which are not the user's traffic."""
        self.runs = {run.id: run for run in self.runs.values() if JUDGE_TAG not in run.tags}
        self.calls = [call for call in self.calls if JUDGE_TAG not in call.reading.step.tags]


Observer = Callable[[StoredBatch], None]


class _PendingHandoff(NamedTuple):
    """Why a run needs a person, and the time at which its notice is to be sent."""

    due_at: float
    attention: Attention


class HandoffObserver:
    """Queues a webhook notice for each run that needs a person."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.notifier: HandoffNotifier | None = None
        """None while no webhook is configured."""
        self._clock = clock
        self._pending: dict[str, _PendingHandoff] = {}

    def observe(self, stored: StoredBatch) -> None:
        for run in stored.runs.values():
            self.update(run)

    def update(self, run: RunSummary) -> None:
        """Schedule, postpone or cancel a run's notice, according to its latest summary."""
        self._pending.pop(run.id, None)
        if run.command is not None:  # `playhead run` has its own settings, and notifies its own webhook
            return
        if not self.notifier or not run.attention:
            return
        due_at = self._clock()
        if run.attention.kind == "repeated_error":
            due_at += _REPEATED_ERROR_DELAY_SECONDS
        self._pending[run.id] = _PendingHandoff(due_at, run.attention)

    def send_due(self, force: bool = False) -> None:
        """Queue the notices whose time has come, or with `force` all that are scheduled."""
        notifier = self.notifier  # another thread may replace it
        for run, (due_at, attention) in list(self._pending.items()):
            if not force and due_at > self._clock():
                continue
            del self._pending[run]
            if notifier:
                notifier.notify(run, attention.kind, attention.message, attention.since)


class StopReminder:
    """Tells the proxy when an unlabelled call of a stopped run has got through.

    The proxy links unlabelled calls to their runs only for a while after a stop. This observer writes a `watch`
    command, which restarts that period.
    """

    def __init__(self, run_commands_file: Path) -> None:
        self._path = run_commands_file
        self._run_commands = RunCommandLog(run_commands_file)
        self._next_reminder_at = 0.0

    def observe(self, stored: StoredBatch) -> None:
        self._run_commands.refresh()
        for exchange, reading in stored.calls:
            if exchange.labels.run or exchange.refused:
                continue
            run = reading.step.run
            if self._run_commands.stop_of(run) and time.monotonic() >= self._next_reminder_at:
                self._next_reminder_at = time.monotonic() + _STOP_REMINDER_SECONDS
                append_run_command(self._path, RunCommand(run, "watch", now()))
