"""The decorators that register routes, and the parameters and responses that routes share.

A route function returns a msgspec struct. The registry encodes that as JSON, or renders it with a page's template.
Every route needs a `Permission`. Unless its `needs` says otherwise, that is READ for GET, and MANAGE for the rest.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct
from starlette.routing import Match
from starlette.types import Scope as AsgiScope

from playhead.dashboard.permissions import PermissionCheck, default_permission
from playhead.dashboard.services import Services, get_services
from playhead.dashboard.templating import render_page
from playhead.schemas import jsontext
from playhead.schemas.callers import Permission
from playhead.schemas.events import MAX_POST_BYTES
from playhead.store.filters import Scope
from playhead.store.owner import ROUTES

# What the pages load for themselves is under this path. It is not part of the API, and may change in any release.
_PRIVATE_PREFIX = "/_pages/"

_Function = TypeVar("_Function", bound=Callable[..., object])


class Operation(NamedTuple):
    """One route of the JSON API, as the API reference describes it."""

    method: str
    path: str
    group: str
    status: int
    returns: Any
    """The type of the response's body, or `Response` if that is not JSON."""
    takes: Any
    """The type of the request's body, or None if it has none."""
    stable: bool
    """Whether later releases keep the route working. An unstable route returns a page's data, and changes with it."""
    needs: Permission
    """What the caller's role must allow."""


class RouteRegistry:
    """A set of routes. `group` is the heading under which the API reference lists them."""

    def __init__(self, group: str) -> None:
        self.router = APIRouter(route_class=_RawPathRoute)
        self.operations: list[Operation] = []
        self._group = group

    def get(
        self, path: str, *, stable: bool = True, own_threads: bool = False, needs: Permission = Permission.READ
    ) -> Callable[[_Function], _Function]:
        """Register a GET route of the API.

        With `own_threads` it runs outside the usual thread pool, which pages can exhaust while they wait for the store.
        """
        return functools.partial(self._add_api_route, "GET", path, needs=needs, stable=stable, own_threads=own_threads)

    def post(
        self,
        path: str,
        *,
        takes: type | None,
        status: int = 201,
        stable: bool = True,
        needs: Permission = Permission.MANAGE,
    ) -> Callable[[_Function], _Function]:
        """Register a POST route of the API. The function parses its own body, which `takes` only documents."""
        return functools.partial(
            self._add_api_route, "POST", path, needs=needs, takes=takes, status=status, stable=stable
        )

    def delete(self, path: str) -> Callable[[_Function], _Function]:
        """Register a DELETE route of the API. It runs outside the usual thread pool, since it may take long."""
        return functools.partial(self._add_api_route, "DELETE", path, needs=Permission.MANAGE, own_threads=True)

    def page(
        self, path: str, template: str, *, stable: bool = False, needs: Permission = Permission.READ
    ) -> Callable[[_Function], _Function]:
        """Register a page, and a GET route for the same data under /api. The template gets the data as `view`."""

        def register(function: _Function) -> _Function:
            def endpoint(request: Request, **arguments: object) -> Response:
                json_url = f"/api{quote(request.url.path)}"
                if request.url.query:
                    json_url += f"?{request.url.query}"
                return render_page(request, template, json_url, view=function(**arguments))

            request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_ONLY, annotation=Request)
            _set_parameters(endpoint, [request, *inspect.signature(function).parameters.values()])
            self.unlisted("GET", path, needs=needs)(endpoint)
            return self._add_api_route("GET", f"/api{path}", function, needs=needs, stable=stable)

        return register

    def unlisted(self, method: str, path: str, *, needs: Permission | None = None) -> Callable[[_Function], _Function]:
        """Register a route that the API reference leaves out. The function returns a `Response`."""
        check = PermissionCheck(needs or default_permission(method))
        return self.router.api_route(path, methods=[method], dependencies=[Depends(check)], include_in_schema=False)

    def private(self, method: str, path: str, *, needs: Permission | None = None) -> Callable[[_Function], _Function]:
        """Register an unlisted route under /_pages, for a page's script to call."""
        return self.unlisted(method, _PRIVATE_PREFIX + path, needs=needs)

    def _add_api_route(
        self,
        method: str,
        path: str,
        function: _Function,
        *,
        needs: Permission,
        status: int = 200,
        takes: type | None = None,
        stable: bool = True,
        own_threads: bool = False,
    ) -> _Function:
        def respond(**arguments: object) -> Response:
            value = function(**arguments)
            return value if isinstance(value, Response) else json_response(value, status)

        async def respond_in_own_thread(**arguments: object) -> Response:
            return await asyncio.to_thread(respond, **arguments)

        endpoint = respond_in_own_thread if own_threads else respond
        signature = inspect.signature(function)
        _set_parameters(endpoint, list(signature.parameters.values()))
        summary, _, description = inspect.cleandoc(function.__doc__ or "").partition("\n")
        self.router.add_api_route(
            path,
            endpoint,
            methods=[method],
            dependencies=[Depends(PermissionCheck(needs))],
            tags=[self._group],
            summary=summary,
            description=description.strip(),
            operation_id=function.__name__,
        )

        documented_path = path.replace(":path", "")
        self.operations.append(
            Operation(method, documented_path, self._group, status, signature.return_annotation, takes, stable, needs)
        )
        return function


