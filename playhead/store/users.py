"""List users and sessions with their figures. Only real runs count."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import asdict

from playhead.schemas.errors import PlayheadError
from playhead.schemas.stats import SessionPage, SessionStats, UserPage, UserStats
from playhead.store import filters
from playhead.store.database import Database, Row
from playhead.store.filters import LIVE_RUNS, Scope
from playhead.store.runs import get_summaries
from playhead.store.stats import MAX_ROWS, RUN_TOTALS, parse_run_totals

_MAX_USERS_PER_SESSION = 20

_ORDERS = {
    "last_seen": "last_seen DESC",
    "runs": "run_count DESC",
    "cost": "known_cost DESC",
    "pass_rate": "pass_counts[1] / nullIf(pass_counts[2], 0) NULLS LAST, pass_counts[2] DESC",
    "name": "name",
}
SORTS = tuple(_ORDERS)


@dataclass(frozen=True, kw_only=True)
class GroupFilter(Scope):
    """Which users or sessions to list, and in what order."""

    sort: str = "last_seen"
    """One of `SORTS`. The latest or the largest comes first, but the lowest pass rate."""
    limit: int = 50
    cursor: str = ""


class _GroupPage(NamedTuple):
    """One page of users or sessions, as the store returns it."""

    rows: list[Row]
    next: str | None


def list_users(database: Database, wanted: GroupFilter) -> UserPage:
    """Return one page of users. Runs without a user are left out."""
    page = _query_groups(database, "user", "uniqExactIf(session, session != '')", wanted)
    users = [
        UserStats(**asdict(parse_run_totals(totals)), user=user.decode(), sessions=sessions)
        for user, sessions, *totals in page.rows
    ]
    return UserPage(users, page.next)


def list_sessions(database: Database, wanted: GroupFilter) -> SessionPage:
    """Return one page of sessions. Runs without a session are left out."""
    columns = f"arraySort(groupUniqArrayIf({_MAX_USERS_PER_SESSION})(user, user != '')), argMin(id, (ts, id))"
    page = _query_groups(database, "session", columns, wanted)
    first_runs = get_summaries(database, [first_run.decode() for _, _, first_run, *_ in page.rows])
    titles = {run.id: run.title for run in first_runs}
    sessions = [
        SessionStats(
            **asdict(parse_run_totals(totals)),
            session=session.decode(),
            users=[user.decode() for user in users],
            title=titles.get(first_run.decode(), ""),
        )
        for session, users, first_run, *totals in page.rows
    ]
    return SessionPage(sessions, page.next)


def _query_groups(database: Database, key: str, columns: str, wanted: GroupFilter) -> _GroupPage:
    """Group runs by a column. Each row has that column's value, then `columns`, and then `RUN_TOTALS`."""
    _check_filter(wanted)
    offset = int(wanted.cursor or 0)
    where = filters.real_traffic(wanted, "id").add(f"{key} != ''")
    rows = database.query(
        f"SELECT {key} AS name, {columns}, {RUN_TOTALS} FROM {LIVE_RUNS} WHERE {where} "
        f"GROUP BY name ORDER BY {_ORDERS[wanted.sort]}, name LIMIT {wanted.limit + 1} OFFSET {offset}",
        where.parameters,
    )
    next_cursor = None
    if len(rows) > wanted.limit:
        next_cursor = str(offset + wanted.limit)
    return _GroupPage(list(rows[: wanted.limit]), next_cursor)


def _check_filter(wanted: GroupFilter) -> None:
    if not 1 <= wanted.limit <= MAX_ROWS:
        raise PlayheadError(f"limit must be from 1 to {MAX_ROWS}. To get more rows, pass `next` as the cursor.")
    if wanted.sort not in SORTS:
        raise PlayheadError(f"cannot sort by '{wanted.sort}'. Use one of {', '.join(SORTS)}.")
    if not re.fullmatch(r"[0-9]{0,12}", wanted.cursor):
        raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier response unchanged.")
