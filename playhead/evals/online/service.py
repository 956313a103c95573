"""Applies one evaluator in the background of `serve`, to each matching run once it has gone quiet.

The store is the only lasting state: each attempt is an event of its run. This module keeps just a schedule, which it
rebuilds from the store when it starts.
"""

import asyncio
import heapq
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

from playhead.evals.online.budget import JudgeBudget, start_of_day
from playhead.evals.online.runner import EvaluationJob, EvaluationRunner, JudgeBudgetError
from playhead.evals.online.selection import AttemptHistory, is_in_sample, is_live
from playhead.formats.recording import Recording
from playhead.schemas.errors import PlayheadError
from playhead.schemas.evaluations import ActiveRun, Evaluated
from playhead.schemas.exchange import now
from playhead.schemas.runs import RunSummary

log = logging.getLogger(__name__)

CONCURRENCY = 4
"""How many runs one evaluator works on at a time."""

_MAX_AGE = timedelta(days=7)  # an older run is left to `playhead evaluate`
_MAX_CRASHES = 3
_POLL_OVERLAP = timedelta(minutes=1)  # another instance's clock may be behind, or its insert slow
_ERROR_DELAY = timedelta(seconds=30)
_CLAIM_MARGIN = timedelta(minutes=5)
_MIN_POLL_SECONDS = 1
_MAX_POLL_SECONDS = 15
_WARNING_INTERVAL_SECONDS = 600


class EvaluationStore(Protocol):
    """What the service reads from the store. Each method blocks, and raises PlayheadError while the store is down."""

    def find_unevaluated(self, evaluator: str, tags: Mapping[str, str], stored_since: datetime) -> list[ActiveRun]: ...

    def get_attempts(self, evaluator: str, runs: Sequence[str]) -> dict[str, list[Evaluated]]: ...

    def get_spending(self, evaluator: str, since: datetime) -> float: ...

    def find_summary(self, run: str) -> RunSummary | None: ...

    def get_recording(self, run: str) -> Recording: ...


@dataclass(frozen=True)
class ServeInstance:
    """What the evaluators of one `serve` share."""

    id: str
    store: EvaluationStore
    is_caught_up: Callable[[], bool]
    """Whether the recorder keeps up with the journal. If not, the store may lack a run's end or an earlier attempt."""
    claim_seconds: float = 0.0
    """How long it takes for other instances to see that an attempt has started. 0 if the store is not shared."""


class _ClaimLostError(Exception):
    """Another instance started on the run first."""


