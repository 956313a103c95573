"""Runs the dashboard's replays in the background."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable

from playhead.config.home import Home
from playhead.journal.writer import JournalWriter
from playhead.replay.engine.engine import EngineAgent
from playhead.replay.run import store_report
from playhead.replay.verdict import verdict
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id

log = logging.getLogger(__name__)

_MAX_RUNNING = 4
_STOP_TIMEOUT_SECONDS = 5.0


class ForkJobs:
    """The replays that the dashboard has under way. Four can run at once."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._jobs: dict[str, _ForkJob] = {}
        self._lock = threading.Lock()

    def start(self, agent: EngineAgent) -> str:
        """Start a replay, and return the id of its new run at once."""
        with self._lock:
            if len(self._jobs) >= _MAX_RUNNING:
                raise PlayheadError(f"{_MAX_RUNNING} replays are running already. Wait for one to end, or stop one.")
            job = _ForkJob(agent, self._home, on_end=self._remove)
            self._jobs[job.run_id] = job
            job.start()
        return job.run_id

    def original_of(self, run_id: str) -> str | None:
        """Return the id of the run that a running replay is replaying. Return None once the replay has ended. By then,
        the whole replay is in the journal.
        """
        job = self._jobs.get(run_id)
        return job.agent.recorded.id if job else None

    def stop(self, run_id: str) -> None:
        """Stop a replay if it is running, and wait briefly for it to end."""
        job = self._jobs.get(run_id)
        if job:
            job.stop()

    def stop_all(self) -> None:
        for run_id in list(self._jobs):
            self.stop(run_id)

    def _remove(self, run_id: str) -> None:
        with self._lock:
            del self._jobs[run_id]


class _ForkJob:
    """One replay, with its own thread and event loop."""

    def __init__(self, agent: EngineAgent, home: Home, on_end: Callable[[str], None]) -> None:
        self.agent = agent
        self.run_id = new_id()
        self._home = home
        self._on_end = on_end
        # The task exists from the start, so that `stop` can cancel it even before the thread runs.
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._replay())
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed if the replay has just ended
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.suppress(asyncio.CancelledError):
                runner.get_loop().run_until_complete(self._task)
        except Exception:
            log.exception("the replay %s ended with an error", self.run_id)
        finally:
            self._on_end(self.run_id)

    async def _replay(self) -> None:
        config = self.agent.config
        with JournalWriter(self._home, config.journal.max_bytes) as journal:
            result = await self.agent.replay_async(journal, self.run_id)
            store_report(journal, verdict(result), config)
