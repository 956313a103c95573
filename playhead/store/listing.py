"""Lists runs, and finds one by the name that a person types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import get_args

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import RunPage, RunSummary, Status
from playhead.store.batch import folded
from playhead.store.database import Database, as_hex, microseconds

MOST_RUNS = 1000
_LONGEST_TEXT = 2000
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_STATUS_NOW = "if(status = 'running' AND ifNull(quiet_at <= now64(6), 0), 'incomplete', status)"
_SAYS = "SELECT run FROM %s WHERE position(words, unhex({q:String})) > 0"


@dataclass(frozen=True)
class RunFilter:
    """As the user gave it. An empty value filters nothing."""

    status: str = ""
    tags: Sequence[str] = ()
    q: str = ""
    since: str = ""
    limit: int = 50
    cursor: str = ""


def list_runs(database: Database, wanted: RunFilter) -> RunPage:
    conditions, parameters = _conditions(wanted)
    rows = database.query(
        f"SELECT summary FROM runs FINAL WHERE {' AND '.join(conditions) or '1'} "
        "ORDER BY ts DESC, id DESC LIMIT {limit:UInt32}",
        parameters | {"limit": wanted.limit + 1},
    )
    runs = [_as_of_now(jsontext.decode(summary, RunSummary)) for (summary,) in rows[: wanted.limit]]
    more = len(rows) > wanted.limit
    return RunPage(runs, f"{microseconds(runs[-1].started_at)}-{as_hex(runs[-1].id)}" if more else None)


def _as_of_now(run: RunSummary) -> RunSummary:
    return replace(run, status="incomplete") if run.quiet_at and run.quiet_at <= now() else run


def _conditions(wanted: RunFilter) -> tuple[list[str], dict[str, int | str | list[str]]]:
    conditions: list[str] = []
    parameters: dict[str, int | str | list[str]] = {}
    if not 1 <= wanted.limit <= MOST_RUNS:
        raise PlayheadError(f"limit must be from 1 to {MOST_RUNS}. Follow `next` for more.")
    if len(wanted.q) + sum(len(tag) + 20 for tag in wanted.tags) > _LONGEST_TEXT:
        raise PlayheadError(f"the search and tags may have {_LONGEST_TEXT} characters together. Use fewer.")
    if wanted.status:
        if wanted.status not in get_args(Status):
            raise PlayheadError(f"'{wanted.status}' is not a status. Use one of {', '.join(get_args(Status))}.")
        conditions.append(f"{_STATUS_NOW} = {{status:String}}")
        parameters["status"] = wanted.status
    for index, tag in enumerate(filter(None, wanted.tags)):
        key, equals, value = tag.partition("=")
        conditions.append(f"mapContains(tags, unhex({{key{index}:String}}))")
        parameters[f"key{index}"] = as_hex(key)
        if equals:
            conditions.append(f"tags[unhex({{key{index}:String}})] = unhex({{value{index}:String}})")
            parameters[f"value{index}"] = as_hex(value)
    if wanted.q:
        conditions.append(f"id IN ({_SAYS % 'pieces'} UNION ALL {_SAYS % 'steps'})")
        parameters["q"] = as_hex(folded(wanted.q))
    if wanted.since:
        conditions.append("toUnixTimestamp64Micro(ts) >= {since:Int64}")
        parameters["since"] = microseconds(_moment(wanted.since))
    if wanted.cursor:
        if not (found := re.fullmatch(r"([0-9]{1,18})-((?:[0-9a-f]{2}){1,800})", wanted.cursor)):
            raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier answer unchanged.")
        conditions.append("(toUnixTimestamp64Micro(ts), id) < ({before:Int64}, unhex({before_id:String}))")
        parameters |= {"before": int(found[1]), "before_id": found[2]}
    return conditions, parameters


def _moment(text: str) -> datetime:
    try:
        if span := re.fullmatch(r"(\d+)([smhdw])", text):
            return now() - timedelta(**{_UNITS[span[2]]: int(span[1])})
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) |(?<=\.\d{6}) ", "+", text))  # a URL's + reads as a space
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise PlayheadError(f"'{text}' is not a time. Write since as 30m, 12h, 7d or 2026-12-24T18:00Z.") from None


def resolve_run(database: Database, name: str, replays: bool = True) -> str:
    """`name` is an id, a prefix of just one, or `last`, which may be told to pass over replays."""
    if name == "last":
        wanted = "1" if replays else "replay_of = ''"
        for (newest,) in database.query(f"SELECT id FROM runs FINAL WHERE {wanted} ORDER BY ts DESC, id DESC LIMIT 1"):
            return str(newest.decode())
        raise NotFoundError("no run has been recorded yet. Record one with `playhead run -- python agent.py`.")
    sql = "SELECT DISTINCT id FROM runs WHERE startsWith(id, unhex({name:String})) ORDER BY id LIMIT 6"
    ids: list[str] = [id.decode() for (id,) in database.query(sql, {"name": as_hex(name)})] if name else []
    if not ids:
        raise NotFoundError(f"there is no run '{name}'. `playhead runs` lists them.")
    if len(ids) > 1 and name not in ids:
        raise PlayheadError(f"'{name}' starts several runs, such as {', '.join(ids[:5])}. Give more of the id.")
    return ids[0]
