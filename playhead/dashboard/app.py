"""Builds the dashboard's ASGI app from its routes, its error handlers and its access check."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from playhead.dashboard.auth import AuthMiddleware, build_login_router
from playhead.dashboard.identity import Authenticator
from playhead.dashboard.permissions import find_caller
from playhead.dashboard.routes import docs, operations
from playhead.dashboard.routing import error_response, is_for_programs
from playhead.dashboard.services import Services
from playhead.dashboard.templating import render_page, render_refusal
from playhead.schemas.callers import Permission
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.store.database import StoreError


def build_app(services: Services, store_secret: str) -> ASGIApp:
    """Build the app. `store_secret` is what Playhead's own commands send to query the store through it."""
    app = FastAPI(openapi_url=None)
    app.state.services = services
    authenticator = Authenticator(services.access, services.recorder)
    operations.register_metrics(services)

    for registry in docs.REGISTRIES:
        app.include_router(registry.router)
    app.include_router(build_login_router(authenticator))
    app.include_router(docs.routes.router)
    app.include_router(operations.build_store_router(services.recorder, store_secret))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    for error_class in (PlayheadError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_class, _handle_error)
    return AuthMiddleware(app, authenticator)


def _handle_error(request: Request, error: Exception) -> Response:
    status, message = _describe_error(error)
    if is_for_programs(request.url.path):
        return error_response(status, message)
    caller = find_caller(request)
    if caller is None or not caller.may(Permission.READ):  # The usual page has warnings about the server.
        return render_refusal(status, message)
    return render_page(request, "error.html", status=status, code=status, message=message)


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for an error."""
    match error:
        case HTTPException(status_code=404):
            return 404, "there is no such page or route."
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            return 400, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        case NotFoundError():
            return 404, str(error)
        case StoreError():
            return 503, str(error)
        case _:
            return 400, str(error)
