"""Open the store: a ClickHouse server, or the embedded engine in the home.

Only one process at a time can open the embedded engine. A command therefore sends its queries through the `playhead
serve` that has the engine open. If no `serve` is running, the command takes the recorder's lock and opens the engine
itself.
"""

import contextlib
import importlib.util
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.journal.folder import DiskReserve, try_lock
from playhead.proxy.access import is_loopback
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, StoreSettings
from playhead.store.database import (
    ClickHouse,
    Settings,
    StoreError,
    Topology,
    select_allowed_settings,
    sql_identifier,
)
from playhead.store.migrate import migrate
from playhead.store.owner import RemoteDatabase

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

log = logging.getLogger(__name__)

_LOCK_WARNING_SECONDS = 5
_LOCK_TIMEOUT_SECONDS = 300
_DEFAULT_PORTS = {"http": 8123, "https": 8443}

# By default the engine may take 90% of the machine's memory, and keeps replaced parts for eight minutes.
# It must sync what it writes, because the journal's copy and the sources of a merge are removed at once.
# A deletion rewrites a whole part, so no part may outgrow the disk reserve.
_ENGINE_CONFIG = """<clickhouse>
    <max_server_memory_usage_to_ram_ratio>0.5</max_server_memory_usage_to_ram_ratio>
    <mark_cache_size>67108864</mark_cache_size>
    <merge_tree>
        <old_parts_lifetime>0</old_parts_lifetime>
        <cleanup_delay_period>1</cleanup_delay_period>
        <max_cleanup_delay_period>5</max_cleanup_delay_period>
        <cleanup_delay_period_random_add>0</cleanup_delay_period_random_add>
        <fsync_after_insert>1</fsync_after_insert>
        <fsync_part_directory>1</fsync_part_directory>
        <min_rows_to_fsync_after_merge>1</min_rows_to_fsync_after_merge>
        <max_bytes_to_merge_at_max_space_in_pool>{max_part_bytes}</max_bytes_to_merge_at_max_space_in_pool>
    </merge_tree>
</clickhouse>
"""
_COMPLETE_MUTATION_FILE = re.compile(rb"\ncommands: .*\n")

_SESSION_SETTINGS: Settings = {
    "max_partitions_per_insert_block": 0,  # one batch may import tapes from any number of days
}
_SERVER_SETTINGS: Settings = {
    "max_partition_size_to_drop": 0,
    "async_insert": 0,  # the recorder makes its own batches
    "insert_deduplicate": 0,  # otherwise a deleted run could not be imported again
    "deduplicate_insert": "disable",  # the same setting under its newer name
}
# The journal drops an entry once its insert returns, and the recorder reads what it has just written. So a write waits
# for most of its shard's replicas, and a read goes to each shard's first healthy replica.
_CLUSTER_SETTINGS: Settings = {
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "distributed_product_mode": "global",
    "load_balancing": "in_order",
    "prefer_localhost_replica": 0,
}


@dataclass(frozen=True)
class Connection:
    """A command's access to the store."""

    database: ClickHouse | RemoteDatabase
    writable: ClickHouse | None = None
    """The same database, if this process holds the recorder's lock and so may move the journal into it."""


@contextlib.contextmanager
def connect(home: Home, config: Config, unmigrated: bool = False) -> Iterator[Connection]:
    """Connect to the store for one command. With `unmigrated`, no database is created and no migration is applied.

    If another command has the embedded engine open, this waits for it to finish.
    """
    home.create()
    started = time.monotonic()
    has_warned = False
    while True:
        lock = try_lock(home.recorder_lock)
        if lock or config.store.url:
            break
        if remote := RemoteDatabase.find(home):
            yield Connection(remote)
            return
        waited = time.monotonic() - started
        if waited > _LOCK_TIMEOUT_SECONDS:
            raise StoreError(f"another Playhead process has held {home.recorder_lock} for minutes. Stop it first.")
        if waited > _LOCK_WARNING_SECONDS and not has_warned:
            log.warning("waiting for another Playhead process to finish with the store")
            has_warned = True
        time.sleep(0.05)

    with contextlib.ExitStack() as cleanup:
        if lock:
            cleanup.callback(lock.release)
        open_database = _open_unmigrated if unmigrated else open_clickhouse
        database = open_database(home, config)
        cleanup.callback(database.close)
        yield Connection(database, writable=database if lock else None)


