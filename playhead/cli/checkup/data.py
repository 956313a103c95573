"""The home, the journal and the store."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote, urlsplit

from playhead.analysis.wording import counted
from playhead.cli.checkup.check import Check
from playhead.cli.tables import local_time
from playhead.journal.backlog import Backlog, oldest_unstored
from playhead.journal.folder import JournalFolder
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.home import Home
from playhead.store.connection import connect
from playhead.store.database import ClickHouse, StoreError, moment
from playhead.store.engines import server_without_its_database
from playhead.store.migrate import applied_to, check_rights, check_version, migrate, scripts, try_a_write
from playhead.store.owner import RemoteDatabase

_LITTLE_ROOM = 2**30


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.1f} MB"


def check_home(home: Home, config: Config) -> Iterator[Check]:
    home.create()
    if not os.access(home.journal, os.W_OK):
        raise PlayheadError(f"{home.journal} is not writable. Change its owner, or set another PLAYHEAD_HOME.")
    if (free := shutil.disk_usage(home.path).free) < _LITTLE_ROOM:
        yield Check("home", "warning", f"{home.path} has only {_size(free)} free. On a full disk, calls are dropped.")
    else:
        yield Check("home", "ok", f"{home.path}, with {_size(free)} free")
    has_a_secret = home.config.is_file() and (config.store.password or "@" in (config.store.url or ""))
    has_a_secret = has_a_secret and b"[store" in home.config.read_bytes()
    if sys.platform != "win32" and home.path.stat().st_mode & 0o011:
        for path in (home.journal, home.store, *[home.config] * bool(has_a_secret)):
            if path.exists() and path.stat().st_mode & 0o044:
                yield Check("home", "warning", f"other users can read {path}. Run `chmod go-rwx` on it.")


def check_journal(home: Home, config: Config, is_served: bool) -> Iterator[Check]:
    folder = JournalFolder(home.journal)
    size, cap, drops = folder.size(), config.journal.max_bytes, folder.drops()
    said = f"{_size(size)} of {_size(cap)}, with {Backlog(folder).pending():,} entries to store"
    if size >= cap // 2:
        yield Check("journal", "problem" if size >= cap else "warning", f"{said}. At its cap, calls are dropped.")
    else:
        yield Check("journal", "ok", said)
    if is_served and (oldest := oldest_unstored(folder)) and _has_had_time(home, moment(oldest)):
        said = f"`serve` has stored nothing since {local_time(moment(oldest))}. Its pages and its log say why."
        yield Check("journal", "problem", said)
    if drops.last:
        said = (
            f"{counted(drops.count, 'call')} could not be recorded, the last at {local_time(drops.last)}: {drops.why}"
        )
        yield Check("journal", "warning" if now() - drops.last < timedelta(days=7) else "ok", said)
    if damaged := folder.set_aside():
        yield Check("journal", "warning", f"{damaged:,} damaged entries were set aside in {folder.damaged}")


def _has_had_time(home: Home, written: datetime) -> bool:
    """A `serve` that has just started finds the entries of earlier commands, which may be of any age."""
    try:
        started = datetime.fromtimestamp(home.proxy_file.stat().st_mtime, UTC)
    except OSError:  # it has stopped meanwhile
        return False
    return now() - max(written, started) > timedelta(minutes=1)


def _checked_migrations(database: ClickHouse) -> set[int]:
    """Returns the migrations that are applied. Raises if the rest could not be."""
    check_version(database)
    applied = applied_to(database)
    if not database.is_shared or applied == scripts().keys():
        return applied
    check_rights(database, database.query("SELECT currentDatabase()")[0][0].decode(), creates_it=False)
    if not applied:  # no instance can be using it, and only the attempt shows whether it works
        migrate(database)
    return applied_to(database)


def check_store(home: Home, config: Config) -> Iterator[Check]:
    """It migrates no store that is in use, so that a newer Playhead can look before the instances are upgraded."""
    settings = config.store
    try:
        with connect(home, config, as_it_is=True) as connection:
            database = connection.database
            applied = _checked_migrations(database) if isinstance(database, ClickHouse) else set(scripts())
            [(version,)] = database.query("SELECT version()")
            [(runs,)] = database.query("SELECT count() FROM runs FINAL") if applied else [(0,)]
            if applied and isinstance(database, ClickHouse):
                try_a_write(database)
    except StoreError as error:
        if "UNKNOWN_DATABASE" not in str(error):
            raise
        with contextlib.closing(server_without_its_database(config)) as server:
            check_version(server)
            check_rights(server, unquote(urlsplit(settings.url or "").path.strip("/")), creates_it=True)
        yield Check("store", "warning", "the server answers, and has no such database. `serve` will make it.")
        return
    place = database.name if isinstance(database, ClickHouse) and settings.url else "embedded"
    if (owner := RemoteDatabase.find(home)) and not owner.is_storing():
        yield Check("store", "problem", "`serve` cannot write to the store. Its pages and its log say why.")
        return
    kept = f"keep_days is {settings.keep_days}" if settings.keep_days else "nothing expires"
    yield Check("store", "ok", f"{place}: ClickHouse {version.decode()}, {counted(runs, 'run')}; {kept}")
    if applied and (missing := scripts().keys() - applied):
        yield Check("store", "warning", f"the next command or `serve` applies {counted(len(missing), 'migration')}")
    if settings.cluster:
        yield Check("store", "warning", "store.cluster is experimental: it has not been run on a real cluster")
