"""Keep the cause of each run that a score has failed in line with the answer to why it failed.

That answer depends on other runs, so it is worked out after a batch is stored. The store itself remembers which runs
are due: every summary is first written as unexplained, and `outdate_causes` marks those that another run affects. The
work therefore survives a crash, and what does not fit into one batch's time is left for the next.
"""

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from playhead.analysis.reading.requests import ignore_analysis_errors
from playhead.schemas.events import Scored, ScoreRemoved
from playhead.schemas.exchange import Event
from playhead.schemas.runs import RunSummary
from playhead.store import tasks
from playhead.store.database import ClickHouse
from playhead.store.why import RunExplainer

_RUNS_AT_ONCE = 25
_SECONDS_PER_BATCH = 1.0  # live calls wait in the journal meanwhile


class CauseUpdater:
    """Explains the failed runs that are due, a few at a time."""

    def __init__(self, database: ClickHouse) -> None:
        self._database = database
        self._may_have_work = True  # an earlier recorder, or a deletion, may have left some

    def on_write(self, runs: Sequence[RunSummary], events: Iterable[Event]) -> None:
        """Take the summaries and the events that have just been written."""
        changed = {run.id for run in runs if run.passed}
        # A new score, or the removal of one, may have taken a pass away.
        changed |= {event.run for event in events if event.run and event.kind in (Scored.KIND, ScoreRemoved.KIND)}
        tasks.outdate_causes(self._database, changed)
        if changed or any(run.passed is False for run in runs):
            self._may_have_work = True

    def update(self) -> None:
        """Explain runs until none is due, or the time for one batch is up."""
        deadline = time.monotonic() + _SECONDS_PER_BATCH
        while self._may_have_work and time.monotonic() < deadline:
            due = tasks.find_unexplained_runs(self._database, _RUNS_AT_ONCE)
            if due:
                self._explain(due)
            self._may_have_work = len(due) == _RUNS_AT_ONCE

    def _explain(self, runs: list[str]) -> None:
        rows = [row for row in tasks.get_run_rows(self._database, runs) if row.summary.passed is False]
        explainer = RunExplainer(self._database, rows)
        explained = []
        for row in rows:
            summary = row.summary
            with ignore_analysis_errors(summary.id):
                summary = replace(summary, cause=explainer.explain(row).cause or summary.cause)
            explained.append(row._replace(summary=summary, compared_with=tuple(explainer.compared_with[summary.id])))
        tasks.write_explained_runs(self._database, explained)