def open_clickhouse(
    home: Home, config: Config, on_open: Callable[[ClickHouse], None] = lambda database: None
) -> ClickHouse:
    """Open and migrate the store. For the embedded engine, the caller must hold the recorder's lock.

    `on_open` receives the database before its first statement, so that the caller can notice a server that hangs.
    """
    check_available(home, config)
    database = _open(home, config.store, may_create=True)
    try:
        on_open(database)
        migrate(database)
    except BaseException:
        database.close()
        raise
    return database


def open_server_without_database(config: Config) -> ClickHouse:
    """Connect to the server's default database, to inspect a server on which Playhead's database does not exist yet."""
    url = urlsplit(config.store.url or "")._replace(path="").geturl()
    return _open_server(config.store, url, may_create=False)


def check_available(home: Home, config: Config) -> None:
    """Raise PlayheadError if the store cannot be opened with these settings. Nothing is contacted."""
    if config.store.url:
        _check_tls_files(config.store, config.store.url)
    elif not importlib.util.find_spec("chdb"):
        raise PlayheadError(
            "embedded ClickHouse is not installed; it exists for Linux and macOS only. Set PLAYHEAD_STORE_URL to a "
            "ClickHouse server. `playhead run --save` and replaying a tape work without one."
        )
    elif "?" in str(home.path.resolve()):
        raise PlayheadError(
            f"embedded ClickHouse cannot open a path with '?' in it: {home.path}. Set PLAYHEAD_HOME to another folder."
        )


def _open_unmigrated(home: Home, config: Config) -> ClickHouse:
    check_available(home, config)
    return _open(home, config.store, may_create=False)


def _open(home: Home, store: StoreSettings, may_create: bool) -> ClickHouse:
    if store.url:
        return _open_server(store, store.url, may_create)
    return _open_embedded(home)


