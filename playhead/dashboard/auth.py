"""Stands before every route of the dashboard: the Host, the Origin, and then the token, a login or the OS user.

A login, as a cookie that the token signs. Every instance with that token takes it, and a new token ends them all.
"""

import hmac
import re
import secrets
from datetime import datetime, timedelta

from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.dashboard.routing import PRIVATE, as_error
from playhead.dashboard.templating import Templates
from playhead.proxy.access import (
    FOREIGN,
    SHARE_IT,
    TOO_MANY_GUESSES,
    Access,
    TokenChecker,
    TooManyGuessesError,
    name_in,
    place_of,
)
from playhead.proxy.asgi import PEER
from playhead.schemas.exchange import now
from playhead.store.owner import ROUTES

COOKIE = "playhead_session"
LIFETIME = timedelta(days=7)


def new_session(token: str, now: datetime) -> str:
    claim = f"{int((now + LIFETIME).timestamp())}.{secrets.token_hex(8)}"
    return f"{claim}.{_signature(token, claim)}"


def is_valid(session: str, token: str, now: datetime) -> bool:
    if not (found := re.fullmatch(r"(([0-9]{1,12})\.[0-9a-f]{16})\.([0-9a-f]{64})", session)):
        return False
    return hmac.compare_digest(found[3], _signature(token, found[1])) and now.timestamp() < int(found[2])


def _signature(token: str, claim: str) -> str:
    return hmac.new(token.encode(), f"session {claim}".encode(), "sha256").hexdigest()


FOR_PROGRAMS = ("/api/", PRIVATE, ROUTES, "/healthz", "/metrics")

# Recorded text is untrusted. Should any ever reach a page as markup, it could still run and load nothing.
_SAFETY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
}
_ANOTHER_USER = f"this Playhead shows its runs only to the user who started it. {SHARE_IT}"
_NO_TOKEN = "this needs a login, or the header `authorization: Bearer TOKEN` with the value of PLAYHEAD_TOKEN."


class Guard:
    def __init__(self, app: ASGIApp, access: Access, tokens: TokenChecker, templates: Templates) -> None:
        self._app = app
        self._access = access
        self._tokens = tokens
        self._templates = templates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(_SAFETY_HEADERS)
                is_private = self._access.token and not scope["path"].startswith("/static/")
                headers.setdefault("cache-control", "no-store" if is_private else "no-cache")
            await send(message)

        refusal = await self._refusal(Request(scope))
        await (refusal or self._app)(scope, receive, send_safely)

    async def _refusal(self, request: Request) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        if why := self._access.host_problem(headers.get("host")):
            return _error(403, why)
        writes, is_own = request.method not in ("GET", "HEAD"), self._is_own(headers)
        is_a_link = not writes and "origin" not in headers and headers.get("sec-fetch-mode", "navigate") == "navigate"
        if is_own is False and not is_a_link:
            return _error(403, FOREIGN)
        if path in ("/healthz", "/login") or path.startswith(("/static/", ROUTES)):
            return None
        if token := self._access.token:
            return await self._refusal_without_token(request, token, may_use_cookie=bool(is_own) or not writes)
        if self._access.is_open or path == "/metrics":  # Prometheus runs as a user of its own, and gets no prompt
            return None
        return None if await request.scope[PEER].is_owner() else _error(403, _ANOTHER_USER)

    async def _refusal_without_token(self, request: Request, token: str, may_use_cookie: bool) -> Response | None:
        """None if the request has the token, or a login."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() == "bearer" and await self._tokens.accepts(given.encode("latin-1"), request.scope):
                return None
        except TooManyGuessesError:
            return _error(429, TOO_MANY_GUESSES)
        if is_valid(request.cookies.get(COOKIE, ""), token, now()):
            return None if may_use_cookie else _error(403, FOREIGN)  # a browser sends a cookie unasked
        if request.scope["path"].startswith(FOR_PROGRAMS):
            return _error(401, _NO_TOKEN)
        destination = request.scope["raw_path"].decode("latin-1")
        if query := request.scope["query_string"].decode("latin-1"):
            destination += f"?{query}"
        return self._templates.login(401, destination)

    def _is_own(self, headers: Headers) -> bool | None:
        """Whether one of the dashboard's pages sent it. None if nothing says who did, as with a program."""
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if site:  # a browser sends this only to https and loopback, and no page can set it
            return site in ("same-origin", "none")
        if origin is None:
            return None
        hosts = (headers.get(name, "").partition(",")[0].strip().lower() for name in ("host", "x-forwarded-host"))
        return bool(place := place_of(origin)) and (place in hosts or name_in(place) in self._access.hosts)


def _error(status: int, message: str) -> Response:
    response = as_error(status, message)
    response.headers.update({"www-authenticate": "Bearer"} if status == 401 else {})
    return response
