"""Bring a store up to date by applying the numbered SQL files in `schemas/migrations`.

ClickHouse offers no lock, so every statement in those files is safe to run again, even by several instances at once.
The files are written for one node, and are rewritten here when the store is a cluster.
"""

import random
import re
import time
from importlib import resources

from playhead.schemas.errors import PlayheadError
from playhead.store.database import ClickHouse, StoreError, Topology, sql_identifier, sql_literal

OLDEST_VERSION = (25, 8)

_CREATE_MIGRATIONS_TABLE = """
    CREATE TABLE IF NOT EXISTS migrations (number UInt32, applied_at DateTime('UTC') DEFAULT now())
    ENGINE = ReplacingMergeTree ORDER BY number
"""
_MAX_TRIES = 10
# ClickHouse's names for the errors that arise when another instance is migrating at the same time.
_RACE_ERROR = re.compile(
    r"_ALREADY_EXISTS|CANNOT_ASSIGN_ALTER|UNFINISHED|DEADLOCK_AVOIDED|UNKNOWN_TABLE|TABLE_IS_READ_ONLY|METADATA_MISMATCH"
)

_CREATE_TABLE = re.compile(
    r"\s*CREATE TABLE IF NOT EXISTS (?P<table>\w+) (?P<columns>.*)"
    r"\bENGINE = (?P<engine>\w*MergeTree)(?:\((?P<version_column>\w+)\))?(?P<rest>.*)",
    re.DOTALL,
)
_ALTER_TABLE = re.compile(r"\s*ALTER TABLE (?P<table>\w+)\s(?P<changes>.*)", re.DOTALL)
_CREATE_VIEW = re.compile(r"\s*(?P<head>CREATE (?:OR REPLACE VIEW|VIEW IF NOT EXISTS) \w+)\s(?P<rest>.*)", re.DOTALL)
# Other tables are sharded by `run`. All versions of a row are then on one shard, where the latest replaces the others.
_SHARDING_KEYS = {
    "alert_notices": "alert",
    "access_keys": "digest",
    "runs": "id",
    "versions": "id",
    "migrations": "number",
    "news": "writer",
    "spending": "name",
    "audit_log": "id",
}


def migrate(database: ClickHouse) -> None:
    """Apply the missing migrations. An error that another instance's migration may have caused is retried."""
    check_version(database)
    for attempt in range(1, _MAX_TRIES + 1):
        try:
            _apply_missing(database)
            return
        except StoreError as error:
            if attempt == _MAX_TRIES or not _RACE_ERROR.search(str(error)):
                raise
        time.sleep(random.uniform(0.1, 1))


def _apply_missing(database: ClickHouse) -> None:
    migrations = load_migrations()
    applied = get_applied_migrations(database)
    if not applied:
        _execute(database, _CREATE_MIGRATIONS_TABLE)
    for number in sorted(migrations.keys() - applied):
        for statement in migrations[number]:
            _execute(database, statement)
        _mark_applied(database, number)  # only now, so that an interrupted migration runs again


def _execute(database: ClickHouse, statement: str) -> None:
    for adapted in adapt_to_topology(statement, database.topology):
        database.execute(adapted)


def _mark_applied(database: ClickHouse, number: int) -> None:
    database.insert("migrations", {"number": "UInt32"}, [(number,)])


def load_migrations() -> dict[int, list[str]]:
    """Return the statements of each migration, in order of their numbers."""
    migrations = {}
    for file in (resources.files("playhead.schemas") / "migrations").iterdir():
        if not file.name.endswith(".sql"):
            continue
        number = int(file.name.partition("_")[0])
        without_comments = re.sub(r"(?m)^\s*--.*$", "", file.read_text("utf-8"))
        statements = re.split(r"(?m);$", without_comments)
        migrations[number] = [statement for statement in statements if statement.strip()]
    return dict(sorted(migrations.items()))


def get_applied_migrations(database: ClickHouse) -> set[int]:
    """Return the numbers of the migrations that the store has.

    Raises PlayheadError for a store that must not be touched: a store from a newer Playhead, or a store that was made
    for another topology.
    """
    rows = database.query("SELECT engine FROM system.tables WHERE database = currentDatabase() AND name = 'migrations'")
    if not rows:
        return set()
    _check_topology(database, was_made_for_cluster=rows[0][0] == b"Distributed")

    applied = {number for (number,) in database.query("SELECT number FROM migrations")}
    latest_applied = max(applied, default=0)
    latest_known = max(load_migrations())
    if latest_applied > latest_known:
        raise PlayheadError(
            f"the store is at migration {latest_applied}, from a newer Playhead; this one knows {latest_known}. "
            "Upgrade Playhead. Nothing was changed."
        )
    return applied


