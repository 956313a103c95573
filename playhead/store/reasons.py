"""Why each route sent its calls where it did, and why it passed over other candidates."""

from collections.abc import Sequence

from playhead.schemas.trends import Reason
from playhead.store.calls import ROUTED
from playhead.store.conditions import Conditions
from playhead.store.database import Database

_MOST_PER_ROUTE = 12
_CHOSEN = f"""(
    SELECT run, ts, id, tags, rule, JSONExtractString(step, 'route', 'reason') AS reason,
        if(empty(attempts), '', attempts[-1].1) AS target
    FROM {ROUTED}
)"""
_RULED_OUT = f"""(
    SELECT run, ts, id, tags, rule, JSONExtractString(one, 'reason') AS reason,
        JSONExtractString(one, 'target') AS target
    FROM {ROUTED} ARRAY JOIN JSONExtractArrayRaw(step, 'route', 'candidates') AS one
    WHERE NOT JSONExtractBool(one, 'eligible')
)"""


def chosen(database: Database, tags: Sequence[str], since: str) -> list[Reason]:
    return _reasons(database, _CHOSEN, Conditions.of_real_use(tags, since))


def ruled_out(database: Database, tags: Sequence[str], since: str) -> list[Reason]:
    return _reasons(database, _RULED_OUT, Conditions.of_real_use(tags, since))


def _reasons(database: Database, source: str, conditions: Conditions) -> list[Reason]:
    rows = database.query(
        f"SELECT rule, target, argMax(reason, ts), count() AS calls, argMax(run, (ts, id)), argMax(id, (ts, id)) "
        f"FROM {source} WHERE {conditions} GROUP BY rule, target, replaceRegexpAll(reason, '[0-9][0-9.,]*', '') "
        f"ORDER BY rule, calls DESC, target LIMIT {_MOST_PER_ROUTE} BY rule",
        conditions.parameters,
    )
    return [
        Reason(rule.decode(), target.decode() or None, reason.decode(), calls, run.decode(), step.decode())
        for rule, target, reason, calls, run, step in rows
    ]
