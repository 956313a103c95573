"""Decides who may use the dashboard. No other module of the dashboard checks access.

Every request passes these checks, in this order:

1. Its `Host` must be one of this server's names. This prevents DNS rebinding.
2. It must not come from a page of another origin, as told by `Sec-Fetch-Site` or `Origin`, unless the user followed a
   link. This prevents cross-site request forgery.
3. If the server has a token, the request needs that token or a login cookie. A request that changes something and has
   only the cookie must also have `Sec-Fetch-Site` or `Origin`. Without a token, the request must come from the OS user
   who started the server, unless the server was started with --no-auth.

A login is an `HttpOnly`, `SameSite=Lax` cookie that is signed with the token, and is `Secure` over https. It lasts
seven days on every instance that has the same token. Logging out ends that login for every copy of its cookie, and a
new token ends all logins.
"""

import enum
import logging
import re
import secrets

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.dashboard.logins import LOGIN_LIFETIME, Logouts, new_login, read_login_id
from playhead.dashboard.permissions import set_caller
from playhead.dashboard.routing import FormFields, error_response, is_for_programs
from playhead.dashboard.templating import render_login
from playhead.proxy.access import (
    CROSS_SITE_MESSAGE,
    HOW_TO_SHARE,
    TOO_MANY_GUESSES,
    Access,
    TokenChecker,
    TooManyGuessesError,
    host_name,
    origin_host,
)
from playhead.proxy.asgi import PEER
from playhead.schemas.callers import OWNER
from playhead.schemas.exchange import now
from playhead.store.owner import ROUTES, SECRET_HEADER

log = logging.getLogger(__name__)

SESSION_COOKIE = "playhead_session"

# After a login, the browser may go to any path on this server other than /login and /logout. A browser would read
# a path that starts with // or /\ as another site.
_SAFE_DESTINATION = re.compile(r"/(?![/\\]|log(?:in|out)\b)[!-~]*")

# Recorded text is untrusted. Even if some of it reached a page as markup, it could neither run nor load anything:
# scripts, styles and images are allowed only from the dashboard itself, and never inline.
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
}

_ANOTHER_USER = f"this Playhead shows its runs only to the user who started it. {HOW_TO_SHARE}"
_NO_TOKEN = "this needs a login, or the header `authorization: Bearer TOKEN` with the value of PLAYHEAD_TOKEN."


class _Sender(enum.Enum):
    """Which page sent a request, as far as its headers tell."""

    OWN_PAGE = enum.auto()
    OTHER_SITE = enum.auto()
    UNKNOWN = enum.auto()  # such as a program


