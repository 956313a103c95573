"""One way for a command to reach the store, whoever has it open.

Opens ClickHouse: the embedded engine in the home, or a server.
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
from playhead.store.database import ClickHouse, StoreError, Topology, allowed, identifier
from playhead.store.migrate import migrate
from playhead.store.owner import RemoteDatabase

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

log = logging.getLogger(__name__)

_WHOLE_MUTATION = re.compile(rb"\ncommands: .*\n")
# Left alone, the engine may take 90% of the machine's memory, and keeps merged-away parts for eight minutes.
# It syncs what it writes, since the journal's copy and a merge's sources are removed at once.
# A deletion writes a part anew, so no part may outgrow the disk reserve.
_ENGINE_SETTINGS = """<clickhouse>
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
        <max_bytes_to_merge_at_max_space_in_pool>{largest_part}</max_bytes_to_merge_at_max_space_in_pool>
    </merge_tree>
</clickhouse>
"""
_Settings = dict[str, int | str]
# One batch may import tapes of any number of days.
_SESSION_SETTINGS: _Settings = {"max_partitions_per_insert_block": 0}
_ON_A_SERVER: _Settings = {
    "max_partition_size_to_drop": 0,
    "async_insert": 0,  # the recorder makes its own batches
    "insert_deduplicate": 0,  # or a run that was deleted could not be imported again
    "deduplicate_insert": "disable",  # the newer name
}
# The journal lets go of a row once its insert returns, and the recorder reads what it has just written.
_ON_A_CLUSTER: _Settings = {
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "distributed_product_mode": "global",
    "load_balancing": "in_order",
    "prefer_localhost_replica": 0,
}


def check_available(home: Home, config: Config) -> None:
    if config.store.url:
        _tls(config.store, urlsplit(config.store.url).scheme)
        return
    if not importlib.util.find_spec("chdb"):
        raise PlayheadError(
            "embedded ClickHouse is not installed; it exists for Linux and macOS only. Set PLAYHEAD_STORE_URL to a "
            "ClickHouse server. `playhead run --save` and the replay of a tape work without one."
        )
    if "?" in str(home.path.resolve()):
        raise PlayheadError(f"embedded ClickHouse cannot open a path with '?' in it: {home.path}. Set PLAYHEAD_HOME.")


def open_clickhouse(
    home: Home, config: Config, watch: Callable[[ClickHouse], None] = lambda database: None
) -> ClickHouse:
    """Migrated and ready. The embedded engine admits one process, so for it the caller holds the recorder's lock.

    `watch` is shown it before the first statement, which a server may never answer.
    """
    check_available(home, config)
    database = _server(config.store, config.store.url) if config.store.url else _embedded(home)
    try:
        watch(database)
        migrate(database)
    except BaseException:
        database.close()
        raise
    return database


def unmigrated(home: Home, config: Config) -> ClickHouse:
    """For a look, which makes neither a database nor a table."""
    check_available(home, config)
    return _server(config.store, config.store.url, may_create=False) if config.store.url else _embedded(home)


def server_without_its_database(config: Config) -> ClickHouse:
    """For a look at a server on which the database has yet to be made."""
    return _server(config.store, urlsplit(config.store.url or "")._replace(path="").geturl(), may_create=False)


def _embedded(home: Home) -> ClickHouse:
    import clickhouse_connect

    # Inserts pass through temporary files, which `kill -9` would leave, with their prompts, in a shared folder.
    scratch, settings = home.store / "scratch", home.store / "engine.xml"
    try:
        home.store.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        _write_settings(settings, _ENGINE_SETTINGS.format(largest_part=DiskReserve(home).full_size // 2))
        _remove_unwritten_mutations(home.store / "engine")
    except OSError as error:
        raise PlayheadError(f"cannot write to {home.store}: {error.strerror}. Free some space.") from None

    def new_client(seconds: int) -> "Client":
        return clickhouse_connect.get_client(
            interface="chdb",
            path=str(home.store / "engine"),
            settings=_SESSION_SETTINGS,
            chdb_options={"config-file": str(settings)},
        )

    def restore() -> None:
        """The next process to open the store empties the scratch folder."""
        tempfile.tempdir = temporary
        os.umask(mask)

    temporary, tempfile.tempdir = tempfile.tempdir, str(scratch)
    mask = os.umask(0o077)  # the engine has no setting for the mode of its files
    return ClickHouse(new_client, f"the store in {home.store}", on_close=restore)


def _write_settings(path: Path, text: str) -> None:
    """On a full disk the earlier settings stay, so that the store can still be read."""
    try:
        if not path.exists() or path.read_text() != text:
            with atomic_write(path, 0o600) as file:
                file.write(text.encode())
    except PlayheadError:
        if not path.exists():
            raise


def _remove_unwritten_mutations(engine: Path) -> None:
    """A full disk can leave a deletion's file empty or cut short. The engine would then refuse to load its table."""
    for path in engine.glob("store/*/*/mutation_*.txt"):
        if not _WHOLE_MUTATION.search(path.read_bytes()):
            path.unlink()
            log.warning("repaired the store after a `playhead delete` on a full disk. Delete those runs again.")


