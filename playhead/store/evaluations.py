"""Find the runs that an evaluator has yet to score, and read what it has done and spent."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.evaluations import ActiveRun, Evaluated
from playhead.schemas.runs import RunSummary
from playhead.store import id_filters
from playhead.store.database import Database, from_microseconds
from playhead.store.filters import IS_JUDGE, IS_TRIAL, START, Conditions
from playhead.store.id_filters import query_batches
from playhead.store.read import get_recording
from playhead.store.runs import get_summaries

_IS_ATTEMPT = f"kind = '{Evaluated.KIND}'"
_NAME = "JSONExtractString(data, 'name')"
_STATE = "JSONExtractString(data, 'state')"
_IS_FINAL = f"({_STATE} = 'scored' OR {_STATE} = 'no_verdict' AND NOT JSONHas(data, 'retry_at'))"


class EvaluationQueries:
    """The store, as those who apply evaluators read it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def find_unevaluated(self, evaluator: str, tags: Mapping[str, str], stored_since: datetime) -> list[ActiveRun]:
        """Return the real runs with these tags that have changed in the store, and that the evaluator is not done with.

        Runs that called no model are left out. So are those with a call in flight, which will change again.
        """
        where = Conditions("replay_of = ''", f"NOT {IS_TRIAL}", f"NOT {IS_JUDGE}")
        where.add("status != 'running' AND JSONExtractUInt(summary, 'model_calls') > 0")
        where.tagged([f"{key}={value}" for key, value in tags.items()])
        # A row's version is the time at which it was written. This avoids FINAL, which would read every run.
        changed = f"runs WHERE version >= {where.bind_time(stored_since)}"
        where.add(f"""(id, step_count) NOT IN (
            SELECT run, JSONExtractUInt(data, 'step_count') FROM events
            WHERE run IN (SELECT id FROM {changed}) AND {_IS_ATTEMPT} AND {_NAME} = {where.bind_text(evaluator)}
                AND {_IS_FINAL}
        )""")
        rows = self._database.query(
            f"""SELECT id, JSONExtractUInt(summary, 'step_count') AS step_count,
                {START} + toInt64(JSONExtractFloat(summary, 'duration_ms') * 1000)
            FROM (SELECT id, ts, status, replay_of, tags, summary FROM {changed} ORDER BY version DESC LIMIT 1 BY id)
            WHERE {where}""",
            where.parameters,
        )
        return [ActiveRun(run.decode(), step_count, from_microseconds(end)) for run, step_count, end in rows]

    def get_attempts(self, evaluator: str, runs: Sequence[str]) -> dict[str, list[Evaluated]]:
        """Return an evaluator's attempts at each of these runs, oldest first."""
        batches = (where.equals(_NAME, evaluator) for where in id_filters.by_runs(runs, _IS_ATTEMPT))
        sql = "SELECT run, data FROM events WHERE $where ORDER BY ts, id LIMIT 1 BY id, run"
        attempts: dict[str, list[Evaluated]] = {run: [] for run in runs}
        for run, data in query_batches(self._database, sql, batches):
            attempts[run.decode()].append(jsontext.decode(data, Evaluated))
        return attempts

    def get_spending(self, evaluator: str, since: datetime) -> float:
        """Return what an evaluator has spent on stored runs since a time, in US dollars."""
        where = Conditions(_IS_ATTEMPT).equals(_NAME, evaluator)
        where.add(f"ts >= fromUnixTimestamp64Micro({where.bind_time(since)}, 'UTC')")
        sql = f"SELECT sum(JSONExtractFloat(data, 'cost_usd')) FROM events FINAL WHERE {where}"
        [(spent,)] = self._database.query(sql, where.parameters)
        return float(spent)

    def find_summary(self, run: str) -> RunSummary | None:
        """Return a run's summary, or None if the run has been deleted."""
        return next(iter(get_summaries(self._database, [run])), None)

    def get_recording(self, run: str) -> Recording:
        return get_recording(self._database, run, verify=False)
