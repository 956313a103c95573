"""uvicorn's HTTP/1.1, with limits on what a connection may hold before its request is whole."""

import asyncio
import re
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.proxy.asgi import CROWD, HANG_UP, PEER, Scope
from playhead.proxy.peer import Address, Peer
from playhead.wire.errors import error_body

LONGEST_HEAD = 2**18
_STALL_SECONDS = 60
_LINGER_SECONDS = 2
_NOWHERE = ("0.0.0.0", 0)  # the address of a client that has gone already
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
HEAD_LIMIT = f"a URL and its headers may have {LONGEST_HEAD // 1024} KB."
_TOO_LONG = error_body(None, 431, "headers_too_large", HEAD_LIMIT)


class HttpProtocol(HttpToolsProtocol):
    _head: int | None = None  # the bytes so far, while a request's head is incomplete
    _timer: asyncio.TimerHandle | None = None
    _is_refused = _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._place = len(self.connections)
        self._peer = Peer(self.client or _NOWHERE, cast(Address, self.server or _NOWHERE))
        self._close_in(_STALL_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_in(None)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head, scope = 0, cast(Scope, self.scope)
        self._place = min(self._place, len(self.connections))  # those that came within a limit stay within it
        scope[HANG_UP], scope[CROWD] = self.transport.close, self._place
        scope[PEER] = self._peer

    def on_headers_complete(self) -> None:
        self._head, self._is_in_body = None, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._close_in(None)
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        # Java's HTTP client offers HTTP/2 like this by default, and the parser would then skip the request's body.
        if self.cycle is None or self.cycle.response_complete:
            head_end = data.find(b"\r\n\r\n")
            if offer := _H2C_OFFER.search(data, 0, head_end + 2 if head_end >= 0 else len(data)):
                data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)
        if self._is_in_body:
            self._close_in(_STALL_SECONDS)
        elif self._head is not None:
            self._head += len(data)
            if self._head > LONGEST_HEAD:
                self._refuse()
            elif not self._timer:
                self._close_in(_STALL_SECONDS)

    def _refuse(self) -> None:
        """A close with bytes unread would reset the connection, and take the reply with it."""
        head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close"
        self.transport.write(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(_TOO_LONG), _TOO_LONG))
        self._is_refused = True
        self._close_in(_LINGER_SECONDS)

    def _close_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self.transport.close)
