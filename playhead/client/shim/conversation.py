"""Sorts the lines between a client and its server into exchanges. Replies are paired by id, in whatever order."""

from dataclasses import dataclass, field
from typing import Any

from playhead.client.shim.books import ExchangeCloser, ExchangeLog
from playhead.wire import mcp
from playhead.wire.values import Json


@dataclass(eq=False)
class _Open:
    end: ExchangeCloser
    ids: list[Any]  # of its requests that have no response yet
    tokens: list[Any]
    is_listening: bool
    lines: list[bytes] = field(default_factory=list)


class RpcMatcher:
    """Give it each line before that is passed on, so that a reply is written down before the client has it."""

    def __init__(self, book: ExchangeLog) -> None:
        self._book = book
        self._open: list[_Open] = []

    def sent(self, line: bytes) -> None:
        messages, end = mcp.messages_in(line), self._book.begin(line)
        if requests := list(filter(mcp.is_request, messages)):
            tokens = [token for token in map(mcp.progress_token, requests) if token is not None]
            self._open.append(_Open(end, [one["id"] for one in requests], tokens, requests[0]["method"] == mcp.LISTEN))
        else:
            end(b"")
        for id in map(mcp.cancelled_id, messages):
            if left := self._waiting_for(id):
                self._open.remove(left)
                left.end(b"".join(left.lines), is_left=True)

    def received(self, line: bytes) -> None:
        messages = mcp.messages_in(line)
        if not (owner := self._owner(messages[0] if messages else {})):
            self._book.begin(b"")(line)
            return
        owner.lines.append(line)
        answered = [message.get("id") for message in messages if mcp.is_response(message)]
        owner.ids = [id for id in owner.ids if id not in answered]
        if not owner.ids:
            self._open.remove(owner)
            owner.end(b"".join(owner.lines))

    def close(self, exit_code: int, client_left: bool) -> None:
        while self._open:
            cut = self._open.pop(0)
            cut.end(b"".join(cut.lines), client_left, None if client_left else exit_code)

    def _waiting_for(self, id: Any) -> _Open | None:
        return next((one for one in self._open if id in one.ids), None)

    def _owner(self, message: Json) -> _Open | None:
        """A log line or a question to the client names no request, and most likely belongs to the latest."""
        if mcp.is_response(message):
            return self._waiting_for(message.get("id"))
        if listener := self._waiting_for(mcp.subscription_of(message).get(mcp.SUBSCRIPTION_ID)):
            return listener
        if not mcp.is_request(message) and (token := mcp.progress_token(message)) is not None:
            return next((one for one in self._open if token in one.tokens), None)
        return next((one for one in reversed(self._open) if not one.is_listening), None)
