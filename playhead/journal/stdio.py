"""How a line to an MCP server, and the lines that came back for it, make an exchange."""

from playhead.journal.capture import Capture
from playhead.schemas.exchange import STDIO, Fault, Request
from playhead.schemas.own_headers import EXIT
from playhead.wire.mcp import SESSION_HEADER

_LEFT = Fault("abandoned", "the client cancelled the request, or left, before the server had answered")


def line_request(session: str, line: bytes) -> Request:
    """What a server writes unasked is the reply to an empty line."""
    return Request(STDIO, "", ((SESSION_HEADER, session),), line)


def end_line(capture: Capture, lines: bytes, is_left: bool, exit_code: int | None) -> None:
    """`exit_code` is the server's, if it ended before it had answered."""
    capture.start(200, () if exit_code is None else ((EXIT, str(exit_code)),))
    capture.feed(lines, last=True)
    died = Fault("stream_cut", f"the server exited with {exit_code} before it had answered")
    capture.close(_LEFT if is_left else None if exit_code is None else died)
