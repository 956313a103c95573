"""Answers one MCP request with the official SDK.

Each request gets a server of its own, whose tools hold that request's caller. So there is no session that could
outlive a revoked key, and any instance can answer.
"""

import functools
import importlib.metadata
from collections.abc import Callable

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from playhead.dashboard.mcp_tools import INSTRUCTIONS, RunTools
from playhead.render.terminal import escape_controls
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_POST_BYTES
from playhead.schemas.jsontext import replace_surrogates

_READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
# The dashboard has already checked `Host` and `Origin`, and it knows the names that the server may have.
_NO_SECOND_HOST_CHECK = TransportSecuritySettings(enable_dns_rebinding_protection=False)


class McpResponse(Response):
    """A response that hands its request, body and all, to an MCP server with these tools."""

    def __init__(self, tools: RunTools) -> None:
        super().__init__()
        version = importlib.metadata.version("playhead")
        self._server = MCPServer(
            "playhead", instructions=INSTRUCTIONS, version=version, log_level=None, subscriptions=False
        )
        for tool in tools.all():
            self._server.add_tool(_adapt(tool), annotations=_READ_ONLY, structured_output=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._server.streamable_http_app(
            json_response=True,
            stateless_http=True,
            max_request_body_size=MAX_POST_BYTES,
            transport_security=_NO_SECOND_HOST_CHECK,
        )
        manager = self._server.session_manager
        async with manager.run():
            await manager.handle_request(scope, receive, send)


def _adapt(tool: Callable[..., str]) -> Callable[..., str]:
    """Make a tool's text safe to send and to print, and let the caller read its errors."""

    @functools.wraps(tool)
    def call(**arguments: object) -> str:
        try:
            return _as_printable(tool(**arguments))
        except PlayheadError as error:
            raise ToolError(_as_printable(str(error))) from None

    return call


def _as_printable(text: str) -> str:
    return escape_controls(replace_surrogates(text))
