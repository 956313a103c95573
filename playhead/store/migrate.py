"""Brings a store up to date with the numbered SQL files in schemas/migrations."""

import re
from importlib import resources

from playhead.schemas.errors import PlayheadError
from playhead.store.database import ClickHouse

_LEDGER = """
    CREATE TABLE IF NOT EXISTS migrations (number UInt32, applied_at DateTime('UTC') DEFAULT now())
    ENGINE = ReplacingMergeTree ORDER BY number
"""


def try_a_write(database: ClickHouse) -> None:
    """Raises if the store takes no row at all. It changes nothing: the first migration is noted already."""
    database.insert("migrations", {"number": "UInt32"}, [(1,)])


def migrate(database: ClickHouse) -> None:
    """A file is noted only after all of it ran, so each of its statements must be safe to run again."""
    folder = resources.files("playhead.schemas") / "migrations"
    files = {int(file.name.partition("_")[0]): file for file in folder.iterdir() if file.name.endswith(".sql")}
    database.execute(_LEDGER)
    applied = {number for (number,) in database.query("SELECT number FROM migrations")}
    if max(applied, default=0) > max(files):
        raise PlayheadError(
            f"the store is at migration {max(applied)}, from a newer Playhead; this one knows {max(files)}. "
            "Upgrade Playhead. Nothing was changed."
        )
    for number in sorted(files.keys() - applied):
        script = re.sub(r"(?m)^--.*$", "", files[number].read_text("utf-8"))
        for statement in filter(str.strip, re.split(r"(?m);$", script)):
            database.execute(statement)
        database.insert("migrations", {"number": "UInt32"}, [(number,)])
