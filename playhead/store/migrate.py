"""Brings a store up to date with the numbered SQL files in schemas/migrations."""

import random
import re
import time
from importlib import resources

from playhead.schemas.errors import PlayheadError
from playhead.store.database import ClickHouse, StoreError, identifier

_LEDGER = """
    CREATE TABLE IF NOT EXISTS migrations (number UInt32, applied_at DateTime('UTC') DEFAULT now())
    ENGINE = ReplacingMergeTree ORDER BY number
"""
OLDEST_VERSION = (25, 8)

_TRIES = 10
_A_RACE = re.compile(
    r"_ALREADY_EXISTS|CANNOT_ASSIGN_ALTER|UNFINISHED|DEADLOCK_AVOIDED|UNKNOWN_TABLE|TABLE_IS_READ_ONLY|METADATA_MISMATCH"
)


def try_a_write(database: ClickHouse) -> None:
    """Raises if the store takes no row at all. It changes nothing: the first migration is noted already."""
    database.insert("migrations", {"number": "UInt32"}, [(1,)])


def check_version(database: ClickHouse) -> None:
    """Raises for a ClickHouse that is too old."""
    version = database.query("SELECT version()")[0][0].decode()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VERSION:
        raise StoreError(
            f"{database.name} is ClickHouse {version}, and Playhead needs {OLDEST_VERSION[0]}.{OLDEST_VERSION[1]} or "
            "later. Upgrade ClickHouse, or unset the store's URL to use the embedded engine."
        )


def check_rights(database: ClickHouse, name: str, creates_it: bool) -> None:
    """Raises if the server would refuse to migrate the database of this name. It changes nothing."""
    rights = "SELECT, INSERT, ALTER, CREATE TABLE, CREATE VIEW" + (", CREATE DATABASE" if creates_it else "")
    [(is_read_only,)] = database.query("SELECT getSetting('readonly')")
    if is_read_only:
        raise StoreError(
            f"{database.name} cannot be migrated: its user is read-only. Give Playhead one that may write."
        )
    if not database.is_granted(f"{rights} ON {identifier(name)}.*"):
        raise StoreError(f"{database.name} cannot be migrated. Grant its user {rights} on the database {name}.")


def scripts() -> dict[int, list[str]]:
    """The statements of each migration."""
    files = (
        file for file in (resources.files("playhead.schemas") / "migrations").iterdir() if file.name.endswith(".sql")
    )
    texts = {int(file.name.partition("_")[0]): re.sub(r"(?m)^\s*--.*$", "", file.read_text("utf-8")) for file in files}
    return {number: list(filter(str.strip, re.split(r"(?m);$", text))) for number, text in sorted(texts.items())}


def migrate(database: ClickHouse) -> None:
    """ClickHouse has no lock to take. So each statement is safe to run again, also by several instances at once."""
    check_version(database)
    for tries_left in reversed(range(_TRIES)):
        try:
            return _apply(database)
        except StoreError as error:
            if not (tries_left and _A_RACE.search(str(error))):
                raise
        time.sleep(random.uniform(0.1, 1))
    return None


def _apply(database: ClickHouse) -> None:
    """A file is noted only after all of it ran."""
    known, applied = scripts(), applied_to(database)
    for number in sorted(known.keys() - applied):
        for statement in [*[_LEDGER] * (not applied), *known[number]]:
            for spread in database.topology.statements(statement):
                database.execute(spread)
        database.insert("migrations", {"number": "UInt32"}, [(number,)])
        applied.add(number)


def applied_to(database: ClickHouse) -> set[int]:
    """Raises for a store that this Playhead, with these settings, must not touch."""
    found = database.query(
        "SELECT engine FROM system.tables WHERE database = currentDatabase() AND name = 'migrations'"
    )
    if found and (found[0][0] == b"Distributed") != bool(database.topology.cluster):
        made, way = ("without", "Unset it") if database.topology.cluster else ("with", "Set it")
        raise PlayheadError(
            f"{database.name} was made {made} store.cluster. {way}, or move the runs to a new database with "
            "`playhead export --all` and `playhead import`. Nothing was changed."
        )
    applied = {number for (number,) in database.query("SELECT number FROM migrations")} if found else set()
    if max(applied, default=0) > max(scripts()):
        raise PlayheadError(
            f"the store is at migration {max(applied)}, from a newer Playhead; this one knows {max(scripts())}. "
            "Upgrade Playhead. Nothing was changed."
        )
    return applied
