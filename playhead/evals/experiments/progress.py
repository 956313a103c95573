"""Counts what each call costs as it ends, and holds an experiment to its budget.

What an unfinished experiment has done and spent, so that the same command goes on where it was interrupted.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_count, format_list
from playhead.analysis.pricing import actual_spend
from playhead.evals.experiments.experiment import Experiment, Key
from playhead.evals.experiments.metrics import TrialUsage
from playhead.evals.experiments.report import Trial
from playhead.evals.resume import append_progress, read_progress
from playhead.formats.files import atomic_write
from playhead.journal.assembler import ExchangeAssembler
from playhead.journal.entries import (
    AttemptEntry,
    EndEntry,
    Entry,
    RequestEntry,
    ResponseEntry,
    Sink,
)
from playhead.journal.folder import try_lock
from playhead.proxy.transports.base import DecliningResponder, PreparedCall, Transport, WrappingTransport
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import ABORT_FAULTS, Exchange, Fault, Response, new_id
from playhead.wire.requests import PromptReader, asked_model


class TrialRecord(Struct, frozen=True, omit_defaults=True):
    trial: Trial
    traffic: TrialUsage
    is_near: bool = False
    stdout: bytes | None = None  # until the check has judged it

    @property
    def key(self) -> Key:
        return self.trial.task, self.trial.variant, self.trial.repeat


class TrialAverage(Struct, frozen=True):
    """A trial of one variant, on average."""

    seconds: float | None
    cost_usd: float | None


class _ExperimentProgressLine(Struct, omit_defaults=True):
    id: str = ""
    fixed: dict[str, str] | None = None
    watched: dict[str, str] | None = None
    change: str = ""
    spent: float | None = 0.0
    done: TrialRecord | None = None


class ExperimentProgress:
    """Raises PlayheadError if the experiment is no longer the one that was begun."""

    def __init__(self, experiment: Experiment, is_fresh: bool) -> None:
        self._experiment = experiment
        self._path = _path_of(experiment, ".jsonl")
        self._mutex = threading.Lock()
        self.id, self.spent, self.dearest_call, self.unpriced_calls = new_id(), 0.0, 0.0, 0
        self.done: dict[Key, TrialRecord] = {}
        self.changes: list[str] = []
        self._fixed, self._watched = experiment.fixed_terms(), experiment.watched_terms()
        lines = [] if is_fresh else list(read_progress(self._path, _ExperimentProgressLine))
        if not any(line.done for line in lines):  # there is nothing to mix up, but what was spent is spent
            lines = [line for line in lines if line.spent and any(one.fixed == self._fixed for one in lines[:1])]
        for line in lines:
            self._take(line)
        self._is_new = not lines
        fixed = next((line.fixed for line in lines if line.fixed), self._fixed)
        watched = next((line.watched for line in reversed(lines) if line.watched), self._watched)
        done = format_count(len(self.done), "trial")
        if changed := [name for name, value in self._fixed.items() if fixed.get(name, value) != value]:
            raise PlayheadError(
                f"{experiment.path} is unfinished, and {format_list(changed)} changed after {done}. "
                "Trials from before and after cannot be compared. Undo the change to go on, "
                "or start over with --fresh."
            )
        changed = [name for name, value in self._watched.items() if watched.get(name, value) != value]
        self.new_changes = [f"{name} changed after {done}" for name in changed]

    def begin(self) -> None:
        if self._is_new:
            self._path.unlink(missing_ok=True)
        self._append(_ExperimentProgressLine(id=self.id, fixed=self._fixed, watched=self._watched))
        for change in self.new_changes:
            self._append(_ExperimentProgressLine(change=change))

    def note_call(self, cost: float | None) -> None:
        self._append(_ExperimentProgressLine(spent=cost))

    def note_trial(self, done: TrialRecord) -> None:
        self._append(_ExperimentProgressLine(done=done))

    def finish(self, usual: dict[str, TrialAverage]) -> None:
        """The same command then measures anew, since the agent may have changed in ways that no hash shows."""
        with atomic_write(_path_of(self._experiment, ".json"), 0o600) as file:
            file.write(jsontext.dumps(usual))
        self._path.unlink(missing_ok=True)

    def _take(self, line: _ExperimentProgressLine) -> None:
        self.id = line.id or self.id
        self.spent, self.dearest_call = self.spent + (line.spent or 0), max(self.dearest_call, line.spent or 0)
        self.unpriced_calls += line.spent is None
        self.changes += [line.change] * bool(line.change)
        if line.done:
            self.done[line.done.key] = line.done

    def _append(self, line: _ExperimentProgressLine) -> None:
        with self._mutex:
            self._take(line)
            append_progress(self._path, line)


@contextlib.contextmanager
def held(experiment: Experiment) -> Iterator[None]:
    """Two processes on one experiment would pay for each trial twice."""
    path = _path_of(experiment, ".lock")
    experiment.surroundings.home.create()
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


def last_time(experiment: Experiment) -> dict[str, TrialAverage]:
    """By variant, from when this file last ran to its end."""
    with contextlib.suppress(OSError, ValueError, msgspec.ValidationError):
        return jsontext.decode(_path_of(experiment, ".json").read_bytes(), dict[str, TrialAverage])
    return {}


def _path_of(experiment: Experiment, suffix: str) -> Path:
    return experiment.surroundings.home.experiments / f"{short_hash(str(experiment.path.resolve()))}{suffix}"


_SPENT = Fault("limit", "the experiment's budget is spent, so this trial does not count.")


class ExperimentBudget:
    """With no ceiling, it only counts."""

    def __init__(self, ceiling: float | None, progress: ExperimentProgress) -> None:
        self.ceiling = ceiling
        self.has_run_out = False
        self.problem: str | None = None  # why the experiment cannot go on
        self._progress = progress
        self._mutex = threading.Lock()
        self._in_flight: set[str] = set()
        self._reader = PromptReader()

    def has_room_for(self, amount: float) -> bool:
        return self.ceiling is None or round(self._progress.spent + amount, 12) <= self.ceiling

    def admits(self, call: str) -> bool:
        """If each call in flight, and this one, may cost as much as the dearest so far."""
        with self._mutex:
            if self.ceiling and (self.problem or not self.has_room_for(self._reserve())):
                self.has_run_out = True
                return False
            self._in_flight.add(call)
            return True

    def _reserve(self) -> float:
        return (len(self._in_flight) + 1) * self._progress.dearest_call

    def settle(self, exchange: Exchange) -> None:
        with self._mutex:
            if (
                not exchange.response and exchange.fault and exchange.fault.kind in ABORT_FAULTS
            ):  # its input is billed anyway
                exchange = replace(exchange, response=Response(200))
            cost = 0.0 if exchange.mocked else actual_spend(exchange, self._reader, is_priced=True)[1]
            if cost is None and self.ceiling:
                model = (exchange.attempts[-1].model if exchange.attempts else None) or asked_model(exchange.request)
                self.problem = unpriced(model or "")
            try:
                if cost != 0:
                    self._progress.note_call(cost)
            except PlayheadError as error:
                self.problem = str(error)
            self._in_flight.discard(exchange.id)


def unpriced(model: str) -> str:
    return f'the budget cannot hold, since no price is known for {model[:200]}. Add it under [prices."{model[:200]}"].'


class BudgetTransport(WrappingTransport):
    """Holds one trial to the experiment's budget. It admits each model call, and counts its cost when it ends."""

    def __init__(self, inner: Transport, budget: ExperimentBudget) -> None:
        super().__init__(inner)
        self.has_refused = False
        self._budget = budget

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if not call.api:
            return await self.inner.prepare(call)
        call = replace(call, sink=_CostCountingSink(call.sink, self._budget))
        if self._budget.admits(call.exchange.id):
            return await self.inner.prepare(call)
        self.has_refused = True
        return replace(call, exchange=replace(call.exchange, refused=True), responder=DecliningResponder(_SPENT))


class _CostCountingSink:
    """Passes one call's entries on, and charges the budget when the call has ended."""

    def __init__(self, sink: Sink, budget: ExperimentBudget) -> None:
        self._sink = sink
        self._budget = budget
        self._calls = ExchangeAssembler[None]()

    def append(self, entry: Entry) -> None:
        self._sink.append(entry)
        match entry:
            case RequestEntry():
                self._calls.open(entry.exchange, None)
            case AttemptEntry() | ResponseEntry() | EndEntry():
                call = self._calls.apply(entry)
                if call and call.is_finished:
                    self._budget.settle(call.exchange)
