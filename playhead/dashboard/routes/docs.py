"""The API's description, as OpenAPI and as a page that loads nothing from elsewhere."""

import functools
import importlib.metadata
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.openapi.utils import get_openapi

from playhead.dashboard.routing import Error, RouteRegistry, as_json

_SPEC = "/api/openapi.json"
_ABOUT = "Unknown figures are null, and never 0. Times are UTC."
# These return what a page draws, so their parameters and fields follow that page. All others are kept working.
_FOLLOW_A_PAGE = frozenset(
    {"/api/choices", "/api/runs/{id}/transcript", "/api/steps/{id}/transcript", "/api/steps/{id}/replay", "/api/diff"}
    | {"/api/failures", "/api/overview", "/api/tools", "/api/routes"}
    | {"/api/comparisons", "/api/comparisons/{id}", "/api/experiments", "/api/experiments/{id}"}
)


def add_docs(site: RouteRegistry) -> None:
    description = functools.cache(lambda: _described(site))

    @site.router.get(_SPEC, include_in_schema=False)
    def openapi() -> Response:
        return as_json(description())

    @site.router.get("/docs", include_in_schema=False)
    def page(request: Request) -> Response:
        return site.templates.page(request, "docs.html", _SPEC, view=description())


def _described(site: RouteRegistry) -> dict[str, Any]:
    """FastAPI knows the parameters, and msgspec the bodies."""
    version = importlib.metadata.version("playhead")
    spec = get_openapi(title="Playhead", version=version, description=_ABOUT, routes=site.router.routes)
    bodies = (kind for one in site.operations for kind in (one.returns, one.takes))
    kinds = [kind for kind in dict.fromkeys([Error, *bodies]) if kind not in (None, Response)]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": one}} for kind, one in zip(kinds, references, strict=True)}
    for one in site.operations:
        operation = spec["paths"][one.path][one.method.lower()]
        operation["responses"] = {
            str(one.status): {"description": "The answer.", "content": content.get(one.returns, {"*/*": {}})},
            "default": {"description": "What is wrong, and what to do.", "content": content[Error]},
        }
        operation["x-stable"] = not (one.method == "GET" and one.path in _FOLLOW_A_PAGE)
        if one.takes:
            operation["requestBody"] = {"required": True, "content": content[one.takes]}
    groups = dict.fromkeys(one.group for one in site.operations)
    return spec | {"tags": [{"name": name} for name in groups], "components": {"schemas": schemas}}
