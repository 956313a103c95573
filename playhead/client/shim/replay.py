"""Answers an MCP client from a replay's recording. The real server starts only if the replay goes live."""

import contextlib
import http.client
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from playhead.client.reporter import OpenToolCall, refusal_error
from playhead.client.shim.live import start_server
from playhead.client.shim.log import ExchangeCloser, ProxyLog, RpcMatcher, closer_for
from playhead.client.shim.pipes import STDIN, STDOUT, iter_lines, shell_exit_code, warn, write_all
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Request
from playhead.wire import mcp

_SHUTDOWN_SECONDS = 2.0
_READ_SIZE = 2**20
_COMMAND_NOT_FOUND = 127  # as in a shell
_CONNECTION_ERRORS = (OSError, ValueError, http.client.HTTPException)


class _OpenEndedCall(NamedTuple):
    """A call whose response may never end, because it waits for the client or the recorded server never answered."""

    request_ids: list[Any]
    call: OpenToolCall


class TapeServer:
    """Stands in for the server called `name`: it posts each line to the replay's proxy, and relays the response."""

    def __init__(self, name: str, command: Sequence[str], proxy_url: str) -> None:
        self._command = command
        self._proxy = ProxyLog(name, command, proxy_url, is_replay=True)
        self._live_server: LiveServer | None = None
        self._initialize_line: bytes | None = None
        self._stdout_mutex = threading.Lock()
        self._open_ended: dict[threading.Thread, _OpenEndedCall] = {}
        self._cancelled: set[OpenToolCall] = set()

    def serve(self) -> None:
        """Serve until the client closes stdin. Lines reach the proxy in order, and responses go out when ready."""
        for line in iter_lines(STDIN):
            if line.strip():
                self._handle_line(line)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        if self._live_server:
            self._live_server.shut_down()

    def _handle_line(self, line: bytes) -> None:
        rpc = mcp.parse_rpc(Request(STDIO, "", (), line))
        assert rpc  # Every STDIO request is MCP.
        self._cancel([mcp.cancelled_id(message) for message in rpc.messages])
        try:
            call = self._proxy.post(line)
        except _CONNECTION_ERRORS as error:
            self._send_error(rpc, f"the server was not started, and the replay gave no answer: {error}")
            return
        if call.response.getheader(own_headers.LIVE):
            self._send_to_live_server(rpc, line, call)
            return

        if rpc.method == mcp.INITIALIZE:
            self._initialize_line = line
        is_open_ended = call.response.length is None
        thread = threading.Thread(target=self._relay_response, args=(rpc, call), daemon=is_open_ended)
        if is_open_ended:
            self._open_ended[thread] = _OpenEndedCall(rpc.ids, call)
        thread.start()

    def _cancel(self, request_ids: list[Any]) -> None:
        """Stop waiting for these requests. This is also where finished threads are forgotten."""
        for thread, waiting in list(self._open_ended.items()):
            if any(request_id in waiting.request_ids for request_id in request_ids):
                self._cancelled.add(waiting.call)
                waiting.call.interrupt()
            if not thread.is_alive():
                del self._open_ended[thread]

    def _send_to_live_server(self, rpc: mcp.Rpc, line: bytes, call: OpenToolCall) -> None:
        if self._live_server is None:
            try:
                self._live_server = LiveServer(self._command, self._initialize_line, self._proxy, self._write)
            except OSError as error:
                call.end(b"", exit_code=_COMMAND_NOT_FOUND)
                self._send_error(rpc, f"cannot run '{self._command[0]}' for a live call: {error.strerror}")
                return
        self._live_server.send(line, call)

    def _relay_response(self, rpc: mcp.Rpc, call: OpenToolCall) -> None:
        response = call.response
        with contextlib.closing(call):
            if response.status >= 300 and not response.getheader(own_headers.MISS):
                self._send_error(rpc, str(refusal_error(response)))
                return
            try:
                unfinished_line = self._relay_lines(response)
            except _CONNECTION_ERRORS:
                self._handle_broken_response(rpc, call)
                return
            if unfinished_line and rpc.ids:
                self._write(unfinished_line + b"\n")

    def _relay_lines(self, response: http.client.HTTPResponse) -> bytes:
        """Copy a response to the client in whole lines, since other threads write too. Return what follows the last
        line break.
        """
        buffer = bytearray()
        while chunk := response.read1(_READ_SIZE):
            chunk_start = len(buffer)
            buffer += chunk
            end = buffer.rfind(b"\n", chunk_start) + 1
            if end:
                self._write(bytes(buffer[:end]))
                del buffer[:end]
        return bytes(buffer)

    def _handle_broken_response(self, rpc: mcp.Rpc, call: OpenToolCall) -> None:
        exit_code = call.response.getheader(own_headers.EXIT, "")
        if exit_code.isdecimal():  # The recorded server exited here, so the shim does too.
            with self._stdout_mutex:
                os._exit(int(exit_code) % 256)
        if call not in self._cancelled:
            self._send_error(rpc, "the server never answered this when it was recorded")
        self._cancelled.discard(call)

    def _send_error(self, rpc: mcp.Rpc, message: str) -> None:
        """Answer the line's requests with an error. A notification gets no answer."""
        if rpc.ids:
            warn(message)
            self._write(mcp.error_body(rpc, f"playhead: {message}") + b"\n")

    def _write(self, lines: bytes) -> None:
        with self._stdout_mutex, contextlib.suppress(OSError):
            write_all(STDOUT, lines)