def _set_parameters(endpoint: Callable[..., object], parameters: list[inspect.Parameter]) -> None:
    """Tell FastAPI which arguments to pass to a wrapper that takes `**arguments`."""
    endpoint.__signature__ = inspect.Signature(parameters, return_annotation=Response)  # type: ignore[attr-defined]


class _RawPathRoute(APIRoute):
    """A route that treats an encoded slash as part of an id, so `x%2Ftest.zip` is a run, not the test.zip of run x."""

    def matches(self, scope: AsgiScope) -> tuple[Match, AsgiScope]:
        if not self.path_regex.match(scope["raw_path"].decode("latin-1")):
            return Match.NONE, {}
        return super().matches(scope)


class ErrorDetail(Struct, frozen=True):
    """What went wrong with a request."""

    message: str
    """What happened and what to do next, for a person to read."""


class Error(Struct, frozen=True):
    """The body of every error response."""

    error: ErrorDetail
    """The error."""


def json_response(value: object, status: int = 200) -> Response:
    return Response(jsontext.dumps(value), status, media_type="application/json")


def zip_response(name: str, data: bytes) -> Response:
    return Response(data, 200, {"content-disposition": f'attachment; filename="{name}"'}, "application/zip")


def error_response(status: int, message: str) -> Response:
    return json_response(Error(ErrorDetail(message)), status)


def is_for_programs(path: str) -> bool:
    """Return whether a path is called by programs and scripts, which get errors as JSON and not as a page."""
    return path == "/mcp" or path.startswith(("/api/", _PRIVATE_PREFIX, ROUTES, "/healthz", "/metrics"))


# These dependencies are async so that FastAPI runs them without taking a thread from its pool.


async def _inject_services(request: Request) -> Services:
    return get_services(request)


async def _read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_POST_BYTES:
            raise HTTPException(413, f"the body is over {MAX_POST_BYTES // 2**20} MB. Shorten its texts.")
    return body


PostedBody = Annotated[bytes, Depends(_read_body)]


async def _parse_form(body: PostedBody) -> dict[str, str]:
    return dict(parse_qsl(body.decode("utf-8", "replace")))


FormFields = Annotated[dict[str, str], Depends(_parse_form)]
AppServices = Annotated[Services, Depends(_inject_services)]

StepId = Annotated[str, Path(description="A step's id.")]


def _parse_project(
    request: Request,
    services: AppServices,
    project: Annotated[str, Query(description="Only the runs of this project.")] = "",
) -> str:
    """Read the filter by project, and give a page the `projects` that its caller can choose from."""
    if not is_for_programs(request.url.path):
        request.state.projects = services.projects_to_tell_apart()
    return project


ProjectQuery = Annotated[str, Depends(_parse_project)]


async def _parse_scope(
    services: AppServices,
    project: ProjectQuery,
    tag: Annotated[
        list[str] | None,
        Query(description="Only runs with this tag: `KEY=VALUE`, or `KEY` for any value. You can repeat it."),
    ] = None,
    since: Annotated[
        str,
        Query(
            description="Only runs that started in the last `30m`, `12h` or `7d`, or after an ISO 8601 time, "
            "which is UTC if it names no zone."
        ),
    ] = "",
    until: Annotated[str, Query(description="Only runs that started before this time, written as for `since`.")] = "",
    user: Annotated[str, Query(description="Only the runs of this user.")] = "",
    session: Annotated[str, Query(description="Only the runs of this session.")] = "",
) -> Scope:
    tags = tuple(filter(None, tag or ()))
    user, session = services.stored_id(user), services.stored_id(session)
    return Scope(tags, since, until=until, user=user, session=session, project=project)


ScopeQuery = Annotated[Scope, Depends(_parse_scope)]
"""The filters that every route over many runs takes."""
