"""Where the shim writes its exchanges down: with a proxy, or on its own in the journal."""

import contextlib
import os
from collections.abc import Sequence
from typing import Protocol

from playhead.client import link
from playhead.client.reporter import OpenToolCall, Reporter
from playhead.client.shim.pipes import LineRefusedError, warn
from playhead.journal import credentials
from playhead.journal.environment import in_environment
from playhead.schemas import own_headers
from playhead.schemas.exchange import new_id
from playhead.wire.mcp import SESSION_HEADER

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
    in_flags = (word[start:end] for before, word in pairs for start, end in credentials.spans_in_argument(before, word))
    in_urls = (secret for word in command if "://" in word for secret in credentials.in_url(word))
    return [*in_environment(os.environ), *in_flags, *in_urls]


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
        from playhead.journal.redaction.redactor import Redactor
        from playhead.journal.scrub import Scrubber
        from playhead.journal.writer import JournalWriter
        from playhead.schemas.config import Config
        from playhead.schemas.config_file import load_config
        from playhead.schemas.errors import PlayheadError
        from playhead.schemas.home import Home

        home = Home.find(os.environ)
        try:
            self._config = load_config(home, os.environ)
        except PlayheadError as error:
            warn(f"{error} Until then '{name}' is recorded with no settings.")
            self._config = Config()
        self._name = name
        self._session = new_id()
        self._scrubber = Scrubber(_secrets_of(command), Redactor.of(self._config.redact))
        self._journal = JournalWriter(home, self._config.journal.max_bytes)

    def begin(self, line: bytes) -> ExchangeCloser:
        from playhead.journal.capture import Capture
        from playhead.journal.stdio import end_line, line_request
        from playhead.schemas.exchange import Exchange, now

        if len(line) > (limit := self._config.proxy.max_body_bytes):
            raise ValueError("a line is over max_body_mb")
        capture = Capture(self._journal, self._scrubber, new_id(), limit)
        request = line_request(self._session, line)
        capture.open(Exchange(capture.id, now(), self._name, "", request, rules=self._config.rules))
        return lambda lines, is_left=False, exit_code=None: end_line(capture, lines, is_left, exit_code)
