"""What an experiment has done and spent so far, and the budget that limits its spending."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_count, format_list
from playhead.evals.experiments.experiment import Experiment, PlannedTrial, TrialKey
from playhead.evals.experiments.report import Trial
from playhead.evals.experiments.traffic import TrialUsage
from playhead.evals.resume import read_progress
from playhead.formats.files import atomic_write
from playhead.journal.folder import try_lock
from playhead.replay.budget import CostBudget
from playhead.replay.call_budget import charged_cost
from playhead.replay.progress_file import append_progress
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange, new_id
from playhead.wire.requests import PromptReader, read_requested_model


class TrialRecord(Struct, frozen=True, omit_defaults=True):
    """A trial as the progress file stores it."""

    trial: Trial
    traffic: TrialUsage
    is_near: bool = False
    """The answer failed, but has the expected text among other words."""
    stdout: bytes | None = None
    """The answer, until the check has judged it. A repaired check can then judge the answer without running the agent
    again.
    """
    tape: str | None = None
    """The trial's run, which is kept for as long as `stdout`, since the check gets that too."""

    @property
    def key(self) -> TrialKey:
        return TrialKey(self.trial.task, self.trial.variant, self.trial.repeat)


class TrialAverage(Struct, frozen=True):
    """The mean time and cost of one variant's trials."""

    seconds: float | None
    cost_usd: float | None


class _ExperimentProgressLine(Struct, omit_defaults=True):
    """A line of the progress file: the start of a command, a change to warn of, the cost of a call, or a trial."""

    id: str = ""
    fixed: dict[str, str] | None = None
    watched: dict[str, str] | None = None
    change: str = ""
    spent: float | None = 0.0  # None for a call of unknown cost
    done: TrialRecord | None = None


class ExperimentProgress:
    """The trials and spending of an unfinished experiment. They are saved as they happen, so that it can resume.

    Creating it writes nothing. It raises PlayheadError if the experiment has changed too much to resume.
    """

    def __init__(self, experiment: Experiment, is_fresh: bool) -> None:
        self.id = new_id()
        self.done: dict[TrialKey, TrialRecord] = {}
        self.spent = 0.0
        self.max_call_cost = 0.0
        self.unpriced_calls = 0
        self.changes: list[str] = []
        """What has changed midway, for the report to warn of."""

        self._experiment = experiment
        self._path = _state_path(experiment, ".jsonl")
        self._lock = threading.Lock()
        self._fixed = experiment.fixed_fingerprints()
        self._watched = experiment.watched_fingerprints()

        lines = [] if is_fresh else self._read_usable_lines()
        self._is_resumed = bool(lines)
        for line in lines:
            self._apply(line)
        self.new_changes = self._find_changes(lines)
        """What has changed since the experiment last ran. `begin` adds it to `changes`."""

    def _read_usable_lines(self) -> list[_ExperimentProgressLine]:
        lines = list(read_progress(self._path, _ExperimentProgressLine))
        if any(line.done for line in lines):
            return lines
        # With no trial done, any change is allowed. If nothing changed, the earlier spending still counts.
        if lines and lines[0].fixed == self._fixed:
            return [line for line in lines if line.spent]
        return []

    def _find_changes(self, lines: Sequence[_ExperimentProgressLine]) -> list[str]:
        trials = format_count(len(self.done), "trial")
        first_fixed = next((line.fixed for line in lines if line.fixed), {})
        if changed := _changed_keys(first_fixed, self._fixed):
            raise PlayheadError(
                f"{self._experiment.path} is unfinished, and {format_list(changed)} changed after {trials}. "
                "Trials from before and after cannot be compared. Undo the change, or start over with --fresh."
            )
        last_watched = next((line.watched for line in reversed(lines) if line.watched), {})
        return [f"{name} changed after {trials}" for name in _changed_keys(last_watched, self._watched)]

    def rounds_left(self, task_limit: int | None) -> Iterator[list[PlannedTrial]]:
        """Yield the trials that still have to run, round by round, for the first `task_limit` tasks."""
        chosen_tasks: set[str] = set()
        for trials in self._experiment.rounds():
            task = trials[0].task.id
            if task_limit is None or len(chosen_tasks) < task_limit:
                chosen_tasks.add(task)
            left = [trial for trial in trials if self._needs_to_run(trial.key)]
            if left and task in chosen_tasks:
                yield left

    def _needs_to_run(self, key: TrialKey) -> bool:
        if key not in self.done or self.failed_on_provider(key):
            return True
        return self._experiment.measure is not None and self.done[key].trial.passed is None

    def failed_on_provider(self, key: TrialKey) -> bool:
        return key in self.done and bool(self.done[key].trial.provider_error)

    def has_saved_answer(self, key: TrialKey) -> bool:
        """Return whether a trial needs only its check, and so will cost nothing."""
        return key in self.done and self.done[key].stdout is not None

    def begin(self) -> None:
        """Start saving. An old file is removed unless the experiment resumes from it."""
        if not self._is_resumed:
            self._path.unlink(missing_ok=True)
        self._append(_ExperimentProgressLine(id=self.id, fixed=self._fixed, watched=self._watched))
        for change in self.new_changes:
            self._append(_ExperimentProgressLine(change=change))

    def save_call_cost(self, cost: float | None) -> None:
        self._append(_ExperimentProgressLine(spent=cost))

    def save_trial(self, record: TrialRecord) -> None:
        self._append(_ExperimentProgressLine(done=record))

    def finish(self, averages: dict[str, TrialAverage]) -> None:
        """Remove the progress of a complete experiment, and keep each variant's averages for later forecasts.

        The same command then measures anew, because the agent may have changed in ways that no fingerprint shows.
        """
        with atomic_write(_state_path(self._experiment, ".json"), 0o600) as file:
            file.write(jsontext.dumps(averages))
        self._path.unlink(missing_ok=True)

    def _append(self, line: _ExperimentProgressLine) -> None:
        with self._lock:
            self._apply(line)
            append_progress(self._path, line)

    def _apply(self, line: _ExperimentProgressLine) -> None:
        if line.id:
            self.id = line.id
        if line.change:
            self.changes.append(line.change)
        if line.done:
            self.done[line.done.key] = line.done
        if line.spent is None:
            self.unpriced_calls += 1
        else:
            self.spent += line.spent
            self.max_call_cost = max(self.max_call_cost, line.spent)