def _check_topology(database: ClickHouse, was_made_for_cluster: bool) -> None:
    alternative = (
        "or move the runs to a new database with `playhead export --all` and `playhead import`. Nothing was changed."
    )
    if was_made_for_cluster and not database.topology.cluster:
        raise PlayheadError(f"{database.name} was made with store.cluster. Set it, {alternative}")
    if database.topology.cluster and not was_made_for_cluster:
        raise PlayheadError(f"{database.name} was made without store.cluster. Unset it, {alternative}")


def check_version(database: ClickHouse) -> None:
    """Raise StoreError if this ClickHouse is too old for Playhead."""
    version = database.query("SELECT version()")[0][0].decode()
    major_and_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if major_and_minor < OLDEST_VERSION:
        raise StoreError(
            f"{database.name} is ClickHouse {version}, and Playhead needs {OLDEST_VERSION[0]}.{OLDEST_VERSION[1]} or "
            "later. Upgrade ClickHouse, or unset the store's URL to use the embedded engine."
        )


def check_privileges(database: ClickHouse, name: str, creates_it: bool) -> None:
    """Raise StoreError if the server would refuse to migrate the database `name`. This changes nothing.

    `creates_it` says that the database does not exist yet.
    """
    [(is_read_only,)] = database.query("SELECT getSetting('readonly')")
    if is_read_only:
        raise StoreError(
            f"{database.name} cannot be migrated: its user is read-only. Give Playhead a user that may write."
        )
    privileges = "SELECT, INSERT, ALTER, CREATE TABLE, CREATE VIEW, DROP VIEW"
    if creates_it:
        privileges += ", CREATE DATABASE"
    if not database.is_granted(f"{privileges} ON {sql_identifier(name)}.*"):
        raise StoreError(f"{database.name} cannot be migrated. Grant its user {privileges} on the database {name}.")


def check_writable(database: ClickHouse) -> None:
    """Raise StoreError if the store accepts no writes. The test rewrites an existing row, so it changes nothing."""
    _mark_applied(database, 1)


def adapt_to_topology(statement: str, topology: Topology) -> list[str]:
    """Return the statements that do on this topology what one statement does on a single node."""
    if not topology.cluster or statement.lstrip().startswith("INSERT"):
        return [statement]
    if create := _CREATE_TABLE.fullmatch(statement):
        return _create_on_cluster(create, topology)
    if alter := _ALTER_TABLE.fullmatch(statement):
        return _alter_on_cluster(alter["table"], alter["changes"], topology)
    if view := _CREATE_VIEW.fullmatch(statement):
        return [f"{view['head']}{topology.on_cluster} {view['rest']}"]
    raise ValueError(f"this statement has no form for a cluster: {statement[:80]}")


def _create_on_cluster(create: re.Match[str], topology: Topology) -> list[str]:
    """Create a Replicated table on every node, and the Distributed table in front of them."""
    table = create["table"]
    replica_arguments = f"'/clickhouse/tables/{{shard}}/{{database}}/{table}', '{{replica}}'"
    if create["version_column"]:
        replica_arguments += f", {create['version_column']}"
    replicated = f"Replicated{create['engine']}({replica_arguments}){create['rest']}"

    key = _SHARDING_KEYS.get(table, "run")
    database = sql_literal(topology.database)
    distributed = f"Distributed('{topology.cluster}', {database}, {table}_local, cityHash64({key}))"
    return [
        f"CREATE TABLE IF NOT EXISTS {topology.local_table(table)} {create['columns']}ENGINE = {replicated}",
        f"CREATE TABLE IF NOT EXISTS {table}{topology.on_cluster} AS {table}_local ENGINE = {distributed}",
    ]


def _alter_on_cluster(table: str, changes: str, topology: Topology) -> list[str]:
    """Alter the Replicated tables. The Distributed table has no indexes, so it gets only the changes to columns."""
    statements = [f"ALTER TABLE {topology.local_table(table)} {changes}"]
    if re.match(r"\s*\w+ COLUMN\b", changes):
        statements.append(f"ALTER TABLE {table}{topology.on_cluster} {changes}")
    return statements
