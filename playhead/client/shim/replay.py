"""Answers a client from a replay's tape. The server starts only if the replay goes live, and says so.

The real server in a replay that has gone live. It starts at the first line that the tape does not answer.
"""

import contextlib
import http.client
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from playhead.client import reporter as link
from playhead.client.exit_codes import as_in_a_shell
from playhead.client.reporter import OpenToolCall
from playhead.client.shim.live import start_server
from playhead.client.shim.log import ExchangeCloser, RpcMatcher, ending_of, reporter_of
from playhead.client.shim.pipes import lines_of, warn, write_all
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Request, new_id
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


_NOT_FOUND = 127  # a shell's exit code for a program that is not there
_BROKEN = (OSError, ValueError, http.client.HTTPException)


class TapeServer:
    def __init__(self, name: str, command: Sequence[str], url: str) -> None:
        self._command = command
        self._forked: LiveServer | None = None
        self._opening: bytes | None = None
        self._route = f"mcp/{name}"
        self._reporter = reporter_of(command, url, is_replay=True)
        self._headers = {mcp.SESSION_HEADER: new_id()}
        self._stdout = threading.Lock()
        self._open: dict[threading.Thread, tuple[list[Any], OpenToolCall]] = {}
        self._cancelled: set[OpenToolCall] = set()

    def serve(self) -> None:
        """Until the client closes stdin. Lines reach the proxy in their order, and replies come as they are ready."""
        for line in filter(bytes.strip, lines_of(0)):
            rpc = mcp.rpc_of(Request(STDIO, "", (), line))
            assert rpc
            self._cancel([mcp.cancelled_id(message) for message in rpc.messages])
            try:
                begun = self._begin(line)
            except _BROKEN as error:
                self._fail(rpc, f"the server was not started, and the replay gave no answer: {error}")
                continue
            if begun.response.getheader(own_headers.LIVE):
                self._pass_to_the_server(rpc, line, begun)
                continue
            self._opening = line if rpc.method == mcp.INITIALIZE else self._opening
            if begun.response.length is None:  # it waits for the client, or stays silent as the server did
                thread = threading.Thread(target=self._pass_on, args=(rpc, begun), daemon=True)
                self._open[thread] = rpc.ids, begun
            else:
                thread = threading.Thread(target=self._pass_on, args=(rpc, begun))
            thread.start()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        if self._forked:
            self._forked.finish()

    def _begin(self, line: bytes) -> OpenToolCall:
        return self._reporter.begin(self._route, line, self._headers)

    def _pass_to_the_server(self, rpc: mcp.Rpc, line: bytes, begun: OpenToolCall) -> None:
        try:
            self._forked = self._forked or LiveServer(self._command, self._opening, self._begin, self._write)
        except OSError as error:
            begun.end(b"", exit_code=_NOT_FOUND)
            self._fail(rpc, f"cannot run '{self._command[0]}' for a live call: {error.strerror}")
        else:
            self._forked.send(line, begun)

    def _cancel(self, ids: list[Any]) -> None:
        for thread, (waiting, begun) in list(self._open.items()):
            if any(id in waiting for id in ids):
                self._cancelled.add(begun)
                begun.interrupt()
            if not thread.is_alive():
                del self._open[thread]

    def _pass_on(self, rpc: mcp.Rpc, begun: OpenToolCall) -> None:
        response = begun.response
        with contextlib.closing(begun):
            if response.status >= 300 and not response.getheader(own_headers.MISS):
                return self._fail(rpc, str(link.refusal(response)))
            held = bytearray()
            try:
                while chunk := response.read1(2**20):
                    held += chunk
                    if end := held.rfind(b"\n", len(held) - len(chunk)) + 1:
                        self._write(bytes(held[:end]))
                        del held[:end]
                return self._write(bytes(held) + b"\n") if held and rpc.ids else None
            except _BROKEN:
                if (code := response.getheader(own_headers.EXIT) or "").isdecimal():
                    with self._stdout:
                        os._exit(int(code) % 256)
                if begun not in self._cancelled:
                    self._fail(rpc, "the server never answered this when it was recorded")
                return self._cancelled.discard(begun)

    def _fail(self, rpc: mcp.Rpc, message: str) -> None:
        if rpc.ids:
            warn(message)
            self._write(mcp.error_body(rpc, f"playhead: {message}") + b"\n")

    def _write(self, lines: bytes) -> None:
        with self._stdout, contextlib.suppress(OSError):
            write_all(1, lines)
