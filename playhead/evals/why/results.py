"""The results of scored replays, and the file that keeps them until a proof or the trial of a fix is finished."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from msgspec import Struct

from playhead.analysis.statistics import Interval, wilson_interval
from playhead.evals.resume import read_progress
from playhead.replay.progress_file import append_progress
from playhead.schemas.exchange import new_id


class ScoredReplay(Struct, frozen=True, kw_only=True):
    """One replay, and whether it passed."""

    run: str | None = None
    """The id of the replay's own run. Null if it did not start."""
    passed: bool | None = None
    """Whether it passed. Null if there is no verdict, which counts neither as a pass nor as a failure."""
    note: str = ""
    """Why it failed, or why there is no verdict."""
    calls: int = 0
    """How many live model calls the agent made."""
    simulated: bool = False
    """Whether a model made up one of its tool results or user's turns."""
    left_recording: bool = False
    """Whether it stopped at a call that neither the recording nor a mock could answer."""
    unfinished: bool = False
    """Whether it never went live, or a provider, the budget or the timeout ended it. Another try may get further."""


class ReplayTally(Struct, frozen=True, kw_only=True):
    """The pass rate of some replays."""

    passed: int
    """How many passed."""
    total: int
    """How many got a verdict."""
    unjudged: int
    """How many more got no verdict."""
    interval: Interval
    """The 95% interval of the pass rate, from 0 to 1."""
    runs: tuple[str, ...]
    """The ids of the replays that got a verdict, those that passed first."""
    simulated: bool
    """Whether any of the verdicts rests on a tool result or a user's turn that a model made up."""

    @classmethod
    def of(cls, replays: Iterable[ScoredReplay]) -> Self:
        replays = list(replays)
        passes = [replay for replay in replays if replay.passed]
        judged = passes + [replay for replay in replays if replay.passed is False]
        return cls(
            passed=len(passes),
            total=len(judged),
            unjudged=len(replays) - len(judged),
            interval=wilson_interval(len(passes) / max(1, len(judged)), len(judged)),
            runs=tuple(replay.run for replay in judged if replay.run),
            simulated=any(replay.simulated for replay in judged),
        )


class _SavedLine(Struct, omit_defaults=True):
    """A line of the progress file: the work's id, or a finished replay. `SpendingLedger` has the other lines."""

    id: str = ""
    run: str = ""
    """The id of the replayed run. Deleting that run blanks the line, which it finds by this field's name."""
    series: str = ""
    replay: ScoredReplay | None = None
    unscored: ScoredReplay | None = None
    """A replay that ran to its end, but whose judge was down or over the budget."""


class SavedReplays:
    """The replays that have been paid for. Each is saved as it ends, so that the same command can resume."""

    def __init__(self, path: Path, is_fresh: bool) -> None:
        self.path = path
        self._is_fresh = is_fresh
        lines = [] if is_fresh else list(read_progress(path, _SavedLine))
        self.id = next((line.id for line in lines if line.id), None) or new_id()
        self._by_series: defaultdict[str, list[ScoredReplay]] = defaultdict(list)
        self._unscored: defaultdict[str, dict[str | None, ScoredReplay]] = defaultdict(dict)  # by series and run
        for line in lines:
            self._take(line)

    def _take(self, line: _SavedLine) -> None:
        if line.unscored:
            self._unscored[line.series][line.unscored.run] = line.unscored
        if line.replay:
            self._by_series[line.series].append(line.replay)
            self._unscored[line.series].pop(line.replay.run, None)

    def begin(self) -> None:
        """Start saving. An old file is removed unless this work resumes from it."""
        if self._is_fresh:
            self.remove()
            self._is_fresh = False
        append_progress(self.path, _SavedLine(id=self.id))

    def find(self, series: str) -> list[ScoredReplay]:
        return list(self._by_series.get(series, ()))

    def add(self, source: str, series: str, replay: ScoredReplay) -> None:
        self._append(_SavedLine(run=source, series=series, replay=replay))

    def add_unscored(self, source: str, series: str, replay: ScoredReplay) -> None:
        """Save a replay that only needs to be scored again."""
        self._append(_SavedLine(run=source, series=series, unscored=replay))

    def list_unscored_runs(self) -> list[str]:
        return [run for by_run in self._unscored.values() for run in by_run if run]

    def pop_unscored(self, series: str) -> ScoredReplay | None:
        """Hand out a replay that waits for its score. It stays in the file until it has one."""
        waiting = self._unscored[series]
        return waiting.popitem()[1] if waiting else None

    def _append(self, line: _SavedLine) -> None:
        append_progress(self.path, line)
        self._take(line)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
