"""Find the passing runs of a failed run's task, and the failed runs whose cause a change to those makes out of date.

A failed run is compared with up to 5 passing runs from about its time, and its row keeps their ids. Once it has 5, a
new passing run no longer concerns it. Each failed run is therefore explained only a few times, however large its task.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from playhead.analysis.findings.tool_calls import ToolCounts
from playhead.analysis.user_text import is_small_talk
from playhead.analysis.why.contrast import Kinship
from playhead.schemas import jsontext
from playhead.schemas.projects import project_of
from playhead.schemas.runs import EXPERIMENT_TAG, TASK_TAG, RunSummary
from playhead.store import id_filters
from playhead.store.confinement import id_is_in
from playhead.store.database import ClickHouse, Database
from playhead.store.filters import IS_JUDGE, IS_TRIAL, IS_WHY_REPLAY, START, Conditions
from playhead.store.id_filters import query_batches
from playhead.store.write import StoredRun, write_runs

MAX_COMPARED = 5

_TASKS_PER_STATEMENT = 25
_TASK = f"tags['{TASK_TAG}']"
_EXPERIMENT = f"if({IS_TRIAL}, tags['{EXPERIMENT_TAG}'], '')"
_HAS_FAILED = "passed = false"
IS_DUE = f"{_HAS_FAILED} AND NOT is_explained AND NOT {IS_WHY_REPLAY}"
_IS_EXPLAINED = f"{_HAS_FAILED} AND is_explained"
_IS_PASSING_PEER = f"passed = true AND replay_of = '' AND NOT {IS_JUDGE}"


class TaskIdentity(NamedTuple):
    """What says which task a run had. Each part is empty if the run lacks it. Two projects never share a task."""

    project: str
    tag: str
    experiment: str
    opening: str  # a digest of the opening request


class RunRow(NamedTuple):
    """A run's latest row, as far as explaining it needs."""

    summary: RunSummary
    version: int
    task: TaskIdentity
    is_explained: bool
    compared_with: tuple[str, ...]


def get_run_rows(database: Database, runs: Sequence[str]) -> list[RunRow]:
    """Return the rows of those of the runs that exist."""
    columns = f"summary, version, {_TASK}, {_EXPERIMENT}, opening, is_explained, compared_with"
    rows = query_batches(database, f"SELECT {columns} FROM runs FINAL WHERE $where", id_filters.by_ids("id", runs))
    found = []
    for summary_json, version, tag, experiment, opening, is_explained, compared_with in rows:
        summary = jsontext.decode(summary_json, RunSummary)
        if is_small_talk(summary.title):  # an earlier release stored no digest, so the title stands in for it
            opening = b""
        task = TaskIdentity(project_of(summary.id), tag.decode(), experiment.decode(), opening.decode())
        found.append(RunRow(summary, version, task, bool(is_explained), tuple(run.decode() for run in compared_with)))
    return found


def find_kinship(task: TaskIdentity, other: TaskIdentity) -> Kinship:
    """Say how two runs of the same task are related."""
    if not task.tag or task.tag != other.tag:
        return Kinship.REQUEST
    if task.experiment and task.experiment == other.experiment:
        return Kinship.EXPERIMENT
    return Kinship.TAG


def match_task(where: Conditions, task: TaskIdentity) -> str:
    """Return an expression that is true for the runs of a task.

    Where both runs have a task tag, it decides. Two experiments may number their tasks alike, so their trials must open
    alike too.
    """
    in_project = id_is_in(task.project, "id")
    same_opening = f"opening = {where.bind_text(task.opening)}" if task.opening else "false"
    if not task.tag:
        return f"({in_project} AND {same_opening})"
    same_tag = f"{_TASK} = {where.bind_text(task.tag)}"
    if task.experiment:
        same_tag += f" AND ({_EXPERIMENT} IN ('', {where.bind_text(task.experiment)}) OR {same_opening})"
    return f"({in_project} AND ({same_tag} OR {_TASK} = '' AND {same_opening}))"


