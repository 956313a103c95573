"""The small interface to ClickHouse, and its implementation on clickhouse-connect for a server and the engine alike.

Turns statements for one node into those for a cluster.

There each table is a Distributed one, in front of a Replicated `NAME_local` on every node. All rows of a run are on one
shard, so that a row still replaces its earlier version.
"""

import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol

from playhead.schemas.errors import PlayheadError

_SHARDED_BY = {"runs": "id", "versions": "id", "migrations": "number", "news": "writer"}  # and any other by its run
_CREATE = re.compile(r"\s*CREATE TABLE IF NOT EXISTS (\w+) (.*)\bENGINE = (\w*MergeTree)(?:\((\w+)\))?(.*)", re.DOTALL)
_ALTER = re.compile(r"\s*ALTER TABLE (\w+)\s(.*)", re.DOTALL)
_VIEW = re.compile(r"\s*(CREATE (?:OR REPLACE VIEW|VIEW IF NOT EXISTS) \w+)\s(.*)", re.DOTALL)


@dataclass(frozen=True)
class Topology:
    cluster: str | None = None
    database: str = "default"

    @property
    def everywhere(self) -> str:
        return f" ON CLUSTER '{self.cluster}'" if self.cluster else ""

    def rows_of(self, table: str) -> str:
        """What ALTER TABLE names, to remove rows."""
        return f"{table}_local{self.everywhere}" if self.cluster else table

    def statements(self, sql: str) -> list[str]:
        if not self.cluster or sql.lstrip().startswith("INSERT"):
            return [sql]
        if created := _CREATE.fullmatch(sql):
            return self._tables(*created.groups())
        if altered := _ALTER.fullmatch(sql):
            table, changes = altered.groups()
            names = [self.rows_of(table), *[table + self.everywhere] * bool(re.match(r"\s*\w+ COLUMN\b", changes))]
            return [f"ALTER TABLE {name} {changes}" for name in names]
        if view := _VIEW.fullmatch(sql):
            return [f"{view[1]}{self.everywhere} {view[2]}"]
        raise ValueError(f"this statement has no form for a cluster: {sql[:80]}")

    def _tables(self, table: str, columns: str, engine: str, version: str | None, rest: str) -> list[str]:
        replica = [f"'/clickhouse/tables/{{shard}}/{{database}}/{table}'", "'{replica}'", *filter(None, [version])]
        key = _SHARDED_BY.get(table, "run")
        spread = f"'{self.cluster}', {literal(self.database)}, {table}_local, cityHash64({key})"
        local = f"{columns}ENGINE = Replicated{engine}({', '.join(replica)}){rest}"
        return [
            f"CREATE TABLE IF NOT EXISTS {self.rows_of(table)} {local}",
            f"CREATE TABLE IF NOT EXISTS {table}{self.everywhere} AS {table}_local ENGINE = Distributed({spread})",
        ]


def literal(text: str) -> str:
    """For a statement that takes no parameters. No character means anything in hex."""
    return f"x'{text.encode('utf-8', 'surrogatepass').hex()}'"


