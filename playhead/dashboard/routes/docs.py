"""Lists all the routes of the API, and describes them as OpenAPI and as a page that works offline."""

import functools
import importlib.metadata
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute

from playhead.dashboard.routes import (
    actions,
    alerts,
    audit,
    budgets,
    calls,
    commands,
    comparisons,
    experiments,
    failures,
    jobs,
    keys,
    mcp,
    operations,
    replays,
    review,
    run_list,
    runs,
    saved_tests,
    stats,
    steps,
    users,
    versions,
    why,
)
from playhead.dashboard.routing import Error, Operation, RouteRegistry, json_response
from playhead.dashboard.templating import render_page

# In the order in which requests are matched. The last route of runs takes any path, and that of steps takes any word
# after an id, so other routes with the same start come before them.
REGISTRIES = (
    why.routes,
    run_list.routes,
    calls.routes,
    saved_tests.routes,
    runs.routes,
    actions.routes,
    replays.routes,
    jobs.routes,
    steps.routes,
    review.routes,
    users.routes,
    failures.routes,
    alerts.routes,
    budgets.routes,
    stats.figure_routes,
    versions.routes,
    comparisons.routes,
    experiments.routes,
    keys.routes,
    audit.routes,
    operations.routes,
    commands.routes,
    mcp.routes,
)

_OPENAPI_URL = "/api/openapi.json"
_DESCRIPTION = "A figure that is unknown is null, never 0. Times are in UTC."

routes = RouteRegistry("Documentation")


@routes.unlisted("GET", _OPENAPI_URL)
def openapi() -> Response:
    return json_response(build_openapi())


@routes.unlisted("GET", "/docs")
def docs_page(request: Request) -> Response:
    return render_page(request, "docs.html", _OPENAPI_URL, view=build_openapi())


def api_operations() -> list[Operation]:
    """Return every route of the JSON API."""
    found: list[Operation] = []
    for registry in REGISTRIES:
        found.extend(registry.operations)
    return found


@functools.cache
def build_openapi() -> dict[str, Any]:
    """Build the OpenAPI document. FastAPI describes the parameters, and msgspec describes the bodies."""
    all_routes: list[BaseRoute] = []
    for registry in REGISTRIES:
        all_routes.extend(registry.router.routes)
    version = importlib.metadata.version("playhead")
    document = get_openapi(title="Playhead", version=version, description=_DESCRIPTION, routes=all_routes)

    all_operations = api_operations()
    types = _body_types(all_operations)
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {type_: {"application/json": {"schema": ref}} for type_, ref in zip(types, references, strict=True)}
    content[Response] = {"*/*": {}}

    for operation in all_operations:
        entry = document["paths"][operation.path][operation.method.lower()]
        entry["responses"] = {
            str(operation.status): {"description": "The result.", "content": content[operation.returns]},
            "default": {"description": "What went wrong, and what to do.", "content": content[Error]},
        }
        entry["x-stable"] = operation.stable
        if operation.takes:
            entry["requestBody"] = {"required": True, "content": content[operation.takes]}

    groups = dict.fromkeys(operation.group for operation in all_operations)
    document["tags"] = [{"name": group} for group in groups]
    document["components"] = {"schemas": schemas}
    return document


def _body_types(all_operations: list[Operation]) -> list[Any]:
    """Return each type that is the JSON body of a request or a response, once."""
    types: list[Any] = [Error]
    for operation in all_operations:
        types += [operation.returns, operation.takes]
    return [type_ for type_ in dict.fromkeys(types) if type_ not in (None, Response)]
