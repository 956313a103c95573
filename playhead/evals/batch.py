"""Runs many jobs, a few at a time: a comparison's replays, an experiment's trials, a suite's cases, or repeats."""

import asyncio
import contextlib
import enum
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from playhead.schemas.errors import PlayheadError
from playhead.session.process import ProcessResult, run_process
from playhead.session.reaper import Reaper

_JobT = TypeVar("_JobT")
_ResultT = TypeVar("_ResultT")

_POLL_SECONDS = 0.1
_SPARE_THREADS = 4  # asyncio looks up host names in the same pool that the jobs use


class ReplaysCancelledError(PlayheadError):
    """The caller's `stop` was set. The replays that had ended are saved."""

    def __init__(self) -> None:
        super().__init__("the replays were cancelled. Start them again with the same options to resume.")


def raise_if_stopped(stop: threading.Event | None) -> None:
    """Raise ReplaysCancelledError if `stop` is set. Called from `on_poll`, that cancels a batch."""
    if stop and stop.is_set():
        raise ReplaysCancelledError


class JobAdmission(enum.Enum):
    """Whether the next job of a batch may start."""

    START = enum.auto()
    """Start it as soon as the concurrency allows."""

    WAIT = enum.auto()
    """Ask again later. This is valid only while another job is running."""

    STOP = enum.auto()
    """Start no more jobs, and let the running ones finish."""


@overload
def run_batch(
    jobs: Iterable[_JobT],
    run_job: Callable[[_JobT], Coroutine[Any, Any, _ResultT]],
    *,
    concurrency: int,
    admit: Callable[[_JobT, Sequence[_JobT]], JobAdmission] | None = None,
    on_result: Callable[[_ResultT], None] | None = None,
    on_poll: Callable[[Sequence[_JobT]], None] | None = None,
    cleanup: Callable[[], Awaitable[None]] | None = None,
) -> list[_ResultT]: ...


@overload
def run_batch(
    jobs: Iterable[_JobT],
    run_job: Callable[[_JobT], _ResultT],
    *,
    admit: Callable[[_JobT, Sequence[_JobT]], JobAdmission] | None = None,
    on_result: Callable[[_ResultT], None] | None = None,
) -> list[_ResultT]: ...


def run_batch(
    jobs: Iterable[_JobT],
    run_job: Callable[[_JobT], Any],
    *,
    concurrency: int = 1,
    admit: Callable[[_JobT, Sequence[_JobT]], JobAdmission] | None = None,
    on_result: Callable[[Any], None] | None = None,
    on_poll: Callable[[Sequence[_JobT]], None] | None = None,
    cleanup: Callable[[], Awaitable[None]] | None = None,
) -> list[Any]:
    """Start the jobs in order, and return the results of the jobs that ran, in the same order.

    If a job or a callback raises an exception, or the user presses Ctrl-C, the running jobs are cancelled and the
    exception propagates. All callbacks are called in the calling thread.

    Args: jobs: What to run. run_job: Runs one job. Calls of an async function share one event loop, and each can get a
    thread from `asyncio.to_thread`. A plain function is called in the calling thread, one job at a time and with no
    event loop running, which suits a job that handles signals itself. concurrency: The most jobs that run at once.
    admit: Gets the next job and the running jobs, and decides whether the next job may start. Use it to enforce a
    budget or a stop. It may be asked about the same job many times. on_result: Gets each result as soon as its job
    ends. on_poll: Gets the running jobs whenever a job has ended, and at least ten times a second. cleanup: Runs last
    on the event loop, however the batch ended. A thread cannot be cancelled, and the batch waits for its threads, so
    `cleanup` must end whatever the threads are waiting for.
    """
    with open_batch_loop(concurrency, cleanup) as loop:
        return loop.run(jobs, run_job, admit=admit, on_result=on_result, on_poll=on_poll)