class AuthMiddleware:
    """Refuses the requests that may not reach the app, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, access: Access, tokens: TokenChecker, logouts: Logouts) -> None:
        self._app = app
        self._access = access
        self._tokens = tokens
        self._logouts = logouts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(MutableHeaders(scope=message), scope["path"])
            await send(message)

        refusal = await self._check(Request(scope))
        handler = refusal or self._app
        await handler(scope, receive, send_with_headers)

    def _add_headers(self, headers: MutableHeaders, path: str) -> None:
        headers.update(_SECURITY_HEADERS)
        is_private = self._access.token and not path.startswith("/static/")
        headers.setdefault("cache-control", "no-store" if is_private else "no-cache")

    async def _check(self, request: Request) -> Response | None:
        """Return the response that refuses a request, or None if it may pass."""
        if problem := self._access.host_problem(request.headers.get("host")):
            return error_response(403, problem)
        sender = self._identify_sender(request.headers)
        if sender is _Sender.OTHER_SITE and not _is_followed_link(request):
            return error_response(403, CROSS_SITE_MESSAGE)

        path = request.scope["path"]
        if _is_public(path):
            return None
        set_caller(request, OWNER)
        if self._access.token:
            return await self._check_token_or_login(request, self._access.token, sender)
        # Prometheus runs as another OS user, and the metrics hold no prompts.
        if self._access.is_open or path == "/metrics":
            return None
        if await request.scope[PEER].is_owner():
            return None
        return error_response(403, _ANOTHER_USER)

    async def _check_token_or_login(self, request: Request, token: str, sender: _Sender) -> Response | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() == "bearer" and await self._tokens.accepts(given.encode("latin-1"), request.scope):
                return None
        except TooManyGuessesError:
            return error_response(429, TOO_MANY_GUESSES)

        login_id = _read_login_id(request, token)
        if login_id and not await run_in_threadpool(self._logouts.has, login_id):
            # A browser attaches the cookie by itself, so the cookie does not show that the user wanted a change.
            if _is_read_only(request) or sender is _Sender.OWN_PAGE:
                return None
            return error_response(403, CROSS_SITE_MESSAGE)

        if is_for_programs(request.scope["path"]):
            response = error_response(401, _NO_TOKEN)
            response.headers["www-authenticate"] = "Bearer"
            return response
        return render_login(401, destination=_path_and_query(request))

    def _identify_sender(self, headers: Headers) -> _Sender:
        # No page can set this header, but browsers send it only to https and loopback addresses.
        fetch_site = headers.get("sec-fetch-site")
        if fetch_site in ("same-origin", "none"):
            return _Sender.OWN_PAGE
        if fetch_site:
            return _Sender.OTHER_SITE

        if "origin" not in headers:
            return _Sender.UNKNOWN
        origin = origin_host(headers["origin"])
        own_hosts = (_first_value(headers, "host"), _first_value(headers, "x-forwarded-host"))
        if origin and (origin in own_hosts or host_name(origin) in self._access.hosts):
            return _Sender.OWN_PAGE
        return _Sender.OTHER_SITE


def _is_public(path: str) -> bool:
    """Return whether a path needs no login. The store's routes need their own secret instead."""
    return path in ("/healthz", "/login") or path.startswith(("/static/", ROUTES))


def _is_read_only(request: Request) -> bool:
    return request.method in ("GET", "HEAD")


def _is_followed_link(request: Request) -> bool:
    is_navigation = request.headers.get("sec-fetch-mode", "navigate") == "navigate"
    return _is_read_only(request) and is_navigation and "origin" not in request.headers


def _first_value(headers: Headers, name: str) -> str:
    return headers.get(name, "").partition(",")[0].strip().lower()


def _path_and_query(request: Request) -> str:
    target: bytes = request.scope["raw_path"]
    if query := request.scope["query_string"]:
        target += b"?" + query
    return target.decode("latin-1")


def has_store_secret(request: Request, secret: str) -> bool:
    """Return whether a request comes from one of Playhead's commands, which read the secret from the home."""
    return secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode())


def _read_login_id(request: Request, token: str) -> str | None:
    return read_login_id(request.cookies.get(SESSION_COOKIE, ""), token, now())


def build_login_router(access: Access, tokens: TokenChecker, logouts: Logouts) -> APIRouter:
    """Build the routes for logging in and out."""
    router = APIRouter(include_in_schema=False)

    @router.get("/login")
    async def login_page() -> Response:
        if access.token:
            return render_login(200, destination="/")
        return RedirectResponse("/", 303)

    @router.post("/login")
    async def log_in(request: Request, form: FormFields) -> Response:
        destination = form.get("next", "")
        if not _SAFE_DESTINATION.fullmatch(destination):
            destination = "/"
        try:
            is_correct = await tokens.accepts(form.get("token", "").encode(), request.scope)
        except TooManyGuessesError:
            return render_login(429, destination, "Too many wrong tokens. Wait a few seconds, and try again.")
        if not is_correct:
            log.warning("a login from %s had a wrong token", request.client.host if request.client else "somewhere")
            return render_login(401, destination, "That is not this server's token.")

        response = RedirectResponse(destination, 303)
        if access.token:
            response.set_cookie(
                SESSION_COOKIE,
                new_login(access.token, now()),
                max_age=int(LOGIN_LIFETIME.total_seconds()),
                secure=request.headers.get("origin", "").startswith("https:"),
                httponly=True,
                samesite="lax",
            )
        return response

    @router.post("/logout")
    def log_out(request: Request) -> Response:
        if access.token and (login_id := _read_login_id(request, access.token)):
            logouts.add(login_id)
        response = RedirectResponse("/login", 303)
        response.delete_cookie(SESSION_COOKIE)
        return response

    return router
