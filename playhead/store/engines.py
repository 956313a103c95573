"""Opens ClickHouse: the embedded engine in the home, or a server."""

import importlib.util
import logging
import shutil
import tempfile
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.home import Home
from playhead.store.database import ClickHouse
from playhead.store.migrate import migrate

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

# Left alone, the engine may take 90% of the machine's memory, and keeps merged-away parts for eight minutes.
_ENGINE_SETTINGS = """<clickhouse>
    <max_server_memory_usage_to_ram_ratio>0.5</max_server_memory_usage_to_ram_ratio>
    <mark_cache_size>67108864</mark_cache_size>
    <merge_tree>
        <old_parts_lifetime>0</old_parts_lifetime>
        <cleanup_delay_period>1</cleanup_delay_period>
        <max_cleanup_delay_period>5</max_cleanup_delay_period>
        <cleanup_delay_period_random_add>0</cleanup_delay_period_random_add>
    </merge_tree>
</clickhouse>
"""
_SESSION_SETTINGS = {"max_partitions_per_insert_block": 0}  # one batch may import tapes of any number of days


def check_available(home: Home, config: Config) -> None:
    if config.store.url:
        return
    if not importlib.util.find_spec("chdb"):
        raise PlayheadError(
            "embedded ClickHouse is not installed; it exists for Linux and macOS only. Set PLAYHEAD_STORE_URL to a "
            "ClickHouse server. `playhead run --save` and the replay of a tape work without one."
        )
    if "?" in str(home.path.resolve()):
        raise PlayheadError(f"embedded ClickHouse cannot open a path with '?' in it: {home.path}. Set PLAYHEAD_HOME.")


def open_clickhouse(home: Home, config: Config) -> ClickHouse:
    """Migrated and ready. The embedded engine admits one process, so for it the caller holds the recorder's lock."""
    check_available(home, config)
    database = _server(config.store.url) if config.store.url else _embedded(home)
    try:
        migrate(database)
    except BaseException:
        database.close()
        raise
    return database


def _embedded(home: Home) -> ClickHouse:
    import clickhouse_connect

    # Inserts pass through temporary files, which `kill -9` would leave, with their prompts, in a shared folder.
    scratch, settings = home.store / "scratch", home.store / "engine.xml"
    try:
        home.store.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        settings.write_text(_ENGINE_SETTINGS)
    except OSError as error:
        raise PlayheadError(f"cannot write to {home.store}: {error.strerror}. Free some space.") from None
    tempfile.tempdir = str(scratch)

    def new_client() -> "Client":
        return clickhouse_connect.get_client(
            interface="chdb",
            path=str(home.store / "engine"),
            settings=_SESSION_SETTINGS,
            chdb_options={"config-file": str(settings)},
        )

    return ClickHouse(new_client, f"the store in {home.store}")


def _server(url: str) -> ClickHouse:
    import clickhouse_connect

    for chatty in ("clickhouse_connect", "urllib3"):  # they log each failed try, which the recorder reports once
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    parts = urlsplit(url)

    def new_client() -> "Client":
        return clickhouse_connect.get_client(
            interface=parts.scheme,
            host=parts.hostname,
            port=parts.port or (8443 if parts.scheme == "https" else 8123),
            username=unquote(parts.username or "default"),
            password=unquote(parts.password or ""),
            database=unquote(parts.path.strip("/")) or None,
            settings=_SESSION_SETTINGS,
            compress=False,
            autogenerate_session_id=False,
            connect_timeout=3,
            send_receive_timeout=60,
            query_retries=0,
        )

    return ClickHouse(new_client, f"the store at {parts.netloc.rpartition('@')[2]}")
