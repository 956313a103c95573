"""The few parts of ASGI and HTTP that the proxy needs. A web framework would add overhead to every call."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Headers

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
RawHeaders = Sequence[tuple[bytes, bytes]]

STEP_HEADER = own_headers.STEP.encode()
NO_RETRY = (b"x-should-retry", b"false")
"""A header that tells OpenAI's and Anthropic's SDKs not to retry."""

# `server.HttpProtocol` adds these three keys to each scope.
CLOSE_CONNECTION = "playhead.close_connection"
"""A function that closes the request's connection."""
OPEN_CONNECTIONS = "playhead.open_connections"
"""The lowest count of open connections, including this connection, since it was opened."""
PEER = "playhead.peer"
"""The connection's `Peer`."""

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)


class AsgiConnection(NamedTuple):
    """The three arguments of an ASGI call."""

    scope: Scope
    receive: Receive
    send: Send


class TooLargeError(Exception):
    """A request's body is over the limit."""


def end_to_end_headers(headers: RawHeaders) -> list[tuple[bytes, bytes]]:
    """Return the headers with their names in lower case, and without those that concern only one connection."""
    lowered = [(name.lower(), value) for name, value in headers]
    hop_by_hop = _HOP_BY_HOP
    for name, value in lowered:
        if name == b"connection":  # It can name more such headers.
            hop_by_hop = hop_by_hop.union(map(bytes.strip, value.lower().split(b",")))
    return [(name, value) for name, value in lowered if name not in hop_by_hop]


def decode_headers(headers: RawHeaders) -> Headers:
    return tuple([(name.decode("latin-1"), decode_text(value)) for name, value in headers])


def decode_text(value: bytes) -> str:
    """Decode a header's value or a path. HTTP says Latin-1, but most clients send UTF-8."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


async def read_body(receive: Receive, limit: int) -> bytes | None:
    """Return the request's body, or None if the client left before its end. Raises `TooLargeError`."""
    chunks = []
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return None
        chunks.append(message["body"])
        size += len(message["body"])
        if size > limit:
            raise TooLargeError
        if not message.get("more_body"):
            return b"".join(chunks)


async def read_body_start(receive: Receive, limit: int) -> bytes | None:
    """Read the whole body, but keep no chunk after the one that passes `limit`. Returns None if the client left."""
    chunks = []
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return None
        if size <= limit:
            chunks.append(message["body"])
            size += len(message["body"])
        if not message.get("more_body"):
            return b"".join(chunks)


async def drop_connection(connection: AsgiConnection) -> None:
    """Close the connection with no response. If the app just returned, the server would send a 500."""
    connection.scope[CLOSE_CONNECTION]()
    await connection.receive()


def json_headers(body: bytes) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]


async def send_json(send: Send, status: int, body: bytes, extra_headers: RawHeaders = ()) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [*json_headers(body), *extra_headers]})
    await send({"type": "http.response.body", "body": body})


async def send_no_content(send: Send) -> None:
    await send({"type": "http.response.start", "status": 204, "headers": []})
    await send({"type": "http.response.body", "body": b""})
