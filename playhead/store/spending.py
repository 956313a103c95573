"""Write and read the `spending` table, through which instances share their budgets.

Each instance writes only its own totals, and a later total replaces an earlier one. So a row that is written twice
changes nothing, and an account's spending is the sum of its rows.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from datetime import date

from msgspec.structs import astuple

from playhead.schemas.budgets import DIGEST_BYTES, Account, BudgetSettings, DaySpending
from playhead.schemas.projects import DEFAULT_PROJECT, NAME_PATTERN
from playhead.schemas.spending import SpendingRecord
from playhead.store.database import ClickHouse, Database, Row
from playhead.store.filters import IS_JUDGE

MAX_LISTED_USERS = 100
"""How many of a project's end users without a budget of their own are listed, for the day and for the month."""

_COLUMNS = {
    "day": "Date",
    "project": "String",
    "scope": "String",
    "name": "String",
    "source": "String",
    "version": "UInt64",
    "usd": "Float64",
    "inexact_calls": "UInt64",
    "reserved_usd": "Float64",
}
_TOTALS = "SELECT project, scope, name, toString(day), sum(usd), sum(inexact_calls) FROM spending FINAL"
_BY_ACCOUNT_AND_DAY = "GROUP BY project, scope, name, day"
_USER_DIGEST = f"lower(hex(substring(SHA256(user), 1, {DIGEST_BYTES})))"
_MAX_NAMES_PER_QUERY = 2000


def write_own_spending(database: ClickHouse, source: str, totals: Iterable[tuple[DaySpending, int]]) -> None:
    """Store an instance's totals. Each comes with a version, which must rise whenever the total changes."""
    rows = [
        (spending.day, *spending.account, source, version, spending.usd, spending.inexact_calls, spending.reserved_usd)
        for spending, version in totals
    ]
    database.insert("spending", _COLUMNS, rows)


def announce_instance(database: ClickHouse, source: str, today: date) -> None:
    """Tell the other instances that this one is running."""
    database.insert("spending", _COLUMNS, [(today, "", "instance", "", source, time.time_ns(), 0.0, 0, 0.0)])


def list_other_instances(database: Database, source: str, announced_since: int) -> list[str]:
    """List the other instances that have announced themselves since a store time."""
    rows = database.query(
        "SELECT DISTINCT source FROM spending WHERE project = '' AND scope = 'instance' AND source != {source:String} "
        "AND written_at >= fromUnixTimestamp64Micro({since:Int64})",
        {"source": source, "since": announced_since},
    )
    return [other.decode() for (other,) in rows]


def sum_reservations(database: Database, sources: list[str], first_day: date) -> dict[Account, float]:
    """Return what these instances have reserved for their calls in flight."""
    if not sources:
        return {}
    rows = database.query(
        "SELECT project, scope, name, sum(reserved_usd) FROM spending FINAL "
        "WHERE day >= toDate({first_day:String}) AND source IN {sources:Array(String)} AND reserved_usd > 0 "
        "GROUP BY project, scope, name",
        {"first_day": first_day.isoformat(), "sources": sources},
    )
    return {Account(project.decode(), scope.decode(), name.decode()): usd for project, scope, name, usd in rows}


def copy_uncounted_steps(
    database: ClickHouse, settings: BudgetSettings, keys: Collection[Account], first_day: date, from_version: int
) -> None:
    """Add the paid steps that no proxy has counted to the accounts that have a budget.

    These are calls from before a budget was set, and those of replays, judges and `playhead run`. An end user is not
    charged for a replay or a judge. Spans are left out, since their calls did not pass through Playhead.
    """
    projects = [name for name, budgets in settings.projects.items() if budgets.is_set]
    projects_with_users = [name for name in settings.projects if settings.limits_users(name)]
    database.execute(
        f"""
        INSERT INTO spending ({", ".join(_COLUMNS)})
        SELECT day, project, account.1, account.2, id, version, usd, is_inexact, 0
        FROM (
            SELECT
                toDate(ts) AS day, id, version, user, run,
                coalesce(nullIf(extract(run, '^@({NAME_PATTERN}):'), ''), '{DEFAULT_PROJECT}') AS project,
                JSONExtractString(facts, 'key') AS key,
                ifNull(cost_usd, JSONExtractFloat(step, 'cost_at_least_usd')) AS usd,
                cost_usd IS NULL AS is_inexact,
                {IS_JUDGE} AS is_judge
            FROM steps
            WHERE toDate(ts) >= toDate({{first_day:String}}) AND version >= {{from_version:UInt64}}
                AND model != '' AND status < 300 AND (cost_usd > 0 OR cost_usd IS NULL)
                AND NOT JSONExtractBool(facts, 'is_budgeted') AND NOT JSONExtractBool(step, 'from_span')
        )
        ARRAY JOIN [('project', project), ('key', key), ('user', {_USER_DIGEST})] AS account
        WHERE multiIf(
            account.1 = 'project', has({{projects:Array(String)}}, project),
            account.1 = 'key', has({{keys:Array(String)}}, concat(project, ':', key)),
            user != '' AND NOT is_judge
                AND ({int(settings.each_user.is_set)} OR has({{projects_with_users:Array(String)}}, project))
                AND run NOT IN (SELECT id FROM runs WHERE replay_of != '' AND version >= {{from_version:UInt64}})
        )
        """,
        {
            "first_day": first_day.isoformat(),
            "from_version": from_version,
            "projects": projects,
            "projects_with_users": projects_with_users,
            "keys": [f"{key.project}:{key.name}" for key in keys],
        },
    )


