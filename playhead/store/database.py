"""The interface through which Playhead queries ClickHouse, and helpers that convert values to and from SQL."""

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

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

Parameters = Mapping[str, int | str | list[str]]
Row = Sequence[Any]
Settings = dict[str, int | str]
TableFilters = Mapping[str, str]
"""For each table that a query may read, the SQL condition that its rows must meet. Other tables look empty.

A condition names another table as `$database.NAME`, since the nodes of a cluster may have another current database.
"""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_TIMEOUT_SECONDS = 60
_USER_QUERY_SECONDS = 300
_SLOW_TIMEOUT_SECONDS = 3600

_FILTERS_SETTING = "additional_table_filters"
# Otherwise ClickHouse may apply a user's own condition before the filters, and its error could quote a hidden row.
_FILTERS_FIRST_SETTINGS: Settings = {
    "query_plan_enable_optimizations": 0,
    "enable_optimize_predicate_expression": 0,
    "allow_push_predicate_ast_for_distributed_subqueries": 0,
}

_USER_QUERY_SETTINGS: Settings = {
    "max_result_bytes": 2**28,
    "result_overflow_mode": "throw",
    "max_memory_usage": 2**31,  # the embedded engine shares its memory with the recorder
    "output_format_json_validate_utf8": 1,
    "output_format_json_quote_64bit_integers": 0,
    "date_time_output_format": "iso",
    "http_write_exception_in_output_format": 0,
    "max_execution_time": _USER_QUERY_SECONDS,
    "readonly": 1,
}

# Patterns in the driver's error messages, and what to tell the user instead.
_ERROR_ADVICE = {
    r"\((?:AUTHENTICATION_FAILED|REQUIRED_PASSWORD)\)": "it refused the user or the password. Check store.url.",
    r"^Error .*CERTIFICATE_VERIFY_FAILED": (
        "its TLS certificate is not trusted. Set store.ca_file to the certificate of the authority that signed it."
    ),
    r"^Error .*WRONG_VERSION_NUMBER": "it does not use TLS on that port. Check the scheme of store.url.",
    r"^Error .*(?:Connection refused|NameResolutionError)": (
        "it cannot be reached. Check that it is running and that store.url is correct."
    ),
    r"^Error .*timed out": "it does not answer.",
    r"Port \d+ is for clickhouse-client": "that port uses the native protocol. Use the HTTP port, such as 8123.",
}
_MAX_ERROR_LENGTH = 700


class StoreError(PlayheadError):
    """The store cannot be reached, or it refused a statement."""


class Database(Protocol):
    """Read access to the store, either directly or through the `playhead serve` that has it open."""

    def query(
        self, sql: str, parameters: Parameters | None = None, filters: TableFilters | None = None
    ) -> Sequence[Row]:
        """Run a query and return its rows. `filters` hide rows, as a `ProjectDatabase` does.

        Strings come back as bytes, because a body need not be UTF-8. Select times as numbers.
        """

    def read_only(self, sql: str, filters: TableFilters | None = None) -> bytes:
        """Run a user's query that `user_sql` has checked, with limits on its time and memory.

        Returns one JSON list per line: the column names, the column types, and then each row.
        """


@dataclass(frozen=True)
class Topology:
    """Where a store's tables are: on one node, or on a cluster.

    On a cluster, each table is a Distributed table in front of a Replicated `NAME_local` table on every node.
    """

    cluster: str | None = None
    database: str = "default"

    @property
    def on_cluster(self) -> str:
        """The clause that makes a statement run on every node. Empty without a cluster."""
        if not self.cluster:
            return ""
        return f" ON CLUSTER '{self.cluster}'"

    def local_table(self, table: str) -> str:
        """Return what a CREATE or ALTER statement must name to reach the table that really holds the rows."""
        if not self.cluster:
            return table
        return f"{table}_local{self.on_cluster}"


