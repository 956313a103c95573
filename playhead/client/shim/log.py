"""Records the lines between an MCP client and its server as exchanges.

`RpcMatcher` works out which lines belong together. It writes them to an `ExchangeLog`, which is a proxy if the shim can
reach one, and otherwise the journal of `PLAYHEAD_HOME`.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from playhead.client.reporter import OpenToolCall, ProxyConnection, Reporter, refusal_error
from playhead.client.shim.pipes import LineRefusedError, warn
from playhead.journal import credentials
from playhead.journal.environment import secrets_in_environment
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Exchange, new_id, now
from playhead.wire import mcp
from playhead.wire.values import Json

_CONNECT_TIMEOUT_SECONDS = 5.0


class ExchangeCloser(Protocol):
    """Ends an exchange with the lines that the server wrote for it.

    `is_abandoned` is set if the client cancelled the request or disconnected. `exit_code` is set if the server exited
    before answering.
    """

    def __call__(self, lines: bytes, /, is_abandoned: bool = False, exit_code: int | None = None) -> None: ...


class ExchangeLog(Protocol):
    """A place where the shim records exchanges."""

    def begin(self, line: bytes) -> ExchangeCloser:
        """Begin an exchange for a client's line, or with an empty line for a message that the server initiates."""


@dataclass(eq=False)
class _PendingExchange:
    """A client's line with requests that the server has not fully answered."""

    close: ExchangeCloser
    unanswered_ids: list[Any]
    progress_tokens: list[Any]
    is_subscription: bool
    server_lines: list[bytes] = field(default_factory=list)


class RpcMatcher:
    """Sorts the lines between a client and its server into exchanges. Responses are paired by id, in any order.

    Give it each line before passing the line on, so that a response is recorded before the client has it.
    """

    def __init__(self, exchange_log: ExchangeLog) -> None:
        self._log = exchange_log
        self._pending: list[_PendingExchange] = []

    def add_client_line(self, line: bytes) -> None:
        """Record a line from the client. Raises `LineRefusedError` if it must not reach the server."""
        messages = mcp.parse_messages(line)
        close = self._log.begin(line)
        requests = [message for message in messages if mcp.is_request(message)]
        if requests:
            pending = _PendingExchange(
                close,
                unanswered_ids=[request["id"] for request in requests],
                progress_tokens=[token for token in map(mcp.progress_token, requests) if token is not None],
                is_subscription=requests[0]["method"] == mcp.LISTEN,
            )
            self._pending.append(pending)
        else:
            close(b"")
        for message in messages:
            if cancelled := self._find_by_id(mcp.cancelled_id(message)):
                self._finish(cancelled, is_abandoned=True)

    def add_server_line(self, line: bytes) -> None:
        messages = mcp.parse_messages(line)
        pending = self._find_exchange_for(next(iter(messages), {}))
        if pending is None:
            close = self._log.begin(b"")
            close(line)
            return
        pending.server_lines.append(line)
        answered_ids = [message.get("id") for message in messages if mcp.is_response(message)]
        pending.unanswered_ids = [id for id in pending.unanswered_ids if id not in answered_ids]
        if not pending.unanswered_ids:
            self._finish(pending)

    def close(self, exit_code: int, client_left: bool) -> None:
        """End the pending exchanges once the server has exited. If the client left first, the server is not blamed."""
        for pending in list(self._pending):
            if client_left:
                self._finish(pending, is_abandoned=True)
            else:
                self._finish(pending, exit_code=exit_code)

    def _finish(self, pending: _PendingExchange, is_abandoned: bool = False, exit_code: int | None = None) -> None:
        self._pending.remove(pending)
        pending.close(b"".join(pending.server_lines), is_abandoned, exit_code)

    def _find_exchange_for(self, message: Json) -> _PendingExchange | None:
        """Find the exchange that a message from the server belongs to."""
        if mcp.is_response(message):
            return self._find_by_id(message.get("id"))
        if subscription := self._find_by_id(mcp.find_meta(message).get(mcp.SUBSCRIPTION_ID)):
            return subscription
        token = mcp.progress_token(message)
        if token is not None and not mcp.is_request(message):
            return next((pending for pending in self._pending if token in pending.progress_tokens), None)
        # A log line or a question to the client names no request. It most likely belongs to the latest request.
        return next((pending for pending in reversed(self._pending) if not pending.is_subscription), None)

    def _find_by_id(self, request_id: Any) -> _PendingExchange | None:
        return next((pending for pending in self._pending if request_id in pending.unanswered_ids), None)


