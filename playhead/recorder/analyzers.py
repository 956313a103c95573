"""Keep the analyzers of the runs that the recorder has changed recently."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.schemas.exchange import Event
from playhead.schemas.readings import Reading
from playhead.store import read
from playhead.store.database import Database
from playhead.store.write import StoredRun

_MAX_CACHED_ITEMS = 150_000  # steps, findings and events, over all runs
_ITEMS_PER_EMPTY_ANALYZER = 15  # an analyzer's own memory, counted in steps


@dataclass
class _RunRecords:
    """Some of a run's steps, by id, and some of its events."""

    readings: dict[str, Reading] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


class AnalyzerCache:
    """Keeps the analyzers of recently changed runs, so that the cost of a step does not grow with its run's length.

    An analyzer that was evicted is rebuilt from the store when its run changes again.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._analyzers: LRUCache[str, RunAnalyzer] = LRUCache(_MAX_CACHED_ITEMS, getsizeof=_weigh_analyzer)

    def update(self, readings: Sequence[Reading], events: Sequence[Event], also: Collection[str]) -> list[StoredRun]:
        """Analyze new steps and events, and return the summaries of their runs and of the runs in `also`.

        Pass all of a run's steps and events that are not in the store yet.
        """
        new = _group_by_run(readings, events)
        analyzers = {run: self._get_usable_analyzer(run, new[run]) for run in (*also, *new)}
        missing = [run for run, analyzer in analyzers.items() if analyzer is None]
        stored = _group_by_run(read.get_readings(self._database, missing), read.get_events(self._database, missing))

        summaries = []
        for run, analyzer in analyzers.items():
            if analyzer is None:
                analyzer = RunAnalyzer(run)
            run_readings = stored[run].readings | new[run].readings
            analyzer.add(run_readings.values(), stored[run].events + new[run].events)
            if len(analyzer):  # an empty run has just been deleted
                self._analyzers[run] = analyzer
                summaries.append(StoredRun.from_analyzer(analyzer))
        return summaries

    def forget(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._analyzers.pop(run, None)

    def _get_usable_analyzer(self, run: str, new: _RunRecords) -> RunAnalyzer | None:
        """Return the run's cached analyzer, unless the new records come before records that it has already seen."""
        analyzer = self._analyzers.get(run)
        if analyzer is None or analyzer.is_outdated_by(new.readings.values(), new.events):
            return None
        return analyzer


def _weigh_analyzer(analyzer: RunAnalyzer) -> int:
    # The weight is capped, so that even a very long run fits in the cache.
    return min(len(analyzer) + _ITEMS_PER_EMPTY_ANALYZER, _MAX_CACHED_ITEMS // 10)


def _group_by_run(readings: Iterable[Reading], events: Iterable[Event]) -> defaultdict[str, _RunRecords]:
    records = defaultdict[str, _RunRecords](_RunRecords)
    for reading in readings:
        records[reading.step.run].readings[reading.step.id] = reading
    for event in events:
        if event.run:
            records[event.run].events.append(event)
    return records