class ClickHouse:
    """A thread-safe connection to a ClickHouse server or to the embedded engine.

    A driver client can serve only one thread at a time, so idle clients are kept in a pool. `new_client` creates a
    client, given its timeout in seconds. `name` describes the store in error messages. Only a server has a `topology`.
    """

    def __init__(
        self,
        new_client: Callable[[int], "Client"],
        name: str,
        topology: Topology | None = None,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self.name = name
        self.is_shared = topology is not None  # other recorders may write to a server too
        self.topology = topology or Topology()
        self._new_client = new_client
        self._on_close = on_close
        self._idle_clients: queue.SimpleQueue[Client] = queue.SimpleQueue()
        self._statement_starts: dict[int | None, float] = {}  # by thread id
        self._tables: list[tuple[str, str]] = []  # each with its database, read by the first query that has filters

    def query(
        self, sql: str, parameters: Parameters | None = None, filters: TableFilters | None = None
    ) -> Sequence[Row]:
        """See `Database.query`."""
        with self._pooled_client() as client:
            formats = {"String": "bytes", "FixedString": "bytes"}
            settings = self._filter_settings(client, filters)
            return client.query(sql, dict(parameters or {}), settings, query_formats=formats).result_rows

    def read_only(self, sql: str, filters: TableFilters | None = None) -> bytes:
        """See `Database.read_only`."""
        with self._dedicated_client(_USER_QUERY_SECONDS + _TIMEOUT_SECONDS) as client:
            settings = self._filter_settings(client, filters)
            if filters is not None:
                settings |= _FILTERS_FIRST_SETTINGS
            settings |= select_allowed_settings(client, _USER_QUERY_SETTINGS)  # last, since it ends in `readonly`
            return client.raw_query(sql, settings=settings, fmt="JSONCompactEachRowWithNamesAndTypes")

    def execute(self, sql: str, parameters: Parameters | None = None) -> None:
        """Run a statement that returns no rows."""
        with self._pooled_client() as client:
            client.command(sql, dict(parameters or {}))

    def execute_slow(self, sql: str) -> None:
        """Run a statement that may take up to an hour, such as one that rewrites a table."""
        with self._dedicated_client(_SLOW_TIMEOUT_SECONDS) as client:
            client.command(sql)

    def is_granted(self, privileges: str) -> bool:
        """Return whether the user has these privileges, written as in a GRANT statement."""
        with self._pooled_client() as client:
            return bool(client.command(f"CHECK GRANT {privileges}"))

    def insert(self, table: str, columns: Mapping[str, str], rows: Sequence[Row]) -> None:
        """Insert rows. `columns` maps each column to its type, which saves asking the server for the types."""
        if not rows:
            return
        with self._pooled_client() as client:
            client.insert(table, rows, list(columns), column_type_names=list(columns.values()))

    def seconds_waited_by(self, thread: threading.Thread) -> float:
        """Return how long a thread has been waiting for its current statement, or 0 if it is not waiting."""
        start = self._statement_starts.get(thread.ident)
        if start is None:
            return 0
        return time.monotonic() - start

    def close(self) -> None:
        while not self._idle_clients.empty():
            self._idle_clients.get().close()
        self._on_close()

    def _filter_settings(self, client: "Client", filters: TableFilters | None) -> Settings:
        """Return the setting that applies these filters, and that hides every row of any other table."""
        if filters is None:
            return {}
        if not self._tables:
            self._check_filters_apply(client)
            sql = "SELECT database, name FROM system.tables WHERE database = currentDatabase() AND engine != 'View'"
            self._tables = [(database, table) for database, table in client.query(sql).result_rows]
        conditions = {}
        for database, table in self._tables:
            condition = filters.get(table.removesuffix("_local"), "0")  # on a cluster, NAME_local has NAME's rows
            conditions[f"{database}.{table}"] = condition.replace("$database", sql_identifier(database))
        if not conditions:
            raise StoreError(f"{self.name} lists no tables, so it cannot keep projects apart. Run `playhead doctor`.")
        return {_FILTERS_SETTING: _format_map(conditions)}

    def _check_filters_apply(self, client: "Client") -> None:
        """Raise StoreError if the server refuses or ignores filters, since it would then show every project's rows."""
        hide_all = select_allowed_settings(client, {_FILTERS_SETTING: _format_map({"system.one": "0"})})
        if client.query("SELECT dummy FROM system.one", settings=hide_all).result_rows:
            raise StoreError(
                f"{self.name} cannot keep projects apart, so Playhead shows nothing. "
                f"Allow its user to change the setting {_FILTERS_SETTING}."
            )

    @contextlib.contextmanager
    def _pooled_client(self) -> Iterator["Client"]:
        client = None
        self._statement_starts[threading.get_ident()] = time.monotonic()
        try:
            with self._translate_errors():
                try:
                    client = self._idle_clients.get_nowait()
                except queue.Empty:
                    client = self._new_client(_TIMEOUT_SECONDS)
                yield client
        finally:
            del self._statement_starts[threading.get_ident()]
            if client:
                self._idle_clients.put(client)

    @contextlib.contextmanager
    def _dedicated_client(self, timeout_seconds: int) -> Iterator["Client"]:
        with self._translate_errors(), contextlib.closing(self._new_client(timeout_seconds)) as client:
            yield client

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the driver's errors into StoreError."""
        # Imported late, because commands that never open the store import this module.
        from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (ClickHouseError, StreamFailureError, HTTPError, OSError) as error:
            raise StoreError(f"{self.name} failed: {_describe_error(error)}") from None


def _format_map(values: Mapping[str, str]) -> str:
    """Write the value of a setting that is a map of strings."""

    def quote(text: str) -> str:
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        return f"'{escaped}'"

    return "{" + ",".join(f"{quote(key)}:{quote(value)}" for key, value in values.items()) + "}"


def _describe_error(error: Exception) -> str:
    """Return advice for a well-known error, or else the driver's message on one line and without credentials."""
    message = " ".join(str(error).split())
    message = re.sub(r"://[^/@\s]*@", "://", message)
    for pattern, advice in _ERROR_ADVICE.items():
        if re.search(pattern, message):
            return advice
    return message[:_MAX_ERROR_LENGTH]


def select_allowed_settings(client: "Client", settings: Settings) -> Settings:
    """Return only the settings that this ClickHouse version knows and that this user may change."""
    known = client.server_settings
    return {name: value for name, value in settings.items() if name in known and not known[name].readonly}


def as_hex(text: str) -> str:
    """Encode text for `unhex()` in SQL. Users' text travels as hex, so that none of its characters needs escaping."""
    return text.encode("utf-8", "surrogatepass").hex()


def sql_literal(text: str) -> str:
    """Return a string literal for a statement that cannot take parameters."""
    return f"x'{as_hex(text)}'"


def sql_identifier(name: str) -> str:
    """Quote the name of a database or a table."""
    escaped = name.replace("\\", "\\\\").replace("`", "\\`")
    return f"`{escaped}`"


def to_microseconds(time: datetime) -> int:
    """Convert a time to microseconds since the Unix epoch."""
    return (time - _EPOCH) // timedelta(microseconds=1)


def sql_time(time: datetime) -> str:
    """Write a time as an SQL expression. A time before the Unix epoch becomes the epoch."""
    return f"fromUnixTimestamp64Micro(toInt64({max(0, to_microseconds(time))}), 'UTC')"


def from_microseconds(microseconds: int) -> datetime:
    """Convert microseconds since the Unix epoch to a time in UTC."""
    return _EPOCH + timedelta(microseconds=microseconds)