class LiveServer:
    """The real server in a replay that has gone live. It starts at the first line that the tape does not answer.

    If the tape answered the client's `initialize`, pass that line so that the server gets the same handshake.
    Raises `OSError` if the server cannot start.
    """

    def __init__(
        self,
        command: Sequence[str],
        initialize_line: bytes | None,
        proxy: ProxyLog,
        write_to_client: Callable[[bytes], None],
    ) -> None:
        self._proxy = proxy
        self._write_to_client = write_to_client
        self._matcher = RpcMatcher(self)
        self._matcher_mutex = threading.Lock()
        self._posted_call: OpenToolCall | None = None
        self._client_left = False

        self._server = start_server(command)
        assert self._server.stdin
        assert self._server.stdout
        self._stdin = self._server.stdin
        lines = iter_lines(self._server.stdout.fileno())
        if initialize_line:
            self._repeat_handshake(initialize_line, lines)
        self._responses = threading.Thread(target=self._forward_responses, args=(lines,), daemon=True)
        self._responses.start()

    def send(self, line: bytes, call: OpenToolCall) -> None:
        """Pass on a client's line. `call` is the request that reported the line to the proxy, which answered that the
        line goes to the live server.
        """
        with self._recording():
            self._posted_call = call
            self._matcher.add_client_line(line)
        self._write_to_server(line)

    def begin(self, line: bytes) -> ExchangeCloser:
        """Act as the matcher's `ExchangeLog`. A client's line has been posted already, and must not be posted twice."""
        call = self._posted_call or self._proxy.post(line)
        self._posted_call = None
        return closer_for(call)

    def shut_down(self) -> None:
        """Close the server's stdin, and kill it if it does not exit soon."""
        self._client_left = True
        self._stdin.close()
        try:
            self._server.wait(_SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()
        self._responses.join(_SHUTDOWN_SECONDS)

    def _repeat_handshake(self, initialize_line: bytes, server_lines: Iterator[bytes]) -> None:
        """Send the client's handshake to the live server. The server's response is dropped, because the tape has
        already answered the client.
        """
        self._write_to_server(initialize_line)
        if not any(mcp.find_response(line) for line in server_lines):
            raise OSError(0, "it ended before its handshake")
        self._write_to_server(jsontext.dumps(mcp.INITIALIZED) + b"\n")

    def _write_to_server(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            write_all(self._stdin.fileno(), line)

    def _forward_responses(self, lines: Iterator[bytes]) -> None:
        for line in lines:
            if not line.strip():
                continue
            with self._recording():
                self._matcher.add_server_line(line)
            self._write_to_client(line)
        exit_code = shell_exit_code(self._server.wait())
        with self._recording():
            self._matcher.close(exit_code, self._client_left)
        if not self._client_left:
            os._exit(exit_code)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Lock the matcher for the block, and turn any error in the block into a warning."""
        with self._matcher_mutex:
            try:
                yield
            except Exception as error:
                warn(f"a line of the live MCP server is not recorded: {error}")
