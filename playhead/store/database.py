"""The small interface to ClickHouse, and its implementation on clickhouse-connect for a server and the engine alike."""

import contextlib
import queue
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol

from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

Parameters = Mapping[str, int | str | list[str]]
Row = Sequence[Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class StoreError(PlayheadError):
    """The store cannot be reached, or refused a statement."""


class Database(Protocol):
    def query(self, sql: str, parameters: Parameters | None = None) -> Sequence[Row]:
        """Strings come back as bytes, since a body need not be UTF-8. Select times as numbers."""


def as_hex(text: str) -> str:
    """Users' text is bound as hex, for `unhex` to undo: no character in it then means anything to the binding."""
    return text.encode("utf-8", "surrogatepass").hex()


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def moment(since_epoch: int) -> datetime:
    return _EPOCH + timedelta(microseconds=since_epoch)


class ClickHouse:
    """A client serves one thread at a time, so idle ones are kept in a pool."""

    def __init__(self, new_client: Callable[[], "Client"], name: str) -> None:
        self._new_client = new_client
        self._name = name
        self._idle: queue.SimpleQueue[Client] = queue.SimpleQueue()

    def query(self, sql: str, parameters: Parameters | None = None) -> Sequence[Row]:
        with self._client() as client:
            formats = {"String": "bytes", "FixedString": "bytes"}
            return client.query(sql, dict(parameters or {}), query_formats=formats).result_rows

    def execute(self, sql: str) -> None:
        with self._client() as client:
            client.command(sql)

    def insert(self, table: str, columns: Mapping[str, str], rows: Sequence[Row]) -> None:
        """`columns` gives each one's type, which saves asking the server for it."""
        if rows:
            with self._client() as client:
                client.insert(table, rows, list(columns), column_type_names=list(columns.values()))

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    @contextlib.contextmanager
    def _client(self) -> Iterator["Client"]:
        from clickhouse_connect.driver.exceptions import ClickHouseError

        client = None
        try:
            try:
                client = self._idle.get_nowait()
            except queue.Empty:
                client = self._new_client()
            yield client
        except (ClickHouseError, OSError) as error:
            said = re.sub(r"://[^/@\s]*@", "://", " ".join(str(error).split()))[:500]
            raise StoreError(f"{self._name} failed: {said}") from None
        finally:
            if client:
                self._idle.put(client)
