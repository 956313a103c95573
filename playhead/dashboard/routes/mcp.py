"""The route at which a coding agent reads runs over MCP."""

from fastapi import Request, Response

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.schemas.callers import Permission

routes = RouteRegistry("MCP")


@routes.unlisted("POST", "/mcp", needs=Permission.READ)
def mcp(request: Request, services: AppServices) -> Response:
    # Imported late, because the SDK takes most of a second to load, and most servers never use it.
    from playhead.dashboard.mcp_server import McpResponse
    from playhead.dashboard.mcp_tools import RunTools

    server_url = services.recorder.config.handoff.dashboard_url or str(request.base_url)
    return McpResponse(RunTools(services, server_url.rstrip("/")))