class EvaluatorService:
    """Watches the store for one evaluator. It leaves alone the runs that were already quiet at `added_at`."""

    def __init__(self, runner: EvaluationRunner, instance: ServeInstance, added_at: datetime) -> None:
        self._runner = runner
        self._name = runner.name
        self._settings = runner.settings
        self._instance = instance
        self._store = instance.store
        self._idle = timedelta(seconds=self._settings.idle_seconds)
        self._active_since = added_at - self._idle

        self._polled_at = max(self._active_since, now() - _MAX_AGE)
        self._last_found: set[ActiveRun] = set()
        self._schedule: dict[str, datetime] = {}  # when to look at each run next
        self._running: dict[str, asyncio.Task[None]] = {}
        self._paused_until = now()
        self._budget: JudgeBudget | None = None
        self._budget_day: datetime | None = None
        self._next_warning_at: dict[str, float] = {}

    async def run(self) -> None:
        """Evaluate runs until this task is cancelled."""
        interval = min(max(self._settings.idle_seconds / 4, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        try:
            while True:
                await asyncio.gather(self.work(interval), asyncio.sleep(interval))
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)
            await self._runner.evaluator.close()

    async def work(self, max_seconds: float) -> None:
        """Look for runs that have changed, and evaluate those that are due.

        This returns when none is left or the time is up. Evaluations that have started go on in the background.
        """
        if not await self._poll():
            return
        deadline = time.monotonic() + max_seconds
        while (time_left := deadline - time.monotonic()) > 0:
            self._running = {run: task for run, task in self._running.items() if not task.done()}
            self._start_due_runs()
            if not self._running:
                return
            await asyncio.wait(self._running.values(), timeout=time_left, return_when=asyncio.FIRST_COMPLETED)

    async def _poll(self) -> bool:
        """Schedule the runs that have changed. Returns whether the store is up to date."""
        polled_at = now()
        if not await asyncio.to_thread(self._instance.is_caught_up):
            return False
        try:
            since = self._polled_at - _POLL_OVERLAP
            found = await asyncio.to_thread(self._store.find_unevaluated, self._name, self._settings.tags, since)
        except PlayheadError as error:
            self._warn("store", f"cannot read the store: {error}")
            return False

        for run in found:
            is_wanted = run.ended_at >= self._active_since and is_in_sample(run.id, self._settings)
            if is_wanted and run not in self._last_found:
                self._schedule[run.id] = run.ended_at + self._idle
        self._last_found = set(found)
        self._polled_at = polled_at
        return True

    def _start_due_runs(self) -> None:
        """Fill the free places, with the newest runs first, so that a backlog does not hide what is happening now."""
        current_time = now()
        if current_time < self._paused_until:
            return
        due = [(at, run) for run, at in self._schedule.items() if at <= current_time and run not in self._running]
        for due_at, run in heapq.nlargest(CONCURRENCY - len(self._running), due):
            del self._schedule[run]
            self._running[run] = asyncio.create_task(self._handle(run, due_at))

    async def _handle(self, run: str, due_at: datetime) -> None:
        """Evaluate a run if it is due, and schedule it again if anything is left to do."""
        next_look: datetime | None = None
        try:
            next_look = await self._evaluate_if_due(run)
        except JudgeBudgetError as error:
            self._warn("budget", f"leaves runs for the next UTC day: {error}")
            next_look = start_of_day() + timedelta(days=1)
        except _ClaimLostError:
            next_look = now()
        except PlayheadError as error:
            self._warn("store", f"cannot go on for now: {error}")
            self._paused_until = now() + _ERROR_DELAY
            next_look = due_at
        except Exception:
            log.exception("evaluator %s could not handle run %s", self._name, run)
        if next_look:
            self._schedule.setdefault(run, next_look)

    async def _evaluate_if_due(self, run: str) -> datetime | None:
        """Returns when to look at the run again, or None if there is no need until it changes."""
        summary = await asyncio.to_thread(self._store.find_summary, run)
        if not summary or summary.ended_at < now() - _MAX_AGE:
            return None
        if is_live(summary):
            return None
        if summary.ended_at + self._idle > now():
            return summary.ended_at + self._idle

        history = await self._load_history(summary)
        if history.is_finished:
            return None
        if wait := history.find_wait(self._instance.id, now()):
            return wait

        job = EvaluationJob(await asyncio.to_thread(self._store.get_recording, run), history)
        if history.count_starts_by(self._instance.id) >= _MAX_CRASHES:
            self._runner.record_no_verdict(job, f"the evaluation was cut off {_MAX_CRASHES} times")
            return None

        row = await self._runner.evaluate(job, await self._load_budget(), lambda: self._claim(job, summary))
        if row.outcome != "no_verdict":
            return None
        self._warn("no verdict", f"gave no verdict on run {run}: {row.reason}")
        return history.plan_retry(now())  # the recorded attempt says whether there is to be a retry

    async def _claim(self, job: EvaluationJob, summary: RunSummary) -> None:
        """Record that an attempt has started. Raises _ClaimLostError if another instance was first."""
        expires_at = now() + timedelta(seconds=self._settings.timeout_seconds) + _CLAIM_MARGIN
        self._runner.record_start(job, self._instance.id, expires_at)
        if not self._instance.claim_seconds:
            return
        await asyncio.sleep(self._instance.claim_seconds)
        history = await self._load_history(summary)
        if history.is_finished or history.find_wait(self._instance.id, now()):
            raise _ClaimLostError

    async def _load_history(self, run: RunSummary) -> AttemptHistory:
        attempts = await asyncio.to_thread(self._store.get_attempts, self._name, [run.id])
        return AttemptHistory(attempts[run.id], run.step_count)

    async def _load_budget(self) -> JudgeBudget | None:
        """Return today's budget, with what earlier processes, commands and other instances have spent of it."""
        ceiling = self._settings.day_budget_usd
        if ceiling is None:
            return None
        day = start_of_day()
        stored_usd = await asyncio.to_thread(self._store.get_spending, self._name, day)
        if not self._budget or self._budget_day != day:
            self._budget = JudgeBudget("day_budget_usd", ceiling)
            self._budget_day = day
        self._budget.spent = max(self._budget.spent, stored_usd)
        return self._budget

    def _warn(self, topic: str, message: str) -> None:
        """Log a problem, unless one of its kind was logged in the last few minutes."""
        if time.monotonic() >= self._next_warning_at.get(topic, 0):
            self._next_warning_at[topic] = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning("evaluator %s %s", self._name, message)
