"""Count the runs that have a cause, and the different messages among those whose causes have one signature."""

from collections.abc import Sequence

from msgspec import Struct

from playhead.store.database import Database
from playhead.store.filters import CAUSE_MESSAGE, CURRENT_CAUSE, REAL_RUNS, Conditions, Scope

_MAX_MESSAGES = 5


class CauseMessage(Struct, frozen=True):
    """The runs whose causes have the same signature and the same message."""

    key: str
    """The value for the `cause_message` filter."""
    message: str
    """The message."""
    runs: int
    """The number of such runs."""


def count_runs_with_a_cause(database: Database, scope: Scope) -> int:
    """Count the real runs that went wrong."""
    where = Conditions(f"{CURRENT_CAUSE} != ''").within(scope, "id")
    [(count,)] = database.query(f"SELECT count() FROM {REAL_RUNS} WHERE {where}", where.parameters)
    return int(count)


def get_cause_messages(database: Database, scope: Scope, signatures: Sequence[str]) -> dict[str, list[CauseMessage]]:
    """Return the most common messages among the real runs of each signature."""
    messages: dict[str, list[CauseMessage]] = {signature: [] for signature in signatures}
    if not signatures:
        return messages
    where = Conditions(f"{CURRENT_CAUSE} != ''").within(scope, "id").is_in("cause", signatures)
    rows = database.query(
        f"SELECT cause, {CAUSE_MESSAGE} AS key, any(JSONExtractString(summary, 'cause', 'message')), count() AS total "
        f"FROM {REAL_RUNS} WHERE {where} GROUP BY cause, key "
        f"ORDER BY total DESC, max(ts) DESC LIMIT {_MAX_MESSAGES} BY cause",
        where.parameters,
    )
    for signature, key, message, runs in rows:
        messages[signature.decode()].append(CauseMessage(key.decode(), message.decode(), runs))
    return messages
