"""Runs the dashboard's long, paid work in the background: replays, comparisons, proofs, fixes and judges' calls.

To add a kind, subclass `PaidWork`. A form gets its `quote`, and hands it to `services.jobs.start`. The job's page
then shows its progress, its result or its error, and can cancel it.

Jobs are kept in memory only. Work that can resume saves its own progress, so the same request continues it, even after
a restart.
"""

import abc
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.schemas.callers import Caller
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import new_id, now
from playhead.schemas.projects import DEFAULT_PROJECT, project_of, run_id_in

log = logging.getLogger(__name__)

_MAX_RUNNING = 4
_MAX_ENDED = 100
_STOP_TIMEOUT_SECONDS = 5.0
_BUDGET_CHECK_SECONDS = 1.0

JobState = Literal["running", "done", "unfinished", "cancelled", "failed"]
BudgetCheck = Callable[[str], str | None]
"""Takes a project, and describes the spent budget that forbids paid work in it, if there is one."""


class CostQuote(Struct, frozen=True, kw_only=True):
    """What a form shows before anything is spent."""

    amount: str
    """The likely cost, as text."""
    text: str
    """What the estimate rests on, in words."""
    budget: float | None = None
    """A budget that is likely to be enough. None if a model has no price, so that no budget can be enforced."""
    warnings: tuple[str, ...] = ()


class JobProgress(Struct, frozen=True):
    """How far a job has got."""

    text: str
    """The progress in one line."""
    fraction: float | None = None
    """How much of the work is done, from 0 to 1. Null if the total is not known."""


class Job(Struct, frozen=True, kw_only=True):
    """Paid work that the server does in the background."""

    id: str
    """The job's id, which names its project as a run's id does. For a replay, it is also the id of the new run."""
    kind: str
    """`replay`, `comparison`, `judge`, `proof` or `fix`."""
    title: str
    """What the job does, in words."""
    run: str | None
    """The id of the run that it is about. Null for a comparison."""
    request: Any
    """The body that started it. Post it again to resume, with a higher `budget` if that was spent."""
    form: str
    """The path of the page that starts such a job, or resumes it."""
    state: JobState = "running"
    """`running`, `done`, `unfinished` if it has only part of its result, `cancelled`, or `failed`."""
    started_at: datetime = field(default_factory=now)
    """When it started."""
    can_cancel: bool = True
    """Whether cancelling it has any effect."""
    progress: JobProgress | None = None
    """How far it has got. Null until it has something to report."""
    result: Any = None
    """Its result, once it is `done` or `unfinished`. The route that starts the job describes it."""
    error: str | None = None
    """Why it has `failed`."""


class JobCancelledError(PlayheadError):
    """The work ended early, because its job was cancelled."""


class WorkResult(NamedTuple):
    """What some work has come to. If it is not finished, the same request continues it."""

    value: object = None
    is_finished: bool = True


class JobControl(NamedTuple):
    """What running work has of its job."""

    id: str
    stop: threading.Event
    """Once this is set, the work should end soon, by raising any PlayheadError."""
    report: Callable[[JobProgress], None]


class PaidWork(abc.ABC):
    """Work that is checked and ready to start. Creating it sends nothing, and raises PlayheadError if it is invalid.

    The attributes are those of its `Job`.
    """

    kind: str
    title: str
    run_id: str | None
    request: Struct
    form: str
    can_cancel = True

    @property
    def project(self) -> str:
        """The project whose members can see the job."""
        if self.run_id is None:
            return DEFAULT_PROJECT
        return project_of(self.run_id)

    @property
    def identity(self) -> Hashable | None:
        """What makes two requests the same work, which never runs twice at once. With None, each request is new."""
        return None

    @abc.abstractmethod
    def quote(self) -> CostQuote:
        """Estimate the cost, without calling any model."""

    @abc.abstractmethod
    def run(self, control: JobControl) -> WorkResult:
        """Do the work, in a thread of its own. The message of a PlayheadError is shown to the user."""


@dataclass
class _RunningJob:
    identity: Hashable | None
    stop: threading.Event
    thread: threading.Thread
    spent_budget: str | None = None
    """Describes the budget at which the job was stopped."""


