"""Refuses the requests of strangers and of other sites, and logs people in and out.

Every request passes these checks, in this order:

1. Its `Host` must be one of this server's names. This prevents DNS rebinding.
2. It must not come from a page of another origin, as told by `Sec-Fetch-Site` or `Origin`, unless the user followed a
   link. This prevents cross-site request forgery.
3. `Authenticator` must find out who sent it. A request that changes something and has only a cookie, Playhead's or the
   reverse proxy's, must also have `Sec-Fetch-Site` or `Origin`.

The route then checks the caller's role, in `permissions.py`.

A login is an `HttpOnly`, `SameSite=Lax` cookie that is signed with the token, and is `Secure` over https. It lasts
seven days on every instance that has the same token. Logging out ends that login for every copy of its cookie,
revoking a key ends its logins, and a new token ends all logins.
"""

import enum
import importlib.metadata
import logging
import re
import secrets

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.dashboard.identity import PROJECT_COOKIE, SESSION_COOKIE, Authenticator
from playhead.dashboard.logins import LOGIN_LIFETIME, new_login
from playhead.dashboard.permissions import PermissionCheck, find_identity, set_identity
from playhead.dashboard.routing import FormFields, error_response, is_for_programs
from playhead.dashboard.templating import render_login, render_refusal
from playhead.proxy.access import (
    CROSS_SITE_MESSAGE,
    TooManyGuessesError,
    host_name,
    origin_host,
)
from playhead.schemas.callers import Permission
from playhead.schemas.exchange import now
from playhead.schemas.keys import KEY_PREFIX
from playhead.store.owner import ROUTES, SECRET_HEADER

log = logging.getLogger(__name__)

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

_NO_TOKEN = "this needs a login, or the header `authorization: Bearer TOKEN` with a key or the value of PLAYHEAD_TOKEN."


class _Sender(enum.Enum):
    """Which page sent a request, as far as its headers tell."""

    OWN_PAGE = enum.auto()
    OTHER_SITE = enum.auto()
    UNKNOWN = enum.auto()  # such as a program


class AuthMiddleware:
    """Refuses the requests that may not reach the app, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self.app = app
        self._authenticator = authenticator
        self._access = authenticator.access
        self._version = importlib.metadata.version("playhead")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(MutableHeaders(scope=message), scope["path"])
            await send(message)

        refusal = await self._check(Request(scope))
        handler = refusal or self.app
        await handler(scope, receive, send_with_headers)

    def _add_headers(self, headers: MutableHeaders, path: str) -> None:
        headers.update(_SECURITY_HEADERS)
        is_private = self._access.token and not path.startswith("/static/")
        headers.setdefault("cache-control", "no-store" if is_private else "no-cache")
        if path.startswith("/api/commands"):  # The command line sends its token only to a server that has this header.
            headers["x-playhead-version"] = self._version

    async def _check(self, request: Request) -> Response | None:
        """Return the response that refuses a request, or None if it may pass."""
        if problem := self._access.host_problem(request.headers.get("host")):
            return error_response(403, problem)
        sender = self._identify_sender(request.headers)
        if sender is _Sender.OTHER_SITE and not _is_followed_link(request):
            return error_response(403, CROSS_SITE_MESSAGE)

        if is_public(request.scope["path"]):
            return None
        try:
            identity = await self._authenticator.identify(request)
        except HTTPException as error:
            return _refuse(request, error.status_code, error.detail)
        if identity is None:
            return _refuse(request, 401, _NO_TOKEN)

        # A browser attaches a cookie by itself, so the cookie does not show that the user wanted a change.
        if identity.is_from_cookie and not _is_read_only(request) and sender is not _Sender.OWN_PAGE:
            return error_response(403, CROSS_SITE_MESSAGE)
        set_identity(request, identity)
        return None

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


def _refuse(request: Request, status: int, message: str) -> Response:
    """Return an error for a program, or for a person a page that reveals nothing about the server."""
    if is_for_programs(request.scope["path"]):
        response = error_response(status, message)
        if status == 401:
            response.headers["www-authenticate"] = "Bearer"
        return response
    if status == 401:
        return render_login(401, destination=_path_and_query(request))
    return render_refusal(status, message)


def is_public(path: str) -> bool:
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


def build_login_router(authenticator: Authenticator) -> APIRouter:
    """Build the routes for logging in and out, and for switching between projects."""
    router = APIRouter(include_in_schema=False)
    token = authenticator.access.token
    may_read = [Depends(PermissionCheck(Permission.READ))]

    @router.get("/login")
    async def login_page() -> Response:
        if token:
            return render_login(200, destination="/")
        return RedirectResponse("/", 303)

    @router.post("/login")
    async def log_in(request: Request, form: FormFields) -> Response:
        destination = form.get("next", "")
        if not _SAFE_DESTINATION.fullmatch(destination):
            destination = "/"
        try:
            key_id = await _check_secret(authenticator, request, form.get("token", "").strip())
        except HTTPException as error:
            return render_login(error.status_code, destination, error.detail)

        response = RedirectResponse(destination, 303)
        if token:
            _set_cookie(request, response, SESSION_COOKIE, new_login(token, now(), key_id))
        return response

    @router.post("/logout", dependencies=may_read)
    def log_out(request: Request) -> Response:
        if login := authenticator.read_login(request):
            authenticator.logouts.add(login.id)
        response = RedirectResponse("/login", 303)
        response.delete_cookie(SESSION_COOKIE)
        return response

    @router.post("/project", dependencies=may_read)
    async def switch_project(request: Request, form: FormFields) -> Response:
        identity = find_identity(request)
        project = form.get("project") or None
        if not identity or all(choice.project != project for choice in identity.choices):
            raise HTTPException(403, "none of your groups has a role in that project. Choose one from the menu.")
        response = RedirectResponse("/", 303)
        _set_cookie(request, response, PROJECT_COOKIE, project or "")
        return response

    return router


async def _check_secret(authenticator: Authenticator, request: Request, secret: str) -> str | None:
    """Check what was typed into the login form. Returns the key's id, or None for the token."""
    if secret.startswith(KEY_PREFIX):
        key = authenticator.find_key(secret)
        if key is None:
            raise HTTPException(401, "That key is unknown, or has been revoked. Ask an admin for a new one.")
        if not key.caller.may(Permission.READ):
            raise HTTPException(403, "That key can only send calls. Log in with a key whose role is view or admin.")
        return key.id

    try:
        is_correct = await authenticator.tokens.accepts(secret.encode(), request.scope)
    except TooManyGuessesError:
        raise HTTPException(429, "Too many wrong tokens. Wait a few seconds, and try again.") from None
    if not is_correct:
        log.warning("a login from %s had a wrong token", request.client.host if request.client else "somewhere")
        raise HTTPException(401, "That is not this server's token, or one of its keys.")
    return None


def _set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    response.set_cookie(
        name,
        value,
        max_age=int(LOGIN_LIFETIME.total_seconds()),
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",
    )