def get_store_time(database: Database) -> int:
    """Return the store's time in microseconds."""
    return int(database.query("SELECT toUnixTimestamp64Micro(now64(6))")[0][0])


def list_spent_elsewhere(database: Database, source: str, first_day: date, written_since: int) -> list[DaySpending]:
    """Sum all rows but an instance's own, for the accounts and days that have had such a row since a store time."""
    is_other = "day >= toDate({first_day:String}) AND scope != 'instance' AND source != {source:String}"
    changed = (
        "SELECT day, project, scope, name FROM spending "
        f"WHERE {is_other} AND written_at >= fromUnixTimestamp64Micro({{since:Int64}})"
    )
    rows = database.query(
        f"{_TOTALS} WHERE {is_other} AND (day, project, scope, name) IN ({changed}) {_BY_ACCOUNT_AND_DAY}",
        {"first_day": first_day.isoformat(), "source": source, "since": written_since},
    )
    return _to_spending(rows)


def list_spending(database: Database, users: Sequence[str], first_day: date, today: date) -> list[DaySpending]:
    """List the daily spending of keys, projects, the end users with these digests, and those who spent most."""
    is_in_month = "day >= toDate({first_day:String})"
    parameters = {"first_day": first_day.isoformat(), "today": today.isoformat()}
    is_top_user = " OR ".join(
        f"""(project, name) IN (
            SELECT project, name FROM spending FINAL WHERE scope = 'user' AND {is_in_period}
            GROUP BY project, name ORDER BY sum(usd) DESC, name LIMIT {MAX_LISTED_USERS} BY project
        )"""
        for is_in_period in (is_in_month, "day = toDate({today:String})")
    )
    sql = f"{_TOTALS} WHERE {is_in_month} AND (scope IN ('key', 'project') OR {is_top_user}) {_BY_ACCOUNT_AND_DAY}"
    rows = list(database.query(sql, parameters))

    sql = f"{_TOTALS} WHERE {is_in_month} AND scope = 'user' AND name IN {{users:Array(String)}} {_BY_ACCOUNT_AND_DAY}"
    for some_users in _split(users):
        rows += database.query(sql, {**parameters, "users": some_users})
    by_account_and_day = {(spending.account, spending.day): spending for spending in _to_spending(rows)}
    return list(by_account_and_day.values())


def list_records(database: Database, first_day: date) -> list[SpendingRecord]:
    """List the spending that stored steps would not bring back, since an instance counted it or its step is gone."""
    rows = database.query(
        "SELECT toString(day), project, scope, name, source, version, greatest(usd, 0), inexact_calls "
        "FROM spending FINAL WHERE day >= toDate({first_day:String}) AND scope != 'instance' "
        "AND source NOT IN (SELECT id FROM steps WHERE toDate(ts) >= toDate({first_day:String}))",
        {"first_day": first_day.isoformat()},
    )
    return [
        SpendingRecord(
            date.fromisoformat(day.decode()), project.decode(), scope.decode(), name.decode(), source.decode(), *figures
        )
        for day, project, scope, name, source, *figures in rows
    ]


def write_records(database: ClickHouse, records: Iterable[SpendingRecord]) -> None:
    """Store a backup's spending. What the store already has is not counted twice."""
    database.insert("spending", _COLUMNS, [(*astuple(record), 0.0) for record in records])


def find_user_ids(database: Database, digests: Sequence[str], first_day: date) -> dict[str, str]:
    """Map digests to the ids of end users. A user is left out if no stored step has the id."""
    sql = (
        f"SELECT {_USER_DIGEST} AS digest, user "
        "FROM (SELECT DISTINCT user FROM steps WHERE toDate(ts) >= toDate({first_day:String})) "
        "WHERE digest IN {digests:Array(String)}"
    )
    found = {}
    for some_digests in _split(digests):
        for digest, user in database.query(sql, {"first_day": first_day.isoformat(), "digests": some_digests}):
            found[digest.decode()] = user.decode("utf-8", "replace")
    return found


def _split(names: Sequence[str]) -> list[list[str]]:
    return [list(names[start : start + _MAX_NAMES_PER_QUERY]) for start in range(0, len(names), _MAX_NAMES_PER_QUERY)]


def _to_spending(rows: Iterable[Row]) -> list[DaySpending]:
    return [
        DaySpending(
            Account(project.decode(), scope.decode(), name.decode()), date.fromisoformat(day.decode()), usd, inexact
        )
        for project, scope, name, day, usd, inexact in rows
    ]
