"""Finds the run of a call that has no label, in time to refuse it.

The recorder links calls too late for that, so the proxy links them as well, by the same rules. It knows only the calls
that it has linked itself. So for each conversation that is new to it, it asks the recorder which run that is part of.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping

from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.steps import StepReader
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.pieces import cut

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