def identifier(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

Parameters = Mapping[str, int | str | list[str]]
Row = Sequence[Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS, _USERS_SECONDS, _PATIENT_SECONDS = 60, 300, 3600
_READ_ONLY: dict[str, int | str] = {
    "max_result_bytes": 2**28,
    "result_overflow_mode": "throw",
    "max_memory_usage": 2**31,  # the embedded engine shares its memory with the recorder
    "output_format_json_validate_utf8": 1,
    "output_format_json_quote_64bit_integers": 0,
    "date_time_output_format": "iso",
    "http_write_exception_in_output_format": 0,
}
_ADVICE = (
    (r"\((?:AUTHENTICATION_FAILED|REQUIRED_PASSWORD)\)", "it refused the user or the password. Check store.url."),
    (r"^Error .*CERTIFICATE_VERIFY_FAILED", "its TLS certificate is not trusted. Name its authority in store.ca_file."),
    (r"^Error .*WRONG_VERSION_NUMBER", "it does not speak TLS on that port. Check the scheme of store.url."),
    (
        r"^Error .*(?:Connection refused|NameResolutionError)",
        "it cannot be reached. Check that it is up, and store.url.",
    ),
    (r"^Error .*timed out", "it does not answer."),
    (r"Port \d+ is for clickhouse-client", "that port speaks the native protocol. Use the HTTP one, such as 8123."),
)


class StoreError(PlayheadError):
    """The store cannot be reached, or refused a statement."""


class Database(Protocol):
    def query(self, sql: str, parameters: Parameters | None = None) -> Sequence[Row]:
        """Strings come back as bytes, since a body need not be UTF-8. Select times as numbers."""

    def read_only(self, sql: str) -> bytes:
        """For a user's query, once `user_sql` has checked it: JSON lists of the names, the types, and then each row."""


def as_hex(text: str) -> str:
    """Users' text is bound as hex, for `unhex` to undo: no character in it then means anything to the binding."""
    return text.encode("utf-8", "surrogatepass").hex()


def microseconds(when: datetime) -> int:
    return (when - _EPOCH) // timedelta(microseconds=1)


def moment(since_epoch: int) -> datetime:
    return _EPOCH + timedelta(microseconds=since_epoch)


class ClickHouse:
    """A client serves one thread at a time, so idle ones are kept in a pool.

    `new_client` is told how many seconds a statement may take. With a `topology` it is a server.
    """

    def __init__(
        self,
        new_client: Callable[[int], "Client"],
        name: str,
        topology: Topology | None = None,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self.name = name
        self.is_shared = topology is not None
        self.topology = topology or Topology()
        self._new_client = new_client
        self._on_close = on_close
        self._idle: queue.SimpleQueue[Client] = queue.SimpleQueue()
        self._since: dict[int | None, float] = {}  # by thread, when its statement began

    def query(self, sql: str, parameters: Parameters | None = None) -> Sequence[Row]:
        with self._client() as client:
            formats = {"String": "bytes", "FixedString": "bytes"}
            return client.query(sql, dict(parameters or {}), query_formats=formats).result_rows

    def read_only(self, sql: str) -> bytes:
        with self._own_client(_USERS_SECONDS + _SECONDS) as client:
            limits = _READ_ONLY | {"max_execution_time": _USERS_SECONDS, "readonly": 1}
            return client.raw_query(sql, settings=allowed(client, limits), fmt="JSONCompactEachRowWithNamesAndTypes")

    def execute(self, sql: str, patient: bool = False) -> None:
        with self._own_client(_PATIENT_SECONDS) if patient else self._client() as client:
            client.command(sql)

    def is_granted(self, rights: str) -> bool:
        with self._client() as client:
            return bool(client.command(f"CHECK GRANT {rights}"))

    def insert(self, table: str, columns: Mapping[str, str], rows: Sequence[Row]) -> None:
        """`columns` gives each one's type, which saves asking the server for it."""
        if rows:
            with self._client() as client:
                client.insert(table, rows, list(columns), column_type_names=list(columns.values()))

    def has_kept_waiting(self, thread: threading.Thread) -> float:
        """For how many seconds."""
        since = self._since.get(thread.ident)
        return 0 if since is None else time.monotonic() - since

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()
        self._on_close()

    @contextlib.contextmanager
    def _client(self) -> Iterator["Client"]:
        client, self._since[threading.get_ident()] = None, time.monotonic()
        try:
            with self._explained():
                try:
                    client = self._idle.get_nowait()
                except queue.Empty:
                    client = self._new_client(_SECONDS)
                yield client
        finally:
            del self._since[threading.get_ident()]
            if client:
                self._idle.put(client)

    @contextlib.contextmanager
    def _own_client(self, seconds: int) -> Iterator["Client"]:
        with self._explained(), contextlib.closing(self._new_client(seconds)) as client:
            yield client

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (ClickHouseError, StreamFailureError, HTTPError, OSError) as error:
            raise StoreError(f"{self.name} failed: {_reason(error)}") from None


def allowed(client: "Client", settings: Mapping[str, int | str]) -> dict[str, int | str]:
    """Those that this version knows, and that this user may change."""
    known = client.server_settings
    return {name: value for name, value in settings.items() if name in known and not known[name].readonly}


def _reason(error: Exception) -> str:
    said = re.sub(r"://[^/@\s]*@", "://", " ".join(str(error).split()))
    return next((advice for sign, advice in _ADVICE if re.search(sign, said)), None) or said[:700]