@dataclass(frozen=True)
class BatchLoop:
    """An event loop that runs one batch after another, for a caller whose next jobs depend on the last results."""

    runner: asyncio.Runner
    concurrency: int

    def run(
        self,
        jobs: Iterable[_JobT],
        run_job: Callable[[_JobT], Any],
        *,
        admit: Callable[[_JobT, Sequence[_JobT]], JobAdmission] | None = None,
        on_result: Callable[[Any], None] | None = None,
        on_poll: Callable[[Sequence[_JobT]], None] | None = None,
    ) -> list[Any]:
        """Run one batch, as `run_batch` does."""
        batch = _Batch(self.runner, run_job, self.concurrency, admit, on_result, on_poll)
        try:
            return batch.run(jobs)
        finally:
            self.runner.run(batch.cancel_running())


@contextlib.contextmanager
def open_batch_loop(concurrency: int, cleanup: Callable[[], Awaitable[None]] | None = None) -> Iterator[BatchLoop]:
    """Open an event loop for several batches. The arguments are those of `run_batch`."""
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(ThreadPoolExecutor(concurrency + _SPARE_THREADS))
        try:
            yield BatchLoop(runner, concurrency)
        finally:
            if cleanup:
                runner.get_loop().run_until_complete(cleanup())


@dataclass
class _Batch(Generic[_JobT]):
    """The state of one call of `run_batch`. Its event loop runs only while it waits for jobs."""

    runner: asyncio.Runner
    run_job: Callable[[_JobT], Any]
    concurrency: int
    admit: Callable[[_JobT, Sequence[_JobT]], JobAdmission] | None
    on_result: Callable[[Any], None] | None
    on_poll: Callable[[Sequence[_JobT]], None] | None
    # A job's position in the batch is the key of all three.
    _running: dict[int, _JobT] = field(default_factory=dict)
    _tasks: dict[int, asyncio.Task[Any]] = field(default_factory=dict)
    _results: dict[int, Any] = field(default_factory=dict)

    def run(self, jobs: Iterable[_JobT]) -> list[Any]:
        for position, job in enumerate(jobs):
            if not self._wait_for_turn(job):
                break
            self._start(position, job)
        while self._running:
            self._poll()
        return [self._results[position] for position in sorted(self._results)]

    def _wait_for_turn(self, job: _JobT) -> bool:
        """Wait until the job may start. Return False if it never will."""
        while True:
            admission = JobAdmission.START
            if self.admit:
                admission = self.admit(job, list(self._running.values()))
            if admission is JobAdmission.STOP:
                return False
            if admission is JobAdmission.START and len(self._running) < self.concurrency:
                return True
            self._poll()

    def _start(self, position: int, job: _JobT) -> None:
        returned = self.run_job(job)
        if asyncio.iscoroutine(returned):
            self._running[position] = job
            self._tasks[position] = self.runner.get_loop().create_task(returned)
        else:
            self._finish(position, returned)

    def _poll(self) -> None:
        """Let the jobs run until one ends or a moment has passed, and collect the results."""
        self.runner.run(self._wait_for_any())
        ended = [position for position, task in self._tasks.items() if task.done()]
        for position in ended:
            del self._running[position]
            self._finish(position, self._tasks.pop(position).result())
        if self.on_poll:
            self.on_poll(list(self._running.values()))

    async def _wait_for_any(self) -> None:
        await asyncio.wait(self._tasks.values(), timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def _finish(self, position: int, result: Any) -> None:
        self._results[position] = result
        if self.on_result:
            self.on_result(result)

    async def cancel_running(self) -> None:
        """Cancel the jobs that are still running, and wait until they have unwound."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


class BatchProcesses:
    """Runs programs for the jobs of a batch, in `folder`, so that all of them can be ended at once."""

    def __init__(self, folder: Path | None = None, reaper: Reaper | None = None) -> None:
        self._folder = folder
        self._reaper = reaper
        self._stop = threading.Event()

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        timeout_seconds: float,
        stdin: bytes = b"",
        may_leave_children: bool = False,
    ) -> ProcessResult:
        """Run a program to its end, as `run_process` does. This blocks, so call it in a thread."""
        return run_process(
            command,
            environment,
            timeout_seconds=timeout_seconds,
            folder=self._folder,
            stdin=stdin,
            stop=self._stop,
            reaper=self._reaper,
            may_leave_children=may_leave_children,
        )

    def stop(self) -> None:
        """End the running programs. Each current or later call of `run` raises `ProcessStoppedError`."""
        self._stop.set()
