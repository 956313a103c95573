"""Tells the webhook of what only the recorder can see: a repeated error, and a handoff in a run with no label."""

import time
from collections.abc import Callable

from playhead.proxy.handoff.outbox import Outbox
from playhead.recorder.observers import Stored
from playhead.schemas.runs import Attention, RunSummary

_QUIET_SECONDS = 5.0  # an SDK's next retry, or an agent's next turn, may still get over the error


class Alarms:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.outbox: Outbox | None = None
        self._clock = clock
        self._due: dict[str, tuple[float, Attention]] = {}

    def observe(self, stored: Stored) -> None:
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
