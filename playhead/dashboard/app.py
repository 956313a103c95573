"""Builds the dashboard's app: its routes, its guard and its error replies."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from playhead.dashboard.auth import FOR_PROGRAMS, Guard
from playhead.dashboard.routes.docs import add_docs
from playhead.dashboard.routes.evals import add_comparisons, add_experiments
from playhead.dashboard.routes.login import add_login
from playhead.dashboard.routes.operations import add_operations, store_routes
from playhead.dashboard.routes.replays import add_replays
from playhead.dashboard.routes.runs import add_listing, add_run_api, add_run_pages
from playhead.dashboard.routes.stats import add_figures, add_versions
from playhead.dashboard.routes.steps import add_steps
from playhead.dashboard.routing import RouteRegistry, as_error
from playhead.dashboard.services import Services
from playhead.dashboard.templating import Templates
from playhead.proxy.access import TokenChecker
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.store.database import StoreError


def build_app(services: Services, secret: str) -> ASGIApp:
    app, site = FastAPI(openapi_url=None), RouteRegistry(Templates(services))
    # Replays go before steps, whose last route takes any word after the id.
    for add in (add_listing, add_run_api, add_run_pages, add_replays, add_steps, add_figures, add_versions):
        add(site, services)
    for add in (add_comparisons, add_experiments, add_operations):
        add(site, services)
    tokens = TokenChecker(services.access)
    add_login(site, services.access, tokens)
    add_docs(site)
    app.include_router(site.router)
    app.include_router(store_routes(services.recorder, secret))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    def explain(request: Request, error: Exception) -> Response:
        status, message = _status_and_message(error)
        if request.url.path.startswith(FOR_PROGRAMS):
            return as_error(status, message)
        return site.templates.page(request, "error.html", None, status, code=status, message=message)

    for kind in (PlayheadError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)
    return Guard(app, services.access, tokens, site.templates)


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, "there is no such page or route." if error.status_code == 404 else error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return 404 if isinstance(error, NotFoundError) else 503 if isinstance(error, StoreError) else 400, str(error)
