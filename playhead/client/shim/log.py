"""Sorts the lines between a client and its server into exchanges. Replies are paired by id, in whatever order.

Where the shim writes its exchanges down: with a proxy, or on its own in the journal.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from playhead.client import reporter as link
from playhead.client.reporter import OpenToolCall, Reporter
from playhead.client.shim.pipes import LineRefusedError, warn
from playhead.journal import credentials
from playhead.journal.environment import secrets_in_environment
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import new_id
from playhead.wire import mcp
from playhead.wire.mcp import SESSION_HEADER
from playhead.wire.values import Json

_SECONDS = 5.0


class ExchangeCloser(Protocol):
    """Ends an exchange, with the lines that the server said in it."""

    def __call__(self, lines: bytes, /, is_left: bool = False, exit_code: int | None = None) -> None: ...


class ExchangeLog(Protocol):
    """Begins an exchange for a line of the client's, or with no line for what the server says unasked."""

    def begin(self, line: bytes) -> ExchangeCloser: ...


def _secrets_of(command: Sequence[str]) -> list[str]:
    """A client's config gives a server keys that the agent's own environment lacks."""
    pairs = list(zip(["", *command], command, strict=False))
    in_flags = (
        word[start:end] for before, word in pairs for start, end in credentials.secret_spans_in_argument(before, word)
    )
    in_urls = (secret for word in command if "://" in word for secret in credentials.secrets_in_url(word))
    return [*secrets_in_environment(os.environ), *in_flags, *in_urls]


def reporter_of(command: Sequence[str], url: str, is_replay: bool) -> Reporter:
    return Reporter(url, is_replay, _secrets_of(command).copy)


def ending_of(begun: OpenToolCall) -> ExchangeCloser:
    if begun.response.status == 202:
        return begun.end
    with contextlib.closing(begun):
        if begun.response.getheader(own_headers.STOPPED):
            raise LineRefusedError(begun.response.read())
        raise link.refusal(begun.response)


def open_book(name: str, command: Sequence[str], url: str | None) -> ExchangeLog:
    if url:
        try:
            with contextlib.closing(link.ProxyConnection(url, _SECONDS)) as probe:
                probe.connect()
            return _WithProxy(name, command, url)
        except (OSError, ValueError) as error:
            warn(f"the proxy cannot be reached ({error}), so '{name}' is recorded in the journal")
    return _InJournal(name, command)


class _WithProxy:
    def __init__(self, name: str, command: Sequence[str], url: str) -> None:
        self._route = f"mcp/{name}"
        self._reporter = reporter_of(command, url, is_replay=False)
        self._headers = {SESSION_HEADER: new_id()}

    def begin(self, line: bytes) -> ExchangeCloser:
        return ending_of(self._reporter.begin(self._route, line, self._headers))


class _InJournal:
    """The process's end seals its journal."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        from playhead.config.home import Home
        from playhead.config.load import load_config
        from playhead.journal.redaction import Redactor
        from playhead.journal.scrub import Scrubber
        from playhead.journal.writer import JournalWriter
        from playhead.schemas.errors import PlayheadError
        from playhead.schemas.settings import Config

        home = Home.find(os.environ)
        try:
            self._config = load_config(home, os.environ)
        except PlayheadError as error:
            warn(f"{error} Until then '{name}' is recorded with no settings.")
            self._config = Config()
        self._name = name
        self._session = new_id()
        self._scrubber = Scrubber(_secrets_of(command), Redactor.from_settings(self._config.redact))
        self._journal = JournalWriter(home, self._config.journal.max_bytes)

    def begin(self, line: bytes) -> ExchangeCloser:
        from playhead.journal.capture import Capture, close_stdio_call, stdio_request
        from playhead.schemas.exchange import Exchange, now

        if len(line) > (limit := self._config.proxy.max_body_bytes):
            raise ValueError("a line is over max_body_mb")
        capture = Capture(self._journal, self._scrubber, new_id(), limit)
        request = stdio_request(self._session, line)
        capture.open(Exchange(capture.id, now(), self._name, "", request, rules=self._config.rules))
        return lambda lines, is_left=False, exit_code=None: close_stdio_call(capture, lines, is_left, exit_code)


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
