"""The replays that a server has under way."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable

from playhead.journal.writer import JournalWriter
from playhead.replay.engine.engine import EngineReplay
from playhead.replay.replaying import store_report
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id
from playhead.schemas.home import Home

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 4
_STOP_SECONDS = 5.0


class _ForkJob:
    def __init__(self, replay: EngineReplay, home: Home, ended: Callable[[str], None]) -> None:
        self.run = new_id()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._play(replay, home))
        self.thread = threading.Thread(target=self._work, args=(ended,), daemon=True)

    async def _play(self, replay: EngineReplay, home: Home) -> None:
        with JournalWriter(home, replay.config.journal.max_bytes) as journal:
            store_report(journal, (await replay.play_as(self.run, journal)).report, replay.config)

    def _work(self, ended: Callable[[str], None]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.suppress(asyncio.CancelledError):
                runner.get_loop().run_until_complete(self._task)
        except Exception:
            log.exception("the replay %s broke off", self.run)
        finally:
            ended(self.run)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has just ended
            self._loop.call_soon_threadsafe(self._task.cancel)
        self.thread.join(_STOP_SECONDS)


class ForkJobs:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._jobs: dict[str, _ForkJob] = {}
        self._originals: dict[str, str] = {}
        self._mutex = threading.Lock()

    def start(self, replay: EngineReplay) -> str:
        """Returns the id of the new run at once."""
        with self._mutex:
            if len(self._jobs) >= _MOST_AT_ONCE:
                raise PlayheadError(f"{_MOST_AT_ONCE} replays are running already. Wait for one to end, or stop one.")
            job = _ForkJob(replay, self._home, self._forget)
            self._jobs[job.run], self._originals[job.run] = job, replay.recorded.id
            job.thread.start()
        return job.run

    def original_of(self, run: str) -> str | None:
        """None unless that replay is still running. Once it is not, all of it is in the journal."""
        return self._originals.get(run)

    def stop(self, run: str) -> None:
        if job := self._jobs.get(run):
            job.stop()

    def stop_all(self) -> None:
        for run in list(self._jobs):
            self.stop(run)

    def _forget(self, run: str) -> None:
        with self._mutex:
            del self._jobs[run], self._originals[run]
