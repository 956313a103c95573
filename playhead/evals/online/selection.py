"""Decides which runs an evaluator scores, and whether its earlier attempts leave anything to do."""

import hashlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path

import msgspec

from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config, EvaluatorSettings

_RETRY_DELAYS = (timedelta(seconds=10), timedelta(minutes=2), timedelta(minutes=30))
_MAX_SOURCE_BYTES = 2**20


def has_tags(run: RunSummary, settings: EvaluatorSettings) -> bool:
    """Return whether a run has all the tags that an evaluator asks for."""
    return settings.tags.items() <= run.tags.items()


def is_in_sample(run: str, settings: EvaluatorSettings) -> bool:
    """Return whether a run is in an evaluator's sample.

    This depends only on the run's id. So restarts and instances agree, and a larger sample contains a smaller one.
    """
    position = int.from_bytes(hashlib.sha256(run.encode()).digest()[:4]) / 2**32
    return position < settings.sample


def is_live(run: RunSummary) -> bool:
    """Return whether a run has a call in flight or a command that is still running."""
    return run.status == "running" and run.quiet_at is None


def count_final_steps(run: RunSummary) -> int:
    """Return the size to record with an attempt. A live run gets 0, so that it is evaluated again once it has ended."""
    if is_live(run):
        return 0
    return run.step_count


def hash_definition(settings: EvaluatorSettings) -> str:
    """Return a digest of what decides an evaluator's verdicts, including the files that its settings name."""
    digest = hashlib.sha256(
        msgspec.json.encode([settings.judge, settings.model, settings.python, settings.command, settings.pass_mark])
    )
    python_file = (settings.python or "").rpartition(":")[0]
    for name in (python_file, *(settings.command or ())):
        digest.update(_read_source(Path(settings.cwd or "", name)))
    return digest.hexdigest()[:16]


def _read_source(path: Path) -> bytes:
    try:
        if path.is_file() and path.stat().st_size <= _MAX_SOURCE_BYTES:
            return path.read_bytes()
    except OSError:  # a command's argument need not be a valid path
        pass
    return b""


class AttemptHistory:
    """An evaluator's attempts at a run since the run last grew."""

    def __init__(self, attempts: Sequence[Evaluated], step_count: int) -> None:
        self.step_count = step_count
        self._endings: list[Evaluated] = []
        self._open_starts: list[Evaluated] = []
        for attempt in attempts:
            if attempt.step_count != step_count:
                continue
            if attempt.state == "started":
                self._open_starts.append(attempt)
            else:
                self._endings.append(attempt)
                self._open_starts.clear()

    @property
    def has_score(self) -> bool:
        return any(attempt.state == "scored" for attempt in self._endings)

    def has_score_from(self, definition: str) -> bool:
        """Return whether the latest score came from the evaluator as it is defined now."""
        scored = [attempt for attempt in self._endings if attempt.state == "scored"]
        return bool(scored) and scored[-1].definition == definition

    @property
    def is_finished(self) -> bool:
        """Whether `serve` has nothing more to do, because there was a score or it has given up."""
        return any(attempt.retry_at is None for attempt in self._endings)

    def count_starts_by(self, instance: str) -> int:
        """Count an instance's attempts that never ended, because its process was killed."""
        return sum(attempt.instance == instance for attempt in self._open_starts)

    def find_wait(self, instance: str, now: datetime) -> datetime | None:
        """Return until when an instance must wait: for the time of a retry, or for another that started first."""
        for attempt in self._open_starts:
            if attempt.retry_at and attempt.retry_at > now:
                return None if attempt.instance == instance else attempt.retry_at
        retry_at = self._endings[-1].retry_at if self._endings else None
        if retry_at and retry_at > now:
            return retry_at
        return None

    def plan_retry(self, now: datetime) -> datetime | None:
        """Return when to try again if the next attempt meets a passing failure, or None if that is the last one."""
        failures = len(self._endings)
        if failures >= len(_RETRY_DELAYS):
            return None
        return now + _RETRY_DELAYS[failures]


def update_start_times(home: Home, config: Config, now: datetime) -> dict[str, datetime]:
    """Return since when `serve` has had each evaluator, and save that in the home for the next start.

    An evaluator whose tags or sample have changed counts as new, because it would otherwise reach back to older runs.
    """
    try:
        saved = msgspec.json.decode(home.evaluator_starts.read_bytes(), type=dict[str, _EvaluatorStart])
    except (OSError, msgspec.DecodeError):
        saved = {}

    starts = {}
    for name, settings in config.evaluators.items():
        start = saved.get(name)
        if not start or start.tags != settings.tags or start.sample != settings.sample:
            start = _EvaluatorStart(now, settings.tags, settings.sample)
        starts[name] = start
    if starts != saved:
        with atomic_write(home.evaluator_starts, 0o600) as file:
            file.write(msgspec.json.encode(starts))
    return {name: start.time for name, start in starts.items()}


class _EvaluatorStart(msgspec.Struct, frozen=True):
    """When `serve` began to apply an evaluator to this selection of runs."""

    time: datetime
    tags: dict[str, str]
    sample: float