class JobRunner:
    """The jobs that are under way, and the latest that have ended. Four can run at once."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._running: dict[str, _RunningJob] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def start(self, work: PaidWork, check_budget: BudgetCheck | None = None) -> Job:
        """Start some work, and return its job at once. If the same work is running, return that job instead.

        With `check_budget`, the work does not start while a budget is spent, and is stopped once one is.
        """
        if check_budget and (spent_budget := check_budget(work.project)):
            raise PlayheadError(spent_budget)
        identity = work.identity
        with self._lock:
            if identity is not None and (same := self.find_running(identity)):
                return same
            if self._is_closed:
                raise PlayheadError("the server is shutting down. Start it again, and retry.")
            if len(self._running) >= _MAX_RUNNING:
                raise PlayheadError(f"{_MAX_RUNNING} jobs are running already. Wait for one to end, or cancel one.")

            job = Job(
                id=run_id_in(work.project, new_id()),
                kind=work.kind,
                title=work.title,
                run=work.run_id,
                request=work.request,
                form=work.form,
                can_cancel=work.can_cancel,
            )
            stop = threading.Event()
            thread = threading.Thread(target=self._run, args=(job.id, work, stop), daemon=True)
            thread.start()
            self._jobs[job.id] = job
            self._running[job.id] = _RunningJob(identity, stop, thread)
            if check_budget:
                watched = (self._running[job.id], work.project, check_budget)
                threading.Thread(target=_stop_at_budget, args=watched, daemon=True).start()
            return job

    def find(self, job_id: str) -> Job | None:
        return self._jobs.get(job_id)

    def find_running(self, identity: Hashable) -> Job | None:
        """Return the job that is doing this work, if one is."""
        with self._lock:
            for job_id, running in self._running.items():
                if running.identity == identity:
                    return self._jobs[job_id]
        return None

    def newest_first(self) -> list[Job]:
        with self._lock:
            return list(reversed(self._jobs.values()))

    def cancel(self, job_id: str) -> None:
        """Cancel a job if it is running, and wait briefly for it to end."""
        running = self._running.get(job_id)
        if running:
            _stop_jobs([running])

    def close(self) -> None:
        """Cancel all jobs, wait briefly for them to save their progress, and refuse new ones."""
        with self._lock:
            self._is_closed = True
            running = list(self._running.values())
        _stop_jobs(running)

    def _run(self, job_id: str, work: PaidWork, stop: threading.Event) -> None:
        def report(progress: JobProgress) -> None:
            with self._lock:
                self._jobs[job_id] = replace(self._jobs[job_id], progress=progress)

        try:
            result = work.run(JobControl(job_id, stop, report))
        except PlayheadError as error:
            with self._lock:
                spent_budget = self._running[job_id].spent_budget
            if spent_budget:
                self._end(job_id, "failed", error=spent_budget)
            elif stop.is_set():
                self._end(job_id, "cancelled")
            else:
                self._end(job_id, "failed", error=str(error))
        except BaseException:  # whatever ends the thread, the job must not stay `running`
            log.exception("the job %s ended with an error", job_id)
            self._end(job_id, "failed", error="Playhead had an unexpected error. The server's log has the details.")
        else:
            self._end(job_id, "done" if result.is_finished else "unfinished", result=result.value)

    def _end(self, job_id: str, state: JobState, result: object = None, error: str | None = None) -> None:
        with self._lock:
            del self._running[job_id]
            ended = [other for other in self._jobs if other not in self._running and other != job_id]
            if len(ended) >= _MAX_ENDED:
                del self._jobs[ended[0]]
            self._jobs[job_id] = replace(self._jobs[job_id], state=state, can_cancel=False, result=result, error=error)


class VisibleJobs:
    """The jobs that one caller can see. Those of other projects look as if they did not exist."""

    def __init__(self, runner: JobRunner, caller: Caller, check_budget: BudgetCheck | None = None) -> None:
        self._runner = runner
        self._caller = caller
        self._check_budget = check_budget

    def start(self, work: PaidWork) -> Job:
        """See `JobRunner.start`. The work was prepared from runs that the caller can see."""
        return self._runner.start(work, self._check_budget)

    def find(self, job_id: str) -> Job | None:
        return self._if_visible(self._runner.find(job_id))

    def find_running(self, identity: Hashable) -> Job | None:
        """Return the job that is doing this work, if one is."""
        return self._if_visible(self._runner.find_running(identity))

    def get(self, job_id: str) -> Job:
        job = self.find(job_id)
        if not job:
            raise NotFoundError(
                f"there is no job '{job_id[:100]}'. The server forgets its jobs when it restarts. "
                "Start the job again from its run's page, or from Comparisons: it resumes, and repeats no replay."
            )
        return job

    def newest_first(self) -> list[Job]:
        return [job for job in self._runner.newest_first() if self._if_visible(job)]

    def cancel(self, job_id: str) -> None:
        """See `JobRunner.cancel`."""
        if self.find(job_id):
            self._runner.cancel(job_id)

    def _if_visible(self, job: Job | None) -> Job | None:
        if job and self._caller.can_reach(project_of(job.id)):
            return job
        return None


def _stop_at_budget(job: _RunningJob, project: str, check_budget: BudgetCheck) -> None:
    """Watch a job until it ends, and stop it if a budget is spent first."""
    while not job.stop.wait(_BUDGET_CHECK_SECONDS) and job.thread.is_alive():
        with contextlib.suppress(PlayheadError):  # While the store is down, only the job's own budget holds.
            job.spent_budget = check_budget(project)
        if job.spent_budget:
            job.stop.set()


def _stop_jobs(jobs: list[_RunningJob]) -> None:
    for job in jobs:
        job.stop.set()
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    for job in jobs:
        job.thread.join(max(0.0, deadline - time.monotonic()))
