"""Keep an evaluator that finishes late from bringing back a run that has been deleted in the meantime."""

from playhead.schemas.evaluations import Evaluated
from playhead.schemas.events import Explained, Scored, ScoreRemoved
from playhead.schemas.exchange import Event
from playhead.store.database import Database
from playhead.store.runs import find_existing_runs
from playhead.store.write import Batch


class LateEvents:
    """The live events of one batch that can only follow their run, and never begin it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._runs_by_event: dict[str, str] = {}

    def add(self, event: Event) -> None:
        """Remember an event if it is of that kind."""
        if event.run and _follows_its_run(event):
            self._runs_by_event[event.id] = event.run

    def drop_orphans(self, batch: Batch) -> None:
        """Remove the remembered events whose run is neither in the batch nor in the store, and start over."""
        runs_by_event = self._runs_by_event
        self._runs_by_event = {}
        if not runs_by_event:
            return
        missing = set(runs_by_event.values())
        missing -= {reading.step.run for reading in batch.readings}
        missing -= {event.run for event in batch.events if event.id not in runs_by_event}
        missing -= find_existing_runs(self._database, list(missing))
        batch.events = [event for event in batch.events if event.run not in missing]


def _follows_its_run(event: Event) -> bool:
    # A program may score a run whose calls are still in another process's journal, so its score is always kept.
    if score := Scored.from_event(event):
        return score.source == "evaluator"
    return event.kind in (Evaluated.KIND, Explained.KIND, ScoreRemoved.KIND)
