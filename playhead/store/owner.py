"""Query the embedded engine through the `playhead serve` that has it open.

That `serve` writes its address and a secret to `serve.json` in the home, which only its own OS user can read.
"""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Self

import msgspec

from playhead.config.home import Home
from playhead.formats.files import temporary_private_file
from playhead.store.database import Parameters, Row, StoreError, TableFilters

if TYPE_CHECKING:
    import httpx2

ROUTES = "/_store/"
SECRET_HEADER = "x-playhead-secret"

_DEFAULT_DASHBOARD_URL = "http://127.0.0.1:7411"
_PROBE_TIMEOUT_SECONDS = 30
_HEALTH_TIMEOUT_SECONDS = 60
_QUERY_TIMEOUT_SECONDS = 3600


class Address(msgspec.Struct, frozen=True):
    """The content of `serve.json`: where the dashboard of a running `serve` listens, and its secret."""

    host: str
    port: int
    secret: str

    @property
    def url(self) -> str:
        if ":" in self.host:
            return f"http://[{self.host}]:{self.port}"
        return f"http://{self.host}:{self.port}"


class QueryRequest(msgspec.Struct, frozen=True):
    """The body of a query that is sent to `serve`."""

    sql: str
    parameters: dict[str, int | str | list[str]]
    filters: TableFilters | None = None


class RemoteDatabase:
    """A `Database` that forwards each query to a running `serve`."""

    def __init__(self, address: Address) -> None:
        self._address = address

    @classmethod
    def find(cls, home: Home) -> Self | None:
        """Return a connection to this home's `serve`, or None if it is not running."""
        address = _read_address(home)
        if address is None:
            return None
        remote = cls(address)
        try:
            response = remote._post("query", QueryRequest("SELECT 1", {}), _PROBE_TIMEOUT_SECONDS)
        except ConnectionError:
            return None
        # A 503 means that `serve` is running but its store is down. Any other error comes from some other server.
        if response.status_code in (HTTPStatus.OK, HTTPStatus.SERVICE_UNAVAILABLE):
            return remote
        return None

    def query(
        self, sql: str, parameters: Parameters | None = None, filters: TableFilters | None = None
    ) -> Sequence[Row]:
        """See `Database.query`."""
        body = self._call("query", QueryRequest(sql, dict(parameters or {}), filters))
        return msgspec.msgpack.decode(body, type=list[Row])

    def read_only(self, sql: str, filters: TableFilters | None = None) -> bytes:
        """See `Database.read_only`."""
        return self._call("read-only", QueryRequest(sql, {}, filters))

    def delete(self, runs: list[str]) -> bool:
        """Have `serve` delete these runs. Returns whether their data is known to be gone from the disk."""
        return msgspec.msgpack.decode(self._call("delete", runs), type=bool)

    def find_recent_runs(self, step_ids: list[str]) -> dict[str, str]:
        """Map step ids to their runs. Steps that are not stored, or are more than a day old, are left out."""
        from playhead.store import id_filters  # imported late: `playhead run` needs this module only for a URL

        where = id_filters.recent_steps(step_ids)
        rows = self.query(f"SELECT id, run FROM steps WHERE {where}", where.parameters)
        return {step_id.decode(): run.decode() for step_id, run in rows}

    def is_storing(self) -> bool:
        """Return whether `serve` can write to its store."""
        try:
            response = self._send("GET", "/healthz", _HEALTH_TIMEOUT_SECONDS)
        except ConnectionError:
            return False
        return response.status_code != HTTPStatus.SERVICE_UNAVAILABLE

    def _call(self, route: str, payload: object) -> bytes:
        """Post to one of the store's routes and return the response's body, or raise StoreError."""
        try:
            response = self._post(route, payload, _QUERY_TIMEOUT_SECONDS)
        except ConnectionError:
            raise StoreError("`playhead serve` stopped before it responded. Run the command again.") from None
        if response.status_code == HTTPStatus.OK:
            return response.content
        message = response.content[:1000].decode("utf-8", "replace")
        if response.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
            raise StoreError(message)
        raise StoreError(f"`playhead serve` responded with status {response.status_code}: {message}")

    def _post(self, route: str, payload: object, timeout: int) -> "httpx2.Response":
        headers = {SECRET_HEADER: self._address.secret}
        return self._send("POST", ROUTES + route, timeout, headers, msgspec.msgpack.encode(payload))

    def _send(
        self, method: str, path: str, timeout: int, headers: dict[str, str] | None = None, body: bytes | None = None
    ) -> "httpx2.Response":
        """Send one request to `serve`. Raises ConnectionError if no response arrives."""
        import httpx2  # imported late, because it would slow the start of commands that never contact `serve`

        try:
            return httpx2.request(
                method,
                self._address.url + path,
                headers=headers,
                content=body,
                timeout=timeout,
                trust_env=False,  # the secret must never go to HTTP_PROXY
                verify=False,  # the URL is always plain HTTP, so loading certificates would only take time
            )
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ConnectionError(str(error)) from error


@contextlib.contextmanager
def publish_address(home: Home, host: str, port: int) -> Iterator[Address]:
    """Write `serve.json` with a new secret, and remove it at the end of the block."""
    address = Address(host, port, secrets.token_urlsafe(32))
    with temporary_private_file(home.owner_file, msgspec.json.encode(address)):
        yield address


def get_dashboard_url(home: Home) -> str:
    """Return the URL of this home's running dashboard, or else the default URL."""
    if address := _read_address(home):
        return address.url
    return _DEFAULT_DASHBOARD_URL


def _read_address(home: Home) -> Address | None:
    try:
        return msgspec.json.decode(home.owner_file.read_bytes(), type=Address)
    except (OSError, msgspec.DecodeError):
        return None
