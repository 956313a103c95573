"""Look up the logins that were ended on any of the instances that share a store."""

from datetime import datetime

from playhead.schemas.events import LoggedOut
from playhead.store.database import Database, to_microseconds
from playhead.store.filters import START, Conditions


def has_logout(database: Database, login_id: str, since: datetime) -> bool:
    """Return whether a login has been ended since a time."""
    where = Conditions("run = ''", f"{START} >= {to_microseconds(since)}")
    where.equals("kind", LoggedOut.KIND).equals("id", login_id)
    return bool(database.query(f"SELECT 1 FROM events WHERE {where} LIMIT 1", where.parameters))
