"""A run's transcript: whole, in stretches, and one step of it."""

import contextlib
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from playhead.analysis.outline import OutlineRow, outline
from playhead.analysis.transcript import Transcript, calls_behind, transcript_of
from playhead.analysis.turns import Turn, whole_turn
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import Run, RunSummary, Step
from playhead.store import reading
from playhead.store.database import Database
from playhead.store.listing import resolve_run, summary_of

_STRETCH = 25  # steps; a page comes with two stretches, and loads the others when they come into view
_MOST_FORKS = 20
_LONGEST_PAUSE = timedelta(hours=1)


class TranscriptPage(NamedTuple):
    start: int
    rows: Sequence[OutlineRow]
    turns: Sequence[Turn]  # empty if the page is to load them
    is_earlier: bool  # than the cause

    @property
    def stamp(self) -> str:
        """It changes when a loaded stretch is out of date."""
        return format(hash(tuple((row.step.n, _is_open(row.step)) for row in self.rows)) % 2**32, "x")


class RunDetail(NamedTuple):
    run: Run
    transcript: Transcript
    rows: list[OutlineRow]
    stretches: list[TranscriptPage]

    @property
    def may_go_on(self) -> bool:
        """Between two turns of a chat, a run looks as if it had ended."""
        run = self.run
        return run.status == "running" or (run.command is None and now() - run.ended_at < _LONGEST_PAUSE)


def run_id(database: Database, name: str) -> str:
    """`name` is a whole id or `last`. A prefix would let one run's address lead to another once the first is gone."""
    return resolve_run(database, name) if name == "last" else name


def named_run(database: Database, name: str) -> Run:
    return reading.get_run(database, run_id(database, name))


def run_transcript(database: Database, name: str, start: int = 0, count: int | None = None) -> Transcript:
    if start < 0 or (count is not None and count < 1):
        raise PlayheadError("start counts from 0, and count must be 1 or more.")
    run = named_run(database, name)
    return _transcript(database, run, list(outline(run))[start:][:count])


def run_sheet(database: Database, name: str) -> RunDetail:
    run = named_run(database, name)
    rows = list(outline(run))
    cause = next((at for at, row in enumerate(rows) if run.cause and row.step.id == run.cause.step), 0)
    first = max(0, min(cause // _STRETCH, (len(rows) - 1) // _STRETCH - 1)) * _STRETCH
    transcript = _transcript(database, run, rows[first : first + 2 * _STRETCH])
    stretches = [
        TranscriptPage(
            start, rows[start:end], transcript.turns[start - first : end - first] * (start >= first), end <= cause
        )
        for start, end in itertools.pairwise(sorted({*range(0, len(rows), _STRETCH), cause, len(rows)}))
    ]
    return RunDetail(run, transcript, rows, stretches)


def _transcript(database: Database, run: Run, rows: Sequence[OutlineRow]) -> Transcript:
    recording = reading.get_calls(database, run.id, calls_behind(rows), verify=False)
    recording.events += reading.events_of(database, [run.id])
    return transcript_of(run, recording, rows)


def _is_open(step: Step) -> bool:
    return step.in_flight or bool(step.tool and step.tool.result is None)


def step_turn(database: Database, id: str) -> Turn:
    step = reading.get_step(database, id)
    return whole_turn(step, reading.get_recording(database, step.run, id, verify=False))


def command_behind(database: Database, run: RunSummary) -> list[str]:
    """A replay with no agent has the command of the run that it came from."""
    with contextlib.suppress(NotFoundError):
        for _ in range(_MOST_FORKS):
            if run.command or not run.replay_of:
                break
            run = summary_of(database, run.replay_of)
    return run.command or []
