"""The values that feed both a page and its JSON twin."""

from playhead.analysis.transcript import Transcript, Turn, transcript_of, whole_turn
from playhead.schemas.runs import Run
from playhead.store import reading
from playhead.store.database import Database
from playhead.store.listing import resolve_run


def named_run(database: Database, name: str) -> Run:
    """By its whole id or `last`. A prefix would let one run's address lead to another once the first is gone."""
    return reading.get_run(database, resolve_run(database, name) if name == "last" else name)


def run_transcript(database: Database, name: str) -> Transcript:
    run = named_run(database, name)
    return transcript_of(run, reading.get_recording(database, run.id, verify=False))


def step_turn(database: Database, id: str) -> Turn:
    step = reading.get_step(database, id)
    return whole_turn(step, reading.get_recording(database, step.run, id))
