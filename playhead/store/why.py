"""Explain why stored runs failed, from what the store holds. Nothing here calls a model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from playhead.analysis.findings.scores import format_group_title
from playhead.analysis.runs import LongResults, assemble_run
from playhead.analysis.why.answers import Answer, is_only_a_score
from playhead.analysis.why.calls import ObservedRun, observe_run
from playhead.analysis.why.contrast import Kinship
from playhead.analysis.why.explain import explain, has_failed
from playhead.schemas.events import Handshake
from playhead.schemas.exchange import Event, now
from playhead.schemas.projects import project_of
from playhead.schemas.readings import Reading
from playhead.schemas.runs import TRIAL_TAG, WHY_TAG, Run
from playhead.schemas.why import Explanation, FailureGroup, FailureGroups
from playhead.store import filters, id_filters, read, tasks
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.filters import CURRENT_CAUSE, CURRENT_STATUS, Conditions, RunFilter
from playhead.store.id_filters import query_batches
from playhead.store.run_filters import listed_runs
from playhead.store.runs import find_matching_runs, get_summaries
from playhead.store.tasks import RunRow, TaskIdentity
from playhead.wire.mcp import AnnotatedTool, parse_annotated_tools

_MAX_TOOL_LISTS = 50
_RUNS_PER_GROUP = 5


def explain_run(database: Database, run_id: str) -> Explanation:
    """Say why a run failed, as far as the store shows."""
    rows = tasks.get_run_rows(database, [run_id])
    if not rows:
        raise read.no_such_run(run_id)
    return RunExplainer(database, rows).explain(rows[0]).explanation


class _LoadedRun(NamedTuple):
    """What the store has of a run, without its requests."""

    readings: list[Reading]
    events: list[Event]


class RunExplainer:
    """Explains a few runs. It reads them and their passing runs together, in a handful of queries."""

    def __init__(self, database: Database, rows: Sequence[RunRow]) -> None:
        self._database = database
        failed = [row for row in rows if has_failed(row.summary)]
        # Each entry also has the run for which the passing runs were chosen.
        self._passing_by_task: dict[TaskIdentity, tuple[RunRow, list[str]]] = {}
        self.compared_with = {row.summary.id: self._choose_passing_runs(row) for row in failed}
        """The ids of the passing runs that each failed run is compared with, apart from its replays."""
        self._replays = tasks.find_passing_replays(database, list(self.compared_with))

        peer_ids = set[str]().union(*self.compared_with.values())
        self._peers = {row.summary.id: row for row in tasks.get_run_rows(database, list(peer_ids))}
        run_ids = list(peer_ids.union((row.summary.id for row in rows), *self._replays.values()))
        self._runs = {run: _LoadedRun([], []) for run in run_ids}
        versions = set()
        for reading in read.get_readings(database, run_ids):
            self._runs[reading.step.run].readings.append(reading)
            versions.add(reading.step.version)
        for event in read.get_events(database, run_ids):
            self._runs[event.run or ""].events.append(event)
        self._versions = read.get_version_texts(database, list(filter(None, versions)))
        self._observed: dict[str, ObservedRun] = {}
        self._tools_by_project: dict[str, dict[str, list[AnnotatedTool]]] = {}

    def explain(self, row: RunRow) -> Answer:
        """Explain one of the runs that the explainer was created for."""
        run_id = row.summary.id
        passing = defaultdict[Kinship, list[ObservedRun]](list)
        for peer_id in self.compared_with.get(run_id, ()):
            peer = self._peers.get(peer_id)
            if peer and peer.summary.passed:
                passing[tasks.find_kinship(row.task, peer.task)].append(self._observe(peer_id))

        replays = [self._observe(replay) for replay in self._replays.get(run_id, ())]
        independent = [replay for replay in replays if _is_independent(replay.run)]
        if independent or not passing:
            passing[Kinship.REPLAY] = independent or replays
        return explain(self._observe(run_id), self._runs[run_id].events, passing)

    def find_changed_runs(self) -> set[str]:
        """Return the runs that have begun or ceased to be evidence since the explainer read them.

        Another recorder may store a score meanwhile, and it cannot outdate a cause that is not written yet.
        """
        changed = set[str]()
        for row, passing in self._passing_by_task.values():
            changed |= set(tasks.find_passing_runs(self._database, row)) ^ set(passing)
        for run, replays in tasks.find_passing_replays(self._database, list(self.compared_with)).items():
            changed |= set(replays) ^ set(self._replays[run])
        return changed

    def _choose_passing_runs(self, row: RunRow) -> Sequence[str]:
        """Keep to the passing runs behind a stored cause, so that the answer agrees with it."""
        if row.is_explained:
            return row.compared_with
        if row.task not in self._passing_by_task:
            self._passing_by_task[row.task] = row, tasks.find_passing_runs(self._database, row)
        _, passing = self._passing_by_task[row.task]
        return passing

    def _observe(self, run_id: str) -> ObservedRun:
        if run_id not in self._observed:
            readings, events = self._runs[run_id]
            run = assemble_run(run_id, readings, events, LongResults(), now())
            annotated = dict(self._get_annotated_tools(project_of(run_id))) if run.tool_calls else {}
            for handshake in filter(None, map(Handshake.from_event, events)):
                if tools := parse_annotated_tools(handshake.response.encode()):
                    annotated[handshake.upstream] = tools
            self._observed[run_id] = observe_run(run, readings, self._versions, annotated)
        return self._observed[run_id]

    def _get_annotated_tools(self, project: str) -> dict[str, list[AnnotatedTool]]:
        if project not in self._tools_by_project:
            self._tools_by_project[project] = _find_annotated_tools(confine(self._database, project))
        return self._tools_by_project[project]


def _find_annotated_tools(database: Database) -> dict[str, list[AnnotatedTool]]:
    """Return the tools that each MCP server has listed, the latest first. An agent may list them once for many runs."""
    where = Conditions("kind = 'http' AND setup != '' AND error = ''")
    latest = f"ORDER BY ts DESC LIMIT 1 BY upstream, setup LIMIT {_MAX_TOOL_LISTS}"
    lists = database.query(f"SELECT run, id, toString(upstream) FROM steps WHERE {where} {latest}")
    batches = id_filters.steps_in_runs([(run.decode(), step.decode()) for run, step, _ in lists])
    sql = "SELECT id, response FROM exchanges WHERE $where ORDER BY version DESC LIMIT 1 BY id"
    responses = {row[0]: row[1] for row in query_batches(database, sql, batches)}

    tools = defaultdict[str, list[AnnotatedTool]](list)
    for _, step, server in lists:
        tools[server.decode()] += parse_annotated_tools(responses.get(step, b""))
    return tools


def _is_independent(replay: Run) -> bool:
    """Whether a replay is as good evidence as a real run. One of a proof would only repeat what the proof says."""
    return WHY_TAG not in replay.tags and not any(step.simulated for step in replay.steps)


def find_similar_passing_runs(database: Database, run_id: str, limit: int) -> list[str]:
    """Return the real runs that passed and that a fix for this run could break.

    The runs of its task come first, and then the latest that share a prompt version with it.
    """
    database = confine(database, project_of(run_id))
    rows = tasks.get_run_rows(database, [run_id])
    if not rows:
        raise read.no_such_run(run_id)
    [row] = rows
    trials = [TRIAL_TAG] if row.task.experiment else []
    where = Conditions("passed = true AND replay_of = ''", "JSONExtractUInt(summary, 'model_calls') > 0")
    where.only_real(trials)
    own_id = where.bind_text(run_id)
    same_task = tasks.match_task(where, row.task)
    own_versions = f"SELECT setup FROM steps WHERE run = {own_id} AND kind = 'model' AND setup != ''"
    where.add(f"id != {own_id} AND ({same_task} OR id IN (SELECT run FROM steps WHERE setup IN ({own_versions})))")
    sql = f"SELECT id FROM runs FINAL WHERE {where} ORDER BY {same_task} DESC, ts DESC LIMIT {max(0, limit)}"
    return [run.decode() for (run,) in database.query(sql, where.parameters)]


class _CauseCount(NamedTuple):
    """The runs that have one cause."""

    total: int = 0
    pending: int = 0
    latest: Sequence[tuple[int, bytes]] = ()  # their start times and ids, newest first


def group_failures(database: Database, wanted: RunFilter) -> FailureGroups:
    """Group the failed runs that match a filter by their deciding call. `wanted.limit` limits the groups.

    The groups are those of the Failures page. Replays are left out, and trials unless a tag asks for them.
    """
    counts = _count_causes(database, wanted)
    largest = sorted(counts.values(), key=lambda count: (count.total, count.latest), reverse=True)[: wanted.limit]
    latest_runs = [tuple(run.decode() for _, run in count.latest) for count in largest]
    causes = {summary.id: summary.cause for summary in get_summaries(database, [runs[0] for runs in latest_runs])}

    groups = []
    for count, runs in zip(largest, latest_runs, strict=True):
        cause = causes.get(runs[0])
        if not cause:  # the run has just been deleted, or scored
            continue
        message = cause.message
        if count.total > 1 and is_only_a_score(cause):  # the message has the note of only one run's score
            message = format_group_title(cause)
        group = FailureGroup(
            signature=cause.signature,
            count=count.total,
            tool=cause.tool,
            message=message,
            is_explained=not is_only_a_score(cause),
            runs=runs,
        )
        groups.append(group)
    return FailureGroups(
        failed=sum(count.total for count in counts.values()),
        groups=tuple(groups),
        shortened=len(counts) > wanted.limit,
        pending=sum(count.pending for count in counts.values()),
    )


def _count_causes(database: Database, wanted: RunFilter) -> dict[bytes, _CauseCount]:
    where = listed_runs(wanted).only_real(wanted.tags).add(f"replay_of = '' AND {CURRENT_CAUSE} != ''")
    where.add(f"(ifNull(passed = false, false) OR {CURRENT_STATUS} != 'running')")
    batches = [where]
    if wanted.q.strip() or wanted.words.strip():
        batches = list(id_filters.by_ids("id", find_matching_runs(database, wanted, where)))

    newest = f"arraySlice(arrayReverseSort(groupArray(({filters.START}, id))), 1, {_RUNS_PER_GROUP})"
    pending = f"countIf(ifNull({tasks.IS_DUE}, false))"
    sql = f"SELECT cause, count(), {pending}, {newest} FROM runs FINAL WHERE $where GROUP BY cause"
    counts = defaultdict[bytes, _CauseCount](_CauseCount)
    for signature, total, due, runs in query_batches(database, sql, batches):
        known = counts[signature]
        latest = sorted([*known.latest, *map(tuple, runs)], reverse=True)[:_RUNS_PER_GROUP]
        counts[signature] = _CauseCount(known.total + total, known.pending + due, latest)
    return counts
