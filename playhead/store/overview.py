"""Traffic, errors, latency, tokens and cost over time, in all and by model, module or tag."""

from collections.abc import Sequence
from dataclasses import dataclass

from playhead.schemas.errors import PlayheadError
from playhead.schemas.stats import CallFigures
from playhead.schemas.trends import Group, Overview, Window
from playhead.store.calls import CALLS, FIGURES, MODEL, RUNS, figures_in
from playhead.store.conditions import STATUS_NOW, Conditions, check_length
from playhead.store.database import Database, as_hex
from playhead.store.windows import slot_in, window_of

_MOST_SLOTS, _MOST_GROUPS, _MOST_SERIES = 48, 50, 4
_NAMES = {"model": MODEL, "module": "module", "tag": "tags[unhex({key:String})]"}


@dataclass(frozen=True)
class OverviewFilter:
    """As the user gave it. An empty value filters nothing."""

    tags: Sequence[str] = ()
    since: str = ""
    model: str = ""
    module: str = ""
    by: str = "model"


def get_overview(database: Database, wanted: OverviewFilter) -> Overview:
    kind, _, key = wanted.by.partition(":")
    if kind not in _NAMES or bool(key) != (kind == "tag"):
        raise PlayheadError("by is model, module, or tag:KEY, as in tag:release.")
    check_length(wanted.tags, wanted.model, wanted.module, wanted.by)
    calls = _conditions(wanted)
    calls.parameters["key"] = as_hex(key)
    (window, _), source = window_of(database, CALLS, calls, _MOST_SLOTS), f"FROM {CALLS} WHERE {calls}"
    name, slot = f"toString({_NAMES[kind]})", slot_in(window)
    [total] = database.query(f"SELECT {FIGURES} {source}", calls.parameters)
    in_all = database.query(f"SELECT {slot} AS slot, {FIGURES} {source} GROUP BY slot", calls.parameters)
    groups = database.query(
        f"SELECT {name} AS name, {FIGURES} {source} GROUP BY name ORDER BY count() DESC, name LIMIT {_MOST_GROUPS + 1}",
        calls.parameters,
    )
    largest = [row[0] for row in groups[:_MOST_SERIES]]
    each = database.query(
        f"SELECT {name} AS name, {slot} AS slot, {FIGURES} {source} "
        "AND has(arrayMap(one -> unhex(one), {names:Array(String)}), name) GROUP BY name, slot",
        calls.parameters | {"names": [one.hex() for one in largest]},
    )
    series = {one: _series(window, [row[1:] for row in each if row[0] == one]) for one in largest}
    return Overview(
        window,
        wanted.by,
        list(dict.fromkeys(["model", "module", *_by_tags(database, wanted), wanted.by])),
        _statuses(database, wanted),
        Group(None, _figures(total), _series(window, in_all)),
        [Group(one.decode() or None, _figures(rest), series.get(one, [])) for one, *rest in groups[:_MOST_GROUPS]],
        len(groups) > _MOST_GROUPS,
    )


def _conditions(wanted: OverviewFilter) -> Conditions:
    conditions = Conditions.of_real_use(wanted.tags, wanted.since)
    if wanted.model:
        conditions.add(f"{MODEL} = unhex({{model:String}})", model=as_hex(wanted.model))
    if wanted.module:
        conditions.add("module = unhex({module:String})", module=as_hex(wanted.module))
    return conditions


def _by_tags(database: Database, wanted: OverviewFilter) -> list[str]:
    runs = Conditions.of_real_use((), wanted.since)
    sql = f"SELECT arrayJoin(mapKeys(tags)) AS key FROM {RUNS} WHERE {runs} GROUP BY key ORDER BY count() DESC, key"
    return [f"tag:{key.decode()}" for (key,) in database.query(f"{sql} LIMIT {_MOST_GROUPS}", runs.parameters)]


def _statuses(database: Database, wanted: OverviewFilter) -> dict[str, int]:
    runs = Conditions.of_real_use(wanted.tags, wanted.since)
    runs.having_steps(model=wanted.model, module=wanted.module)
    sql = f"SELECT toString({STATUS_NOW}) AS name, count() FROM {RUNS} WHERE {runs} GROUP BY name ORDER BY name"
    return {name.decode(): count for name, count in database.query(sql, runs.parameters)}


def _figures(row: Sequence[object]) -> CallFigures:
    return CallFigures(**figures_in(None, row))


def _series(window: Window, rows: Sequence[Sequence[object]]) -> list[CallFigures | None]:
    by_slot = {slot: _figures(rest) for slot, *rest in rows}
    return [by_slot.get(slot) for slot in range(window.slots)]
