"""Confine the store to one project. This is the only place that keeps projects apart when they are read.

A `ProjectDatabase` sends a filter for each table along with every query. ClickHouse applies it wherever the table is
read, also in subqueries, joins and views. So no query has to remember the project, and another project's rows look as
if they did not exist. A table that has no filter here shows no rows at all.
"""

from collections.abc import Sequence

from playhead.schemas.projects import DEFAULT_PROJECT, NAME_PATTERN, check_project_name
from playhead.store.database import Database, Parameters, Row, TableFilters

NO_ROWS = "0"


class ProjectDatabase:
    """A `Database` in which only one project's rows exist."""

    def __init__(self, database: Database, project: str) -> None:
        check_project_name(project)  # the name becomes part of the SQL
        self.project = project
        self._database = database
        self._filters = build_table_filters(project)

    def query(
        self, sql: str, parameters: Parameters | None = None, filters: TableFilters | None = None
    ) -> Sequence[Row]:
        """See `Database.query`."""
        return self._database.query(sql, parameters, self._narrow(filters))

    def read_only(self, sql: str, filters: TableFilters | None = None) -> bytes:
        """See `Database.read_only`."""
        return self._database.read_only(sql, self._narrow(filters))

    def _narrow(self, filters: TableFilters | None) -> TableFilters:
        """Add a query's own filters to the project's, so that confining a database again never widens it."""
        if filters is None:
            return self._filters
        return {table: f"({own}) AND ({filters.get(table, NO_ROWS)})" for table, own in self._filters.items()}


def confine(database: Database, project: str | None) -> Database:
    """Return the store as one project sees it. Without a project, return it unchanged."""
    if not project or project == get_confinement(database):
        return database
    return ProjectDatabase(database, project)


def get_confinement(database: Database) -> str | None:
    """Return the project that a database is confined to, or None if it shows every project."""
    if isinstance(database, ProjectDatabase):
        return database.project
    return None


def build_table_filters(project: str) -> TableFilters:
    """Return which rows of each table a project may read. Every table of the migrations must be listed here."""
    is_own_run = id_is_in(project, "run")
    # Of the events without a run, a report's id names its project. A routing policy is part of the server's settings.
    is_own_report = f"kind IN ('comparison', 'experiment') AND {id_is_in(project, 'id')}"
    return {
        "runs": id_is_in(project, "id"),
        "steps": is_own_run,
        "exchanges": is_own_run,
        "pieces": is_own_run,
        "terms": is_own_run,
        "events": f"(run != '' AND {is_own_run}) OR (run = '' AND (kind = 'policy' OR {is_own_report}))",
        # Projects that send the same prompt share its row.
        "versions": f"id IN (SELECT setup FROM $database.steps WHERE {is_own_run})",
        "audit_log": f"project = '{project}'",
        "alert_notices": f"project = '{project}'",
        "access_keys": NO_ROWS,
        "spending": f"project = '{project}'",
        "news": NO_ROWS,
        "migrations": NO_ROWS,
    }


def id_is_in(project: str, column: str) -> str:
    """Return the SQL form of `project_of(column) == project`."""
    check_project_name(project)
    has_prefix = f"startsWith({column}, '@{project}:')"
    if project != DEFAULT_PROJECT:
        return has_prefix
    return f"({has_prefix} OR NOT match({column}, '^@{NAME_PATTERN}:'))"