def _changed_keys(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [key for key in new if key in old and old[key] != new[key]]


@contextlib.contextmanager
def lock_experiment(experiment: Experiment) -> Iterator[None]:
    """Keep other processes from running the same experiment, which would pay for each trial twice."""
    path = _state_path(experiment, ".lock")
    experiment.context.home.create()
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        lock = try_lock(path)
    except OSError as error:
        raise PlayheadError(f"cannot write to {path.parent}: {error.strerror}. Check PLAYHEAD_HOME.") from None
    if not lock:
        raise PlayheadError(f"another process is running {experiment.path}. Wait for it, or stop it first.")
    try:
        yield
    finally:
        lock.release()


def read_last_averages(experiment: Experiment) -> dict[str, TrialAverage]:
    """Return each variant's averages from the last time that this file ran to its end, if it ever did."""
    try:
        return jsontext.decode(_state_path(experiment, ".json").read_bytes(), dict[str, TrialAverage])
    except (OSError, ValueError, msgspec.ValidationError):
        return {}


def _state_path(experiment: Experiment, suffix: str) -> Path:
    name = short_hash(str(experiment.path.resolve()))
    return experiment.context.home.experiments / f"{name}{suffix}"


class ExperimentBudget(CostBudget):
    """Counts the cost of each call as it ends, and decides whether another call may be sent. It is thread-safe.

    A call is admitted if the budget can pay for it and for the calls in flight, each at the cost of the most expensive
    call so far. So the budget is overrun only by what the last calls cost beyond that. With no ceiling, it only counts.
    """

    def __init__(self, ceiling: float | None, progress: ExperimentProgress) -> None:
        super().__init__(ceiling, progress)
        self.problem: str | None = None
        """Why the experiment cannot go on: a call had no price, or its cost could not be saved."""
        self._progress = progress
        self._lock = threading.Lock()
        self._in_flight: set[str] = set()
        self._reader = PromptReader()

    def admit(self, call_id: str) -> bool:
        """Return whether a call may be sent. If so, it is in flight until `settle`."""
        with self._lock:
            worst_case = (len(self._in_flight) + 1) * self._progress.max_call_cost
            if self.ceiling and (self.problem or not self.has_room_for(worst_case)):
                self.has_run_out = True
                return False
            self._in_flight.add(call_id)
            return True

    def settle(self, exchange: Exchange) -> None:
        """Charge a call that has ended."""
        with self._lock:
            cost = charged_cost(exchange, self._reader)
            if cost is None and self.ceiling:
                self.problem = explain_missing_price(_model_name(exchange))
            try:
                if cost != 0:
                    self._progress.save_call_cost(cost)
            except PlayheadError as error:
                self.problem = str(error)
            self._in_flight.discard(exchange.id)


def _model_name(exchange: Exchange) -> str:
    if exchange.attempts and exchange.attempts[-1].model:
        return exchange.attempts[-1].model
    return read_requested_model(exchange.request) or ""


def explain_missing_price(model: str) -> str:
    name = model[:200]
    return f'the budget cannot be enforced, because no price is known for {name}. Add it under [prices."{name}"].'
