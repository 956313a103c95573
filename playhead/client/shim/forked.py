"""The real server in a replay that has gone live. It starts at the first line that the tape does not answer."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence

from playhead.client.exit_codes import as_in_a_shell
from playhead.client.reporter import OpenToolCall
from playhead.client.shim.books import ExchangeCloser, ending_of
from playhead.client.shim.conversation import RpcMatcher
from playhead.client.shim.live import start_server
from playhead.client.shim.pipes import lines_of, warn, write_all
from playhead.schemas import jsontext
from playhead.wire import mcp

_PATIENCE_SECONDS = 2.0


class LiveServer:
    """`opening` is the client's own `initialize`, if the tape answered one. Raises OSError if it cannot start."""

    def __init__(
        self,
        command: Sequence[str],
        opening: bytes | None,
        begin: Callable[[bytes], OpenToolCall],
        write: Callable[[bytes], None],
    ) -> None:
        self._begin = begin
        self._write = write
        self._mutex = threading.Lock()
        self._conversation = RpcMatcher(self)
        self._admitted: OpenToolCall | None = None
        self._client_left = False
        self._server = start_server(command)
        assert self._server.stdout
        lines = lines_of(self._server.stdout.fileno())
        if opening:
            self._send(opening)
            if not any(mcp.response_in(line) for line in lines):
                raise OSError(0, "it ended before its handshake")
            self._send(jsontext.dumps(mcp.INITIALIZED) + b"\n")
        self._replies = threading.Thread(target=self._pass_replies, args=(lines,), daemon=True)
        self._replies.start()

    def begin(self, line: bytes) -> ExchangeCloser:
        """As the conversation's book. A client's line has been begun already, to learn that it is live."""
        begun, self._admitted = self._admitted or self._begin(line), None
        return ending_of(begun)

    def send(self, line: bytes, begun: OpenToolCall) -> None:
        with self._mutex:
            self._admitted = begun
            self._noted(lambda: self._conversation.sent(line))
        self._send(line)

    def finish(self) -> None:
        self._client_left = True
        assert self._server.stdin
        self._server.stdin.close()
        try:
            self._server.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()
        self._replies.join(_PATIENCE_SECONDS)

    def _send(self, line: bytes) -> None:
        assert self._server.stdin
        with contextlib.suppress(OSError):
            write_all(self._server.stdin.fileno(), line)

    def _pass_replies(self, lines: Iterator[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            with self._mutex:
                self._noted(lambda: self._conversation.received(line))  # noqa: B023 - it is called at once
            self._write(line)
        code = as_in_a_shell(self._server.wait())
        with self._mutex:
            self._noted(lambda: self._conversation.close(code, self._client_left))
        if not self._client_left:
            os._exit(code)

    def _noted(self, note: Callable[[], None]) -> None:
        try:
            note()
        except Exception as error:
            warn(f"a line of the live MCP server is not recorded: {error}")
