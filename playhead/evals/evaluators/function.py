"""The evaluator that calls a Python function of the user's.

The function runs in worker processes, so that a hang, a crash or a leak cannot harm the process that applies it. A
worker is reused, so whatever the user's file loads is loaded once and not for each run.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from playhead.analysis.formatting import shorten
from playhead.client.shim.pipes import shell_exit_code
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.function_worker import FunctionReply
from playhead.evals.evaluators.score import RunScore
from playhead.evals.scorers import Sample, ScoreResult
from playhead.journal.scrub import Scrubber
from playhead.replay.api import view_run
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NOTE_LENGTH
from playhead.schemas.outcome import Outcome
from playhead.schemas.settings import EvaluatorSettings
from playhead.session.reaper import Reaper

_MAX_REPLY_BYTES = 2**24


@dataclass(eq=False)
class _FunctionWorker:
    """A process that has loaded the user's file."""

    process: asyncio.subprocess.Process
    file_version: int
    """When that file had last been changed."""

    async def ask(self, request: bytes) -> FunctionReply:
        """Send a pickled run, and wait for the reply."""
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(request)
        line = await self.process.stdout.readline()
        if line.endswith(b"\n"):
            return jsontext.decode(line, FunctionReply)
        exit_code = shell_exit_code(await self.process.wait())
        return FunctionReply(error=f"ended its process, which exited with {exit_code}")

    def kill(self) -> None:
        """Kill the process, with all that it has started."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)


class FunctionEvaluator(Evaluator):
    """Calls `python` once for each run."""

    def __init__(
        self, name: str, settings: EvaluatorSettings, environment: Mapping[str, str], scrubber: Scrubber
    ) -> None:
        super().__init__(name, settings)
        self._reference = settings.python or ""
        file, _, self._function_name = self._reference.rpartition(":")
        self._file = Path(file)
        if not self._file.is_file():
            raise PlayheadError(f"there is no file {file}. The path starts at the folder of the settings file.")

        self._environment = environment
        self._scrubber = scrubber
        self._workers: set[_FunctionWorker] = set()
        self._idle_workers: list[_FunctionWorker] = []
        self._reaper: Reaper | None = None
        self._cleanup = contextlib.ExitStack()

    async def score(self, sample: Sample) -> ScoreResult:
        request = await asyncio.to_thread(_pickle_run, sample)
        try:
            reply = await self._call(request)
        except TimeoutError:
            reply = FunctionReply(error=f"had not returned after {self.settings.timeout_seconds:g} s")
        except (OSError, ValueError) as error:
            reply = FunctionReply(error=f"could not be called: {error}")
        if reply.score is None:
            return ScoreResult.error(self._clean(f"{self._function_name} {reply.error}"))
        return self._to_result(reply.score, sample)

    async def _call(self, request: bytes) -> FunctionReply:
        worker = await self._take_worker()
        try:
            async with asyncio.timeout(self.settings.timeout_seconds):
                reply = await worker.ask(request)
        except BaseException:
            await self._end_worker(worker)
            raise
        self._idle_workers.append(worker)
        return reply

    async def _take_worker(self) -> _FunctionWorker:
        """Return an idle worker that is alive and has the latest version of the file, or else a new one."""
        file_version = self._file.stat().st_mtime_ns
        while self._idle_workers:
            worker = self._idle_workers.pop()
            if worker.process.returncode is None and worker.file_version == file_version:
                return worker
            await self._end_worker(worker)

        if self._reaper is None:
            self._reaper = self._cleanup.enter_context(Reaper())
        # -P keeps the user's folder off the import path, since it may have a file with the name of a library.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "playhead.evals.evaluators.function_worker", self._reference),
            cwd=self.settings.cwd,
            env=self._environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            limit=_MAX_REPLY_BYTES,
            start_new_session=True,
        )
        self._reaper.watch(process.pid)
        worker = _FunctionWorker(process, file_version)
        self._workers.add(worker)
        return worker

    async def _end_worker(self, worker: _FunctionWorker) -> None:
        if worker not in self._workers:
            return
        self._workers.remove(worker)
        worker.kill()
        assert self._reaper
        self._reaper.forget(worker.process.pid)
        await worker.process.wait()

    def _to_result(self, score: RunScore, sample: Sample) -> ScoreResult:
        passed = score.ok
        note = self._clean(score.note)
        pass_mark = self.settings.pass_mark
        if passed is None and score.value is not None and pass_mark is not None:
            passed = score.value >= pass_mark
            note = note or f"the value is {score.value:g}, and the pass mark is {pass_mark:g}"
        outcome = {True: Outcome.PASSED, False: Outcome.FAILED, None: Outcome.INCONCLUSIVE}[passed]
        return ScoreResult(outcome, (note,), value=score.value, step=sample.step_id(score.step), unsure=score.unsure)

    def _clean(self, text: str) -> str:
        return shorten(self._scrubber.scrub_text(text, is_error=True), MAX_NOTE_LENGTH)

    async def close(self) -> None:
        self._idle_workers.clear()
        for worker in list(self._workers):
            await self._end_worker(worker)
        await asyncio.to_thread(self._cleanup.close)


def _pickle_run(sample: Sample) -> bytes:
    """Pickle what the function gets. Only Playhead writes pickles here; the worker replies in JSON."""
    assert sample.run
    assert sample.recording is not None
    return pickle.dumps(sample.replay or view_run(sample.run, sample.recording))
