"""Registers a function once, as a route of the JSON API and as the page that shows the same value."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct
from starlette.routing import Match
from starlette.types import Scope

from playhead.dashboard.templating import Templates
from playhead.schemas import jsontext

PRIVATE = "/_pages/"  # what the pages load for themselves. It is no part of the API, and may change in any release.
_Function = TypeVar("_Function", bound=Callable[..., object])


def as_json(value: object, status: int = 200) -> Response:
    return Response(jsontext.dumps(value), status, media_type="application/json")


class Problem(Struct, frozen=True):
    message: str


class Error(Struct, frozen=True):
    error: Problem


def as_error(status: int, message: str) -> Response:
    return as_json(Error(Problem(message)), status)


class Operation(NamedTuple):
    method: str
    path: str
    group: str
    status: int
    returns: Any  # Response, if it is not JSON
    takes: Any


class _RawPathRoute(APIRoute):
    """A route for which an encoded slash is a part of an id, so that `x%2Ftest.zip` is not the test.zip of run x."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if not self.path_regex.match(scope["raw_path"].decode("latin-1")):
            return Match.NONE, {}
        return super().matches(scope)


class RouteRegistry:
    def __init__(self, templates: Templates) -> None:
        self.router = APIRouter(route_class=_RawPathRoute)
        self.operations: list[Operation] = []
        self.templates = templates

    def get(self, path: str, group: str, is_vital: bool = False) -> Callable[[_Function], _Function]:
        """The function's docstring and return type go into the API's description.

        One that `is_vital` has threads of its own, since pages that wait for the store may hold all the others.
        """
        return functools.partial(self._add, "GET", path, group, 200, None, is_vital)

    def post(self, path: str, group: str, takes: type, status: int = 201) -> Callable[[_Function], _Function]:
        return functools.partial(self._add, "POST", path, group, status, takes, False)

    def private(self, method: str, path: str) -> Callable[[_Function], _Function]:
        """A route under PRIVATE, which the API's description leaves out. The function returns a Response."""
        return self.router.api_route(PRIVATE + path, methods=[method], include_in_schema=False)

    def page(self, path: str, template: str, group: str) -> Callable[[_Function], _Function]:
        """Its twin is at the same address under /api. The template gets the value as `view`."""

        def register(function: _Function) -> _Function:
            def show(request: Request, **arguments: object) -> Response:
                twin = f"/api{quote(request.url.path)}" + f"?{request.url.query}" * bool(request.url.query)
                return self.templates.page(request, template, twin, view=function(**arguments))

            signature = inspect.signature(function)
            request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_ONLY, annotation=Request)
            self._route("GET", path, show, signature.replace(parameters=[request, *signature.parameters.values()]))
            return self.get(f"/api{path}", group)(function)

        return register

    def _add(
        self, method: str, path: str, group: str, status: int, takes: Any, is_vital: bool, function: _Function
    ) -> _Function:
        def answer(**arguments: object) -> Response:
            value = function(**arguments)
            return value if isinstance(value, Response) else as_json(value, status)

        async def answer_apart(**arguments: object) -> Response:
            return await asyncio.to_thread(answer, **arguments)

        signature, (summary, _, more) = inspect.signature(function), (inspect.getdoc(function) or "").partition("\n")
        described = {"summary": summary, "description": more.strip(), "operation_id": function.__name__}
        self._route(method, path, answer_apart if is_vital else answer, signature, tags=[group], **described)
        returns = signature.return_annotation
        self.operations.append(Operation(method, path.replace(":path", ""), group, status, returns, takes))
        return function

    def _route(
        self, method: str, path: str, endpoint: Callable[..., object], signature: inspect.Signature, **described: Any
    ) -> None:
        endpoint.__signature__ = signature.replace(return_annotation=Response)  # type: ignore[attr-defined]
        self.router.add_api_route(path, endpoint, methods=[method], include_in_schema=bool(described), **described)
