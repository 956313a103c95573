"""Reaches the embedded engine through the `serve` that has it open."""

import contextlib
import http.client
import secrets
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from playhead.config.home import Home
from playhead.formats.files import temporary_private_file
from playhead.store.database import Parameters, Row, StoreError

ROUTES = "/_store/"
SECRET_HEADER = "x-playhead-secret"


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int
    secret: str


class QueryRequest(msgspec.Struct, frozen=True):
    sql: str
    parameters: dict[str, int | str | list[str]]


@contextlib.contextmanager
def announced(home: Home, host: str, port: int) -> Iterator[Address]:
    """Tells this user's other processes, and nobody else, how to ask."""
    address = Address(host, port, secrets.token_urlsafe(32))
    with temporary_private_file(home.owner_file, msgspec.json.encode(address)):
        yield address


def dashboard_of(home: Home) -> str:
    """The address of this home's `serve`, or else where one would be."""
    try:
        address = msgspec.json.decode(home.owner_file.read_bytes(), type=Address)
    except (OSError, msgspec.DecodeError):
        return "http://127.0.0.1:7411"
    return f"http://{f'[{address.host}]' if ':' in address.host else address.host}:{address.port}"


class RemoteDatabase:
    def __init__(self, address: Address) -> None:
        self._address = address

    @classmethod
    def find(cls, home: Home) -> Self | None:
        """None unless a `serve` of this home answers."""
        try:
            owner = cls(msgspec.json.decode(home.owner_file.read_bytes(), type=Address))
            status, _ = owner._ask("query", QueryRequest("SELECT 1", {}), seconds=30)
        except (OSError, http.client.HTTPException, msgspec.DecodeError):
            return None
        return owner if status in (200, 503) else None

    def query(self, sql: str, parameters: Parameters | None = None) -> Sequence[Row]:
        return msgspec.msgpack.decode(self._answer("query", QueryRequest(sql, dict(parameters or {}))), type=list[Row])

    def runs_of(self, steps: list[str]) -> dict[str, str]:
        """By step, the runs of those that are stored. They must be of the last day."""
        sql = "SELECT id, run FROM steps WHERE ts > now() - INTERVAL 1 DAY AND id IN {steps:Array(String)}"
        return {id.decode(): run.decode() for id, run in self.query(sql, {"steps": steps})}

    def read_only(self, sql: str) -> bytes:
        return self._answer("read-only", QueryRequest(sql, {}))

    def delete(self, runs: list[str]) -> bool:
        """Returns whether they are off the disk."""
        return msgspec.msgpack.decode(self._answer("delete", runs), type=bool)

    def is_storing(self) -> bool:
        """Whether its store takes what it writes."""
        connection = http.client.HTTPConnection(self._address.host, self._address.port, timeout=60)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/healthz")
            return connection.getresponse().status != 503
        return False

    def _answer(self, route: str, question: object) -> bytes:
        try:
            status, body = self._ask(route, question, seconds=3600)
        except (OSError, http.client.HTTPException):
            raise StoreError("`playhead serve` stopped while it was asked. Run the command again.") from None
        if status != 200:
            said = body[:1000].decode("utf-8", "replace")
            raise StoreError(said if status == 503 else f"`playhead serve` answered {status}: {said}")
        return body

    def _ask(self, route: str, question: object, seconds: int) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self._address.host, self._address.port, timeout=seconds)
        with contextlib.closing(connection):
            headers = {SECRET_HEADER: self._address.secret}
            connection.request("POST", ROUTES + route, msgspec.msgpack.encode(question), headers)
            response = connection.getresponse()
            return response.status, response.read()
