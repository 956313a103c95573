"""Keep the cause of each run that a score has failed in line with the answer to why it failed.

That answer depends on other runs, so it is worked out after a batch is stored. The store itself remembers which runs
are due: every summary is first written as unexplained, and `outdate_causes` marks those that another run affects. The
work therefore survives a crash, and what does not fit into one batch's time is left for the next.
"""

import logging
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from playhead.analysis.reading.requests import ignore_analysis_errors
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored, ScoreRemoved
from playhead.schemas.exchange import Event
from playhead.schemas.runs import RunSummary
from playhead.store import tasks
from playhead.store.database import ClickHouse
from playhead.store.tasks import RunRow
from playhead.store.why import RunExplainer

log = logging.getLogger(__name__)

_RUNS_AT_ONCE = 50
_STEPS_AT_ONCE = 1000
_SERVICE_SECONDS = 0.5  # for each batch; live calls and pages wait meanwhile
_COMMAND_SECONDS = 10.0  # a command has no next batch, so it tries to finish


class CauseUpdater:
    """Explains the failed runs that are due, a few at a time."""

    def __init__(self, database: ClickHouse, has_proxy: bool) -> None:
        self._database = database
        self._seconds = _SERVICE_SECONDS if has_proxy else _COMMAND_SECONDS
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
        """Explain runs until none is due, or the time for one batch is up.

        A failure is only logged, so that it never stops the recording. The runs stay due.
        """
        deadline = time.monotonic() + self._seconds
        try:
            while self._may_have_work and time.monotonic() < deadline:
                self._may_have_work = self._explain_some()
        except PlayheadError as error:  # the recorder itself reports a store that is down or full
            log.debug("the causes of failed runs will be updated later: %s", error)
        except Exception:
            self._may_have_work = False
            log.exception("could not update the causes of failed runs")

    def _explain_some(self) -> bool:
        """Explain the first runs that are due. Returns whether more may be."""
        due = tasks.find_unexplained_runs(self._database, _RUNS_AT_ONCE)
        rows = _take_a_share(due, tasks.get_run_rows(self._database, due))
        was_overtaken = bool(rows) and self._explain(rows)
        return was_overtaken or len(due) == _RUNS_AT_ONCE or len(rows) < len(due)

    def _explain(self, rows: Sequence[RunRow]) -> bool:
        """Write the causes of these runs. Returns whether another recorder has changed their evidence meanwhile."""
        explainer = RunExplainer(self._database, rows)
        explained = []
        for row in rows:
            summary = row.summary
            with ignore_analysis_errors(summary.id):
                summary = replace(summary, cause=explainer.explain(row).cause or summary.cause)
            explained.append(row._replace(summary=summary, compared_with=tuple(explainer.compared_with[summary.id])))
        tasks.write_explained_runs(self._database, explained)

        if not self._database.is_shared:
            return False
        changed = explainer.find_changed_runs()
        tasks.outdate_causes(self._database, changed)
        return bool(changed)


def _take_a_share(due: Sequence[str], rows: Iterable[RunRow]) -> list[RunRow]:
    """Return the rows of the first runs that are due, as many as can be read at once."""
    failed = {row.summary.id: row for row in rows if row.summary.passed is False}
    share = []
    steps = 0
    for run in due:
        if run in failed and steps < _STEPS_AT_ONCE:
            share.append(failed[run])
            steps += failed[run].summary.step_count
    return share
