"""The little of ASGI and HTTP that the relay needs."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple

from playhead.proxy.transports.base import RawHeaders
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Headers

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

STEP_HEADER = own_headers.STEP.encode()
HANG_UP = "playhead.hang_up"  # in a scope: closes its connection
CROWD = "playhead.crowd"  # and the fewest connections that were open, itself included, since it was made
PEER = "playhead.peer"  # and its Peer

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)


class AsgiConnection(NamedTuple):
    scope: Scope
    receive: Receive
    send: Send


class TooLargeError(Exception):
    pass


def end_to_end(headers: RawHeaders) -> list[tuple[bytes, bytes]]:
    """With names in lower case, and without the headers that concern one connection only."""
    lowered = [(name.lower(), value) for name, value in headers]
    named = {word.strip() for name, value in lowered if name == b"connection" for word in value.lower().split(b",")}
    return [(name, value) for name, value in lowered if name not in _HOP_BY_HOP and name not in named]


def decoded(headers: RawHeaders) -> Headers:
    return tuple([(name.decode("latin-1"), text_of(value)) for name, value in headers])


def text_of(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


async def read_body(receive: Receive, limit: int) -> bytes | None:
    """None if the client left first."""
    parts, size = [], 0
    while (message := await receive())["type"] == "http.request":
        parts.append(message["body"])
        size += len(message["body"])
        if size > limit:
            raise TooLargeError
        if not message.get("more_body"):
            return b"".join(parts)
    return None


async def read_start(receive: Receive, most: int) -> bytes | None:
    """The first chunks, up to the one that takes the body over `most`. None if the client left before its end."""
    parts, size = [], 0
    while (message := await receive())["type"] == "http.request":
        if size <= most:
            parts.append(message["body"])
            size += len(message["body"])
        if not message.get("more_body"):
            return b"".join(parts)
    return None


async def hang_up(scope: Scope, receive: Receive) -> None:
    """Drops the connection with no reply. Left alone, the server would make up a 500."""
    scope[HANG_UP]()
    await receive()


def json_headers(body: bytes) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]


async def respond(send: Send, status: int, body: bytes, more_headers: RawHeaders = ()) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [*json_headers(body), *more_headers]})
    await send({"type": "http.response.body", "body": body})


async def acknowledge(send: Send) -> None:
    await send({"type": "http.response.start", "status": 204, "headers": []})
    await send({"type": "http.response.body", "body": b""})
