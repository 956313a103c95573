"""Find the traces that are stored but are not runs, because none of their spans has shown an agent at work."""

from playhead.schemas.spans import Span
from playhead.store.database import Database
from playhead.store.filters import START, Conditions, parse_time

_END = f"{START} + toInt64(JSONExtractFloat(data, 'duration_ms') * 1000)"


def find_unlisted_traces(database: Database, ended_before: str, user: str, session: str, until: str) -> list[str]:
    """Return the ids under which the traces that match these filters are stored. An empty filter matches all."""
    having = Conditions()
    if user:
        having.add(f"max(JSONExtractString(data, 'user') = {having.bind_text(user)})")
    if session:
        having.add(f"max(JSONExtractString(data, 'session') = {having.bind_text(session)})")
    if until:
        having.before(parse_time(until), f"min({START})")
    if ended_before:
        having.before(parse_time(ended_before), f"max({_END})")
    unlisted = f"kind = '{Span.KIND}' AND run NOT IN (SELECT id FROM runs)"
    rows = database.query(f"SELECT run FROM events WHERE {unlisted} GROUP BY run HAVING {having}", having.parameters)
    return [run.decode() for (run,) in rows]