def open_exchange_log(name: str, command: Sequence[str], proxy_url: str | None) -> ExchangeLog:
    """Choose where to record the server called `name`."""
    if not proxy_url:
        return _JournalLog(name, command)
    try:
        with contextlib.closing(ProxyConnection(proxy_url, _CONNECT_TIMEOUT_SECONDS)) as probe:
            probe.connect()
        return ProxyLog(name, command, proxy_url, is_replay=False)
    except (OSError, ValueError) as error:
        warn(f"the proxy cannot be reached ({error}), so '{name}' is recorded in the journal")
    return _JournalLog(name, command)


class ProxyLog:
    """Records a server's exchanges through a proxy, as one MCP session."""

    def __init__(self, name: str, command: Sequence[str], proxy_url: str, is_replay: bool) -> None:
        secrets = _find_server_secrets(command)
        self._route = f"mcp/{name}"
        self._reporter = Reporter(proxy_url, is_replay, lambda: secrets)
        self._headers = {mcp.SESSION_HEADER: new_id()}

    def post(self, line: bytes) -> OpenToolCall:
        """Tell the proxy about a line. In a replay, its response may hold the server's recorded lines."""
        return self._reporter.begin(self._route, line, self._headers)

    def begin(self, line: bytes) -> ExchangeCloser:
        return closer_for(self.post(line))


def closer_for(call: OpenToolCall) -> ExchangeCloser:
    """Return the function that ends a call which the proxy has accepted. Raise if the proxy refused the call."""
    if call.response.status == 202:
        return call.end
    with contextlib.closing(call):
        if call.response.getheader(own_headers.STOPPED):
            raise LineRefusedError(call.response.read())
        raise refusal_error(call.response)


class _JournalLog:
    """Records a server's exchanges straight to the journal. The last journal file counts as finished when the process
    exits.

    This class imports its dependencies lazily, so that a shim with a proxy does not load them.
    """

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
        self._scrubber = Scrubber(_find_server_secrets(command), Redactor.from_settings(self._config.redact))
        self._journal = JournalWriter(home, self._config.journal.max_bytes)

    def begin(self, line: bytes) -> ExchangeCloser:
        from playhead.journal.capture import Capture, close_stdio_call, stdio_request

        limit = self._config.proxy.max_body_bytes
        if len(line) > limit:
            raise ValueError("a line is over max_body_mb")
        capture = Capture(self._journal, self._scrubber, new_id(), limit)
        request = stdio_request(self._session, line)
        capture.open(Exchange(capture.id, now(), self._name, "", request, rules=self._config.rules))

        def close(lines: bytes, is_abandoned: bool = False, exit_code: int | None = None) -> None:
            close_stdio_call(capture, lines, is_abandoned, exit_code)

        return close


def _find_server_secrets(command: Sequence[str]) -> list[str]:
    """Find the keys in a server's environment and command. A client's config gives the server keys that the agent
    lacks.
    """
    secrets = list(secrets_in_environment(os.environ))
    for previous, argument in zip(["", *command], command, strict=False):
        secrets += [argument[start:end] for start, end in credentials.secret_spans_in_argument(previous, argument)]
        if "://" in argument:
            secrets += credentials.secrets_in_url(argument)
    return secrets