def _open_embedded(home: Home) -> ClickHouse:
    import clickhouse_connect

    engine_folder = home.store / "engine"
    config_file = home.store / "engine.xml"
    # Inserts pass through temporary files, which hold prompts and which `kill -9` would leave behind. So they go in a
    # private folder, and the next process to open the store empties it.
    scratch_folder = home.store / "scratch"
    try:
        home.store.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(scratch_folder, ignore_errors=True)
        scratch_folder.mkdir(mode=0o700)
        _write_engine_config(config_file, _ENGINE_CONFIG.format(max_part_bytes=DiskReserve(home).full_size // 2))
        _remove_incomplete_mutations(engine_folder)
    except OSError as error:
        raise PlayheadError(f"cannot write to {home.store}: {error.strerror}. Free some space.") from None

    def new_client(timeout_seconds: int) -> "Client":
        return clickhouse_connect.get_client(
            interface="chdb",
            path=str(engine_folder),
            settings=_SESSION_SETTINGS,
            chdb_options={"config-file": str(config_file)},
        )

    previous_tempdir = tempfile.tempdir
    tempfile.tempdir = str(scratch_folder)
    previous_umask = os.umask(0o077)  # the engine has no setting for the mode of its files

    def restore_process_state() -> None:
        tempfile.tempdir = previous_tempdir
        os.umask(previous_umask)

    return ClickHouse(new_client, f"the store in {home.store}", on_close=restore_process_state)


def _write_engine_config(path: Path, text: str) -> None:
    """Update the engine's config file. On a full disk an earlier file is kept, so that the store can still be read."""
    if path.exists() and path.read_text() == text:
        return
    try:
        with atomic_write(path, 0o600) as file:
            file.write(text.encode())
    except PlayheadError:
        if not path.exists():
            raise


def _remove_incomplete_mutations(engine_folder: Path) -> None:
    """Remove the files of deletions that a full disk cut short. The engine would refuse to load their tables."""
    for path in engine_folder.glob("store/*/*/mutation_*.txt"):
        if not _COMPLETE_MUTATION_FILE.search(path.read_bytes()):
            path.unlink()
            log.warning("repaired the store after a `playhead delete` on a full disk. Delete those runs again.")


def _open_server(store: StoreSettings, url: str, may_create: bool) -> ClickHouse:
    """Prepare a connection to a server. With `may_create`, the first statement creates a missing database."""
    import clickhouse_connect
    from clickhouse_connect.driver.exceptions import DatabaseError
    from clickhouse_connect.driver.httputil import get_pool_manager

    # These libraries log every failed try, and the recorder already reports an outage once.
    for library in ("clickhouse_connect", "urllib3"):
        logging.getLogger(library).setLevel(logging.CRITICAL)

    _check_tls_files(store, url)
    parts = urlsplit(url)
    database_name = unquote(parts.path.strip("/")) or None
    topology = Topology(store.cluster, database_name or "default")
    password = store.password or unquote(parts.password or "")

    tls_files = _get_tls_files(store)
    options = dict(tls_files)
    if store.cert_file and password:
        options["tls_mode"] = "strict"  # otherwise the driver logs in with the certificate and ignores the password
    if is_loopback(parts.netloc):
        # The driver's default pool would send even a loopback request, with its password, through HTTP_PROXY.
        options["pool_mgr"] = get_pool_manager(**tls_files)

    settings = _SESSION_SETTINGS | _SERVER_SETTINGS
    if store.cluster:
        settings |= _CLUSTER_SETTINGS

    def connect_to(database: str | None, timeout_seconds: int) -> "Client":
        client = clickhouse_connect.get_client(
            interface=parts.scheme,
            host=parts.hostname,
            port=parts.port or _DEFAULT_PORTS.get(parts.scheme),
            username=unquote(parts.username or "default"),
            password=password,
            database=database,
            compress=False,
            autogenerate_session_id=False,
            connect_timeout=3,
            send_receive_timeout=timeout_seconds,
            query_retries=0,
            **options,
        )
        for name, value in select_allowed_settings(client, settings).items():
            client.set_client_setting(name, value)
        return client

    def new_client(timeout_seconds: int) -> "Client":
        try:
            return connect_to(database_name, timeout_seconds)
        except DatabaseError as error:
            if not (database_name and may_create and "UNKNOWN_DATABASE" in str(error)):
                raise
        with contextlib.closing(connect_to(None, timeout_seconds)) as client:
            client.command(f"CREATE DATABASE IF NOT EXISTS {sql_identifier(database_name)}{topology.on_cluster}")
        return connect_to(database_name, timeout_seconds)

    host_and_port = parts.netloc.rpartition("@")[2]
    return ClickHouse(new_client, f"the store at {host_and_port}", topology)


def _get_tls_files(store: StoreSettings) -> dict[str, Any]:
    """Return the paths of the configured certificate files, under the driver's names for them."""
    files = {"ca_cert": store.ca_file, "client_cert": store.cert_file, "client_cert_key": store.key_file}
    return {option: str(Path(path).expanduser()) for option, path in files.items() if path}


def _check_tls_files(store: StoreSettings, url: str) -> None:
    paths = _get_tls_files(store).values()
    if paths and urlsplit(url).scheme != "https":
        raise PlayheadError(
            "[store] names a certificate file, but its url is not https://. Change the url or remove the file setting."
        )
    for path in paths:
        if not (Path(path).is_file() and os.access(path, os.R_OK)):
            raise PlayheadError(f"cannot read {path}, which is needed for TLS to the store. Check the path.")
