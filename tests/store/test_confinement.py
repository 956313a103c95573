"""A confined database shows one project's rows, however a query reaches a table."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from playhead.config.home import Home
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import LoggedOut
from playhead.schemas.exchange import Event, now
from playhead.schemas.settings import Config, StoreSettings
from playhead.store.confinement import build_table_filters, confine
from playhead.store.connection import open_clickhouse
from playhead.store.database import StoreError
from playhead.store.filters import RunFilter
from playhead.store.read import get_events_without_run, get_recording
from playhead.store.runs import find_run_id, find_runs_to_delete, list_projects, list_runs, resolve_run
from playhead.store.tool_examples import find_tool_examples
from playhead.store.user_sql import VIEWS, run_query
from support.journals import TABLES
from support.processes import Workspace
from support.projects import CANARY, project_story, store_stories

OLDEST_ENGINE = Path(sys.prefix) / "oldest-clickhouse"


@contextlib.contextmanager
def oldest_server(folder):
    """Yield a connection to a stand-in server that runs the oldest engine that is supported."""
    if not OLDEST_ENGINE.is_dir():
        pytest.skip("`make test-slow` installs the oldest engine")
    with Workspace(folder) as workspace:
        command = [sys.executable, "-m", "support.clickhouse_server", folder / "server"]
        env = {"PYTHONPATH": f"{OLDEST_ENGINE}:{Path(__file__).parents[1]}"}
        url = workspace.spawn(command, env, stdout=subprocess.PIPE, text=True).stdout.readline().strip()
        config = Config(store=StoreSettings(url=f"{url}/playhead"))
        with contextlib.closing(open_clickhouse(Home(workspace.home), config)) as database:
            yield database


@pytest.fixture(scope="module", params=["embedded", pytest.param("oldest server", marks=pytest.mark.slow)])
def empty_store(request, tmp_path_factory):
    if request.param == "embedded":
        yield request.getfixturevalue("engine")
        return
    with oldest_server(tmp_path_factory.mktemp("oldest")) as database:
        yield database


@pytest.fixture(scope="module")
def store(empty_store, tmp_path_factory):
    """Three projects that use one label. Only `hr` has the canary."""
    stories = [project_story("default", "parcel"), project_story("shop", "parcel"), project_story("hr", CANARY)]
    stories.append(project_story("hr", CANARY, label="leave-2"))
    reports = [Event(f"@hr:{CANARY}", now(), None, "comparison", {}), Event("@shop:c", now(), None, "comparison", {})]
    reports += [Event("e", now(), None, "experiment", {}), LoggedOut().as_event(None, now(), CANARY)]
    store_stories(empty_store, tmp_path_factory.mktemp("home"), stories, reports)
    return empty_store


def dump(database, sql):
    return b"".join(row for (row,) in database.query(f"SELECT formatRow('TSVRaw', *) FROM ({sql})")).decode("latin-1")


def test_every_table_has_a_decision(store):
    rows = store.query("SELECT name FROM system.tables WHERE database = currentDatabase() AND engine != 'View'")
    undecided = {name.decode() for (name,) in rows} - set(build_table_filters("shop"))
    assert not undecided, "say in `build_table_filters` which rows of these tables a project may read"


@pytest.mark.parametrize("project", ["shop", "default"])
def test_no_table_or_view_shows_another_projects_rows(store, project):
    for table in [*TABLES, *(f"{view}_view" for view in VIEWS)]:
        assert CANARY in dump(confine(store, "hr"), f"SELECT * FROM {table}"), table
        own_rows = dump(confine(store, project), f"SELECT * FROM {table}")
        assert [text for text in ("parcel", CANARY, "@hr:") if text in own_rows] == ["parcel"], table


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM runs AS r FINAL",
        "SELECT (SELECT min(id) FROM runs)",
        "SELECT if('@hr:ticket-1' IN (SELECT run FROM steps), '@hr:', '')",
        "SELECT s.run, r.id FROM steps AS s CROSS JOIN runs AS r",
        "SELECT id FROM runs UNION ALL SELECT run FROM pieces UNION ALL SELECT run FROM events",
        "WITH latest AS (SELECT id FROM runs FINAL) SELECT * FROM latest",
        "SELECT '@shop:' AS id, summary FROM runs",
    ],
)
def test_a_table_is_confined_wherever_a_query_reads_it(store, sql):
    assert "@hr:" in str(store.query(sql))
    assert "@hr:" not in str(confine(store, "shop").query(sql))


def test_a_confinement_ends_with_its_query_and_never_widens(store):
    count = "SELECT uniqExact(id) FROM runs"
    shop = confine(store, "shop")
    databases = [shop, store, confine(shop, "hr"), confine(shop, None)]
    assert [database.query(count)[0][0] for database in databases] == [1, 4, 0, 1]


def test_a_report_belongs_to_the_project_that_its_id_names(store):
    found = {name: [event.id for event in get_events_without_run(confine(store, name))] for name in ("shop", "default")}
    assert found == {"shop": ["@shop:c"], "default": ["e"]}


def test_a_table_without_a_filter_shows_no_rows(store):
    assert store.query("SELECT count() FROM steps", filters={"runs": "1"})[0][0] == 0


@pytest.mark.parametrize("handling", ["ignored", "refused"])
def test_a_server_that_does_not_apply_filters_shows_nothing(store, monkeypatch, handling):
    """The first name is a harmless setting of the same type, and the second does not exist."""
    names = {"ignored": "http_response_headers", "refused": "no_such_setting"}
    monkeypatch.setattr("playhead.store.database._FILTERS_SETTING", names[handling])
    monkeypatch.setattr(store, "_tables", [])
    with pytest.raises(StoreError, match="cannot keep projects apart"):
        confine(store, "shop").query("SELECT id FROM runs")


def test_a_projects_name_cannot_carry_sql(store):
    with pytest.raises(PlayheadError, match="cannot be a project's name"):
        confine(store, "x') OR ('1")
    with pytest.raises(PlayheadError, match="cannot be a project's name"):
        list_runs(store, RunFilter(project="x') OR ('1"))


def test_a_members_sql_reads_the_views_of_their_project(store):
    rows = run_query(confine(store, "shop"), "SELECT DISTINCT run FROM steps JOIN runs ON run = runs.id").rows
    assert list(rows) == [["@shop:ticket-1"]]
    with pytest.raises(PlayheadError, match="pieces could lead outside"):
        run_query(confine(store, "shop"), "SELECT * FROM pieces")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT run FROM steps AS runs",
        "WITH steps AS (SELECT * FROM steps AS runs) SELECT run FROM steps",
        "WITH runs AS (SELECT * FROM steps AS runs) SELECT * FROM runs",
        "WITH RECURSIVE steps AS (SELECT * FROM steps AS runs) SELECT run FROM steps",
        "SELECT id FROM runs WHERE throwIf(startsWith(id, '@hr'), '@hr:') = 0",
        "SELECT id FROM runs WHERE toInt8(if(id LIKE '%hr%', id, '1')) = 1",
        "SELECT id FROM runs WHERE toInt8(if(title LIKE '%zebra%', title, '1')) = 1",
        "SELECT run FROM steps WHERE toInt8(if(run LIKE '%hr%', run, '1')) = 1",
        "SELECT run FROM messages WHERE toInt8(if(text LIKE '%zebra%', text, '1')) = 1",
        "SELECT run FROM scores WHERE toInt8(if(run LIKE '%hr%', run, '1')) = 1",
    ],
)
@pytest.mark.parametrize("project", ["shop", "default"])
def test_neither_an_alias_nor_an_error_in_a_members_sql_shows_another_project(store, project, sql):
    try:
        answer = str(list(run_query(confine(store, project), sql).rows))
    except PlayheadError as error:
        answer = str(error)
    assert "@hr:" not in answer
    assert CANARY not in answer


def test_a_run_is_found_without_its_project(store):
    shop = confine(store, "shop")
    assert [resolve_run(shop, name) for name in ("ticket-1", "tick", "@shop:t", "last")] == 4 * ["@shop:ticket-1"]
    assert [resolve_run(store, name) for name in ("ticket-1", "leave-2", "lea")] == ["ticket-1", *2 * ["@hr:leave-2"]]
    assert find_run_id(store, "lea") is None
    with pytest.raises(PlayheadError, match="such as @hr:ticket-1, @shop:ticket-1, ticket-1"):
        resolve_run(store, "tick")
    for name in ("leave-2", "@hr:leave-2", "@h"):
        with pytest.raises(NotFoundError):
            resolve_run(shop, name)


def test_the_owner_lists_projects_and_filters_by_one(store):
    assert list_projects(store) == ["default", "hr", "shop"]
    assert list_projects(confine(store, "shop")) == ["shop"]
    for project, ids in {"shop": ["@shop:ticket-1"], "default": ["ticket-1"], "sho": []}.items():
        assert [run.id for run in list_runs(store, RunFilter(project=project)).runs] == ids


def test_a_user_is_deleted_in_one_project_at_a_time(store):
    with pytest.raises(PlayheadError, match="runs of 3 projects match"):
        find_runs_to_delete(store, [], "", user="user-1")
    assert find_runs_to_delete(confine(store, "shop"), [], "", user="user-1") == ["@shop:ticket-1"]


def test_a_simulator_gets_examples_only_from_the_runs_own_project(store):
    examples = {run: find_tool_examples(store, [get_recording(store, run)]) for run in ("ticket-1", "@hr:leave-2")}
    assert {run: [example.run for example in found] for run, found in examples.items()} == {
        "ticket-1": [],
        "@hr:leave-2": ["@hr:ticket-1"],
    }