def find_passing_runs(database: Database, row: RunRow) -> list[str]:
    """Return the passing runs of a run's task, the most closely related and then the nearest in time first."""
    task = row.task
    if not task.tag and not task.opening:
        return []
    where = Conditions(_IS_PASSING_PEER)
    where.add(match_task(where, task))
    where.add(f"id IN (SELECT id FROM runs WHERE {where})")  # spares FINAL the other runs
    order = [
        f"{_TASK} = {where.bind_text(task.tag)} DESC",
        f"{_EXPERIMENT} = {where.bind_text(task.experiment)} DESC",
        f"opening = {where.bind_text(task.opening)} DESC",
        f"abs({START} - {where.bind_time(row.summary.started_at)})",
    ]
    sql = f"SELECT id FROM runs FINAL WHERE {where} ORDER BY {', '.join(order)}, id LIMIT {MAX_COMPARED}"
    return [run.decode() for (run,) in database.query(sql, where.parameters)]


def find_passing_replays(database: Database, runs: Sequence[str]) -> dict[str, list[str]]:
    """Return the first passing replays of each of these runs, with those of proofs and fixes last."""
    sql = f"""SELECT replay_of, id FROM runs FINAL WHERE passed = true AND id IN (SELECT id FROM runs WHERE $where)
        ORDER BY {IS_WHY_REPLAY}, ts, id LIMIT {MAX_COMPARED} BY replay_of"""
    replays: dict[str, list[str]] = {run: [] for run in runs}
    for run, replay in query_batches(database, sql, id_filters.by_ids("replay_of", runs)):
        if project_of(replay.decode()) == project_of(run.decode()):  # An imported tape can claim any original.
            replays.setdefault(run.decode(), []).append(replay.decode())
    return replays


def find_unexplained_runs(database: Database, limit: int) -> list[str]:
    """Return the failed runs whose cause does not follow the answer yet, the most recently changed first."""
    where = Conditions(IS_DUE, f"id IN (SELECT id FROM runs WHERE {IS_DUE})")
    rows = database.query(f"SELECT id FROM runs FINAL WHERE {where} ORDER BY version DESC, ts DESC LIMIT {limit}")
    return [run.decode() for (run,) in rows]


def write_explained_runs(database: ClickHouse, rows: Sequence[RunRow]) -> None:
    """Write the next version of these rows, with their new summaries and passing runs."""
    by_id = {row.summary.id: row for row in rows}
    sql = "SELECT id, tools, opening FROM runs FINAL WHERE $where"
    explained = []
    for run, tools, opening in query_batches(database, sql, id_filters.by_ids("id", list(by_id))):
        row = by_id[run.decode()]
        counts = {name.decode(): ToolCounts(*figures) for name, *figures in tools}
        explained.append((StoredRun(row.summary, counts, opening.decode(), row.compared_with), row.version + 1))
    write_runs(database, explained)


def outdate_causes(database: ClickHouse, changed: Collection[str]) -> None:
    """Mark the failed runs that these runs explain, or now could, as to be explained again."""
    if not changed or not database.query(f"SELECT 1 FROM runs WHERE {_IS_EXPLAINED} LIMIT 1"):
        return
    rows = get_run_rows(database, list(changed))
    outdate_dependents(database, rows)
    tasks = list({row.task for row in rows if row.summary.passed and not row.summary.replay_of})
    for start in range(0, len(tasks), _TASKS_PER_STATEMENT):
        where = Conditions(f"length(compared_with) < {MAX_COMPARED}")
        any_task = " OR ".join(match_task(where, task) for task in tasks[start : start + _TASKS_PER_STATEMENT])
        _outdate(database, where.add(f"({any_task})"))


def outdate_dependents(database: ClickHouse, rows: Collection[RunRow]) -> None:
    """Mark the failed runs that were compared with these runs as to be explained again."""
    originals = {row.summary.replay_of for row in rows if row.summary.replay_of}
    for where in id_filters.by_ids("id", list(originals)):
        _outdate(database, where)
    for where in id_filters.by_any_id("compared_with", [row.summary.id for row in rows]):
        _outdate(database, where)


def _outdate(database: ClickHouse, where: Conditions) -> None:
    """Write rows again as unexplained. The version rises by only one, so that any newer summary still wins."""
    where.add(_IS_EXPLAINED)
    outdated = f"SELECT * FROM runs FINAL WHERE {where} AND id IN (SELECT id FROM runs WHERE {where})"
    if not database.query(f"SELECT 1 FROM ({outdated}) LIMIT 1", where.parameters):  # a read needs no free space
        return
    changes = "version + 1 AS version, false AS is_explained"
    database.execute(f"INSERT INTO runs SELECT * REPLACE ({changes}) FROM ({outdated})", where.parameters)
