"""What an unfinished experiment has done and spent, so that the same command goes on where it was interrupted."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from playhead.analysis.digests import label
from playhead.analysis.wording import counted, listed
from playhead.journal.folder import try_lock
from playhead.replay.experiments.experiment import Experiment, Key
from playhead.replay.experiments.report import Trial
from playhead.replay.experiments.traffic import TrialUsage
from playhead.replay.progress_file import append_line, lines_in
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id
from playhead.schemas.files import replacing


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
        lines = [] if is_fresh else list(lines_in(self._path, _ExperimentProgressLine))
        if not any(line.done for line in lines):  # there is nothing to mix up, but what was spent is spent
            lines = [line for line in lines if line.spent and any(one.fixed == self._fixed for one in lines[:1])]
        for line in lines:
            self._take(line)
        self._is_new = not lines
        fixed = next((line.fixed for line in lines if line.fixed), self._fixed)
        watched = next((line.watched for line in reversed(lines) if line.watched), self._watched)
        done = counted(len(self.done), "trial")
        if changed := [name for name, value in self._fixed.items() if fixed.get(name, value) != value]:
            raise PlayheadError(
                f"{experiment.path} is unfinished, and {listed(changed)} changed after {done}. Trials from before and "
                "after cannot be compared. Undo the change to go on, or start over with --fresh."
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
        with replacing(_path_of(self._experiment, ".json"), 0o600) as file:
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
            append_line(self._path, line)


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
    return experiment.surroundings.home.experiments / f"{label(str(experiment.path.resolve()))}{suffix}"