def _server(store: StoreSettings, url: str, may_create: bool = True) -> ClickHouse:
    import clickhouse_connect
    from clickhouse_connect.driver.exceptions import DatabaseError
    from clickhouse_connect.driver.httputil import get_pool_manager

    for chatty in ("clickhouse_connect", "urllib3"):  # they log each failed try, which the recorder reports once
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    parts = urlsplit(url)
    name = unquote(parts.path.strip("/")) or None
    topology, tls = Topology(store.cluster, name or "default"), _tls(store, parts.scheme)
    # Left to itself, the client would send a call to loopback through HTTP_PROXY, with the password.
    pool = None
    if is_loopback(parts.netloc):
        pool = get_pool_manager(**{name: path for name, path in tls.items() if name != "tls_mode"})

    def connect(seconds: int, database: str | None) -> "Client":
        client = clickhouse_connect.get_client(
            interface=parts.scheme,
            host=parts.hostname,
            port=parts.port or (8443 if parts.scheme == "https" else 8123),
            username=unquote(parts.username or "default"),
            password=store.password or unquote(parts.password or ""),
            database=database,
            compress=False,
            autogenerate_session_id=False,
            connect_timeout=3,
            send_receive_timeout=seconds,
            query_retries=0,
            pool_mgr=pool,
            **tls,
        )
        wanted = _SESSION_SETTINGS | _ON_A_SERVER | (_ON_A_CLUSTER if store.cluster else {})
        for setting, value in allowed(client, wanted).items():
            client.set_client_setting(setting, value)
        return client

    def new_client(seconds: int) -> "Client":
        try:
            return connect(seconds, name)
        except DatabaseError as error:
            if not (name and may_create) or "UNKNOWN_DATABASE" not in str(error):
                raise
        with contextlib.closing(connect(seconds, None)) as client:
            client.command(f"CREATE DATABASE IF NOT EXISTS {identifier(name)}{topology.everywhere}")
        return connect(seconds, name)

    return ClickHouse(new_client, f"the store at {parts.netloc.rpartition('@')[2]}", topology)


def _tls(store: StoreSettings, scheme: str) -> dict[str, Any]:
    files = {"ca_cert": store.ca_file, "client_cert": store.cert_file, "client_cert_key": store.key_file}
    given = {name: str(Path(path).expanduser()) for name, path in files.items() if path}
    if given and scheme != "https":
        raise PlayheadError("the store has a certificate's file, and its url is not https://. Correct one of them.")
    if unreadable := [path for path in given.values() if not (Path(path).is_file() and os.access(path, os.R_OK))]:
        raise PlayheadError(f"cannot read {unreadable[0]}, which the store's TLS needs. Check the path.")
    has_password = store.password or urlsplit(store.url or "").password
    return given | ({"tls_mode": "strict"} if store.cert_file and has_password else {})


_MENTION_AFTER, _GIVE_UP_AFTER = 5, 300


@dataclass(frozen=True)
class Connection:
    database: ClickHouse | RemoteDatabase
    writable: ClickHouse | None = None  # set when this process is, for now, the home's recorder


@contextlib.contextmanager
def connect(home: Home, config: Config, as_it_is: bool = False) -> Iterator[Connection]:
    """A server, the `serve` that owns the engine, or else the engine itself, queuing for its lock."""
    home.create()
    began, mentioned = time.monotonic(), False
    while not (lock := try_lock(home.recorder_lock)) and not config.store.url:
        if owner := RemoteDatabase.find(home):
            yield Connection(owner)
            return
        waited = time.monotonic() - began
        if waited > _GIVE_UP_AFTER:
            raise StoreError(f"another Playhead process has held {home.recorder_lock} for minutes. Stop it first.")
        if waited > _MENTION_AFTER and not mentioned:
            log.warning("waiting for another Playhead process to finish with the store")
            mentioned = True
        time.sleep(0.05)
    try:
        with contextlib.closing((unmigrated if as_it_is else open_clickhouse)(home, config)) as database:
            yield Connection(database, database if lock else None)
    finally:
        if lock:
            lock.release()
