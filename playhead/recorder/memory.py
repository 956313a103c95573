"""What the recorder remembers so as not to ask the store, or write to it, again. All of it is bounded."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date

from cachetools import LRUCache

from playhead.analysis.judging.tally import RunAnalyzer
from playhead.schemas.exchange import Event
from playhead.schemas.readings import Reading
from playhead.store import reading
from playhead.store.batch import StoredRun
from playhead.store.database import Database
from playhead.store.findable import TermCache

_MOST_HELD = 150_000  # steps, findings and events
_RUN_OVERHEAD = 15  # an empty tally weighs about as much as so many steps
_MOST_RUN_DAYS = 2000
_MOST_VERSIONS = 5000


class WriteCache:
    """Forgetting something only means that it is written again, and the table drops the copy."""

    def __init__(self) -> None:
        self.terms = TermCache()
        self._pieces: LRUCache[tuple[str, date], set[bytes]] = LRUCache(_MOST_RUN_DAYS)
        self._versions: LRUCache[tuple[str, date], bool] = LRUCache(_MOST_VERSIONS)

    def pieces(self, run: str, day: date) -> set[bytes]:
        return self._pieces.setdefault((run, day), set())

    def is_new_version(self, version: str, day: date) -> bool:
        known = self._versions.get((version, day), False)
        self._versions[version, day] = True
        return not known


class AnalyzerCache:
    """Those of the runs that changed lately. One that was forgotten is made again from the store, once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tallies: LRUCache[str, RunAnalyzer] = LRUCache(_MOST_HELD, _weight)

    def updated(self, readings: Sequence[Reading], events: Sequence[Event], also: Collection[str]) -> list[StoredRun]:
        """The runs of these steps and events, and those in `also`. Give all of a run's that are not stored yet."""
        new = _by_run(readings, events)
        tallies = {run: self._tallies.get(run) for run in (*also, *new)}
        missing = [
            run
            for run, tally in tallies.items()
            if tally is None or tally.is_outdated_by(new[run][0].values(), new[run][1])
        ]
        stored = _by_run(reading.readings_of(self._database, missing), reading.events_of(self._database, missing))
        runs = []
        for run, known in (tallies | dict.fromkeys(missing)).items():
            tally = RunAnalyzer(run) if known is None else known
            tally.add((stored[run][0] | new[run][0]).values(), stored[run][1] + new[run][1])
            if len(tally):  # or it has just been deleted
                self._tallies[run] = tally
                runs.append(StoredRun(tally.summary(), tally.tools.counts))
        return runs

    def forget(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._tallies.pop(run, None)


def _weight(tally: RunAnalyzer) -> int:
    """Capped, so that a very long run is kept all the same."""
    return min(len(tally) + _RUN_OVERHEAD, _MOST_HELD // 10)


def _by_run(
    readings: Iterable[Reading], events: Iterable[Event]
) -> defaultdict[str, tuple[dict[str, Reading], list[Event]]]:
    runs: defaultdict[str, tuple[dict[str, Reading], list[Event]]] = defaultdict(lambda: ({}, []))
    for one in readings:
        runs[one.step.run][0][one.step.id] = one
    for event in events:
        if event.run:
            runs[event.run][1].append(event)
    return runs
