"""What an unfinished comparison has saved, so that it can be listed and resumed, and the lock on running it.

Each start adds a plan to the progress file, and then a line for each of its runs. A run has a line of its own because
deleting a run blanks the lines that name it.
"""

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import filelock
from msgspec import Struct

from playhead.analysis.formatting import format_count
from playhead.evals.comparison import ComparisonTrial
from playhead.evals.resume import read_progress
from playhead.replay.budget import TotalCost
from playhead.replay.options import ReplayOptions
from playhead.replay.progress_file import ProgressLedger, append_progress
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id
from playhead.schemas.projects import DEFAULT_PROJECT, project_of, run_id_in

# Looking whether a comparison runs takes its lock for a moment, so a lock that is held gets a little time.
_LOOK_SECONDS = 0.05
_START_SECONDS = 0.3
_POLL_SECONDS = 0.01


class ComparisonRunningError(PlayheadError):
    """Another job or process is running the same comparison."""

    def __init__(self) -> None:
        super().__init__(
            "this comparison is running already, in a terminal or in the dashboard. Wait for it, or stop it first."
        )


class ComparisonTrialKey(NamedTuple):
    """Which of a comparison's replays a trial is."""

    run: str
    is_control: bool


class Invocation(Struct, frozen=True):
    """The `playhead compare` that started a comparison."""

    folder: str
    arguments: list[str]
    reads_tapes: bool = False

    @property
    def command_line(self) -> str:
        return f"cd {shlex.quote(self.folder)} && {shlex.join(['playhead', *self.arguments])}"


class ComparisonPlan(Struct, frozen=True, kw_only=True):
    """How a comparison was last started. It holds no credential."""

    candidate: str
    """The model and the edits, in words."""
    started_at: datetime
    replays: int
    """How many replays it takes in all."""
    control: bool
    evaluators: list[str]
    budget: float | None
    jobs: int
    destinations: str
    """A fingerprint of the models, the evaluators and the URLs that it calls."""
    replay_options: ReplayOptions | None
    """None if it runs the user's own code or reads tapes, or if its edits have a text that must not be saved."""
    invocation: Invocation | None
    """None if the dashboard started it."""


class ComparisonStatus(Struct, frozen=True):
    """How far a comparison has got."""

    done: int
    """How many replays have finished."""
    total: int
    """How many replays it takes in all."""
    spending: TotalCost
    """What it has cost so far."""

    @property
    def fraction(self) -> float:
        return self.done / max(1, self.total)

    @property
    def text(self) -> str:
        """The progress in one line."""
        text = f"{self.done:,} of {format_count(self.total, 'replay')}"
        if self.spending.is_partly_known:
            text += f", {self.spending.text} spent"
        return text


class _CompareProgressLine(Struct, omit_defaults=True):
    """A line of the progress file: a start, one of its runs, or a finished replay. `ProgressLedger` has the others."""

    id: str = ""
    plan: ComparisonPlan | None = None
    run: str = ""
    is_control: bool = False
    trial: ComparisonTrial | None = None


class CompareProgress:
    """What a comparison has done so far. It is saved as it happens, so that the comparison can resume."""

    def __init__(self, path: Path, is_fresh: bool = False, project: str = DEFAULT_PROJECT) -> None:
        self.path = path
        self.id = run_id_in(project, new_id())
        """The id of the comparison and of its report. It names the project of its runs."""
        self.plan: ComparisonPlan | None = None
        self.runs: list[str] = []
        """The runs of the latest start, without those that were deleted since."""
        self.done: dict[ComparisonTrialKey, ComparisonTrial] = {}
        self.ledger = ProgressLedger(path)
        self._is_fresh = is_fresh
        self._size_when_read = _size_of(path)
        self._line_ends: dict[str, int] = {}  # where the line of each run ends in the file
        if not is_fresh:
            for line in read_progress(path, _CompareProgressLine):
                self._apply(line)

    @property
    def project(self) -> str:
        return project_of(self.id)

    def _apply(self, line: _CompareProgressLine) -> None:
        if line.id:
            self.id = line.id
            self.plan = line.plan
            self.runs = []
        elif line.trial:
            self.done[ComparisonTrialKey(line.run, line.is_control)] = line.trial
        elif line.run:
            self.runs.append(line.run)

    def _append(self, line: _CompareProgressLine) -> None:
        append_progress(self.path, line)
        self._apply(line)

    def begin(self, plan: ComparisonPlan, runs: Iterable[str]) -> None:
        """Start saving, with the lock held. An old file is removed unless this comparison resumes from it."""
        if self._is_fresh:
            self.remove()
        elif _size_of(self.path) != self._size_when_read:
            raise PlayheadError("another job or process has just worked on this comparison. Start it again.")
        self._append(_CompareProgressLine(id=self.id, plan=plan))
        for run in runs:
            self._append(_CompareProgressLine(run=run))
            self._line_ends[run] = _size_of(self.path)

    def was_deleted(self, run: str) -> bool:
        """Return whether any process has deleted a run since `begin`, and so has blanked its line."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._line_ends[run] - 1)
                return file.read(1) == b" "
        except OSError:
            return False

    def save_trial(self, key: ComparisonTrialKey, trial: ComparisonTrial) -> None:
        self._append(_CompareProgressLine(run=key.run, is_control=key.is_control, trial=trial))

    def status(self, is_running: bool) -> ComparisonStatus:
        """Return how far the latest start has got. An earlier one may have had other runs, or a control."""
        assert self.plan
        done = sum(ComparisonTrialKey(run, is_control=False) in self.done for run in self.runs)
        if self.plan.control:
            done += sum(ComparisonTrialKey(run, is_control=True) in self.done for run in self.runs)
        return ComparisonStatus(done, self.plan.replays, self.ledger.spending(is_running))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def list_unfinished(folder: Path) -> list[CompareProgress]:
    """Return the comparisons that are running or were interrupted. Proofs, which share the folder, have no plan."""
    found = map(CompareProgress, sorted(folder.glob("*.jsonl")))
    return [progress for progress in found if progress.plan]


@contextlib.contextmanager
def lock_comparison(progress_file: Path, wait_seconds: float = _START_SECONDS) -> Iterator[None]:
    """Keep other jobs and processes from running a comparison, which would pay for each replay twice.

    Raises ComparisonRunningError if one is running it. The system releases the lock even if the process is killed.
    """
    lock = filelock.FileLock(progress_file.with_suffix(".lock"), mode=0o600)
    try:
        progress_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(timeout=wait_seconds, poll_interval=_POLL_SECONDS)
    except filelock.Timeout:
        raise ComparisonRunningError from None
    except OSError as error:
        raise PlayheadError(f"cannot write to {progress_file.parent}: {error.strerror}. Check PLAYHEAD_HOME.") from None
    try:
        yield
    finally:
        lock.release()


def is_being_run(progress_file: Path) -> bool:
    """Return whether any job or process is running a comparison."""
    try:
        with lock_comparison(progress_file, _LOOK_SECONDS):
            return False
    except ComparisonRunningError:
        return True
