"""Builds the dashboard's app: its routes, its guard and its error replies."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.dashboard.api import api_routes, as_json
from playhead.dashboard.pages import Pages
from playhead.dashboard.store_route import store_routes
from playhead.proxy.guard import refusal
from playhead.recorder.service import RecorderService
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.store.database import StoreError

# Recorded text is untrusted. Should any ever reach a page as markup, it could still run and load nothing.
_SAFETY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
}


def build_app(recorder: RecorderService, base_urls: dict[str, str], secret: str, is_demo: bool) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    pages = Pages(recorder, base_urls, is_demo)
    app.include_router(api_routes(recorder))
    app.include_router(store_routes(recorder, secret))
    app.include_router(pages.routes())
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    def explain(request: Request, error: Exception) -> Response:
        status, message = _status_and_message(error)
        if request.url.path.startswith(("/api/", "/_store/", "/healthz")):
            return as_json({"error": {"message": message}}, status)
        return pages.error(status, message)

    for kind in (PlayheadError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)
    return _Guarded(app)


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, "there is no such page or route." if error.status_code == 404 else error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return 404 if isinstance(error, NotFoundError) else 503 if isinstance(error, StoreError) else 400, str(error)


class _Guarded:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFETY_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        why = refusal(headers.get("host"), headers.get("origin"))
        await (as_json({"error": {"message": why}}, 403) if why else self._app)(scope, receive, send_safely)
