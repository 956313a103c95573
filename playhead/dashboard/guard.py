"""Stands before every route of the dashboard: the Host, the Origin, and then the token or a login."""

from urllib.parse import quote

from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.dashboard import sessions
from playhead.dashboard.site import PRIVATE, as_error
from playhead.dashboard.templating import Templates
from playhead.proxy.guard import FOREIGN, Access, name_in, place_of
from playhead.schemas.exchange import now
from playhead.store.owner import ROUTES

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
_NO_TOKEN = "this needs a login, or the header `authorization: Bearer TOKEN` with the value of PLAYHEAD_TOKEN."


class Guard:
    def __init__(self, app: ASGIApp, access: Access, templates: Templates) -> None:
        self._app = app
        self._access = access
        self._templates = templates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(_SAFETY_HEADERS)
                is_private = self._access.token and not scope["path"].startswith("/static/")
                headers.setdefault("cache-control", "no-store" if is_private else "no-cache")
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_safely)

    def _refusal(self, request: Request) -> Response | None:
        headers, path, token = request.headers, request.scope["path"], self._access.token
        if why := self._access.host_problem(headers.get("host")):
            return _error(403, why)
        writes, is_own = request.method not in ("GET", "HEAD"), self._is_own(headers)
        is_a_link = not writes and "origin" not in headers and headers.get("sec-fetch-mode", "navigate") == "navigate"
        if is_own is False and not is_a_link:
            return _error(403, FOREIGN)
        if not token or path in ("/healthz", "/login") or path.startswith(("/static/", ROUTES)):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._access.takes(given.encode("latin-1")):
            return None
        if sessions.is_valid(request.cookies.get(sessions.COOKIE, ""), token, now()):
            return _error(403, FOREIGN) if writes and not is_own else None  # a browser sends a cookie unasked
        if path.startswith(FOR_PROGRAMS):
            return _error(401, _NO_TOKEN)
        query = request.scope["query_string"].decode("latin-1")
        return self._templates.login(401, quote(path, errors="replace") + f"?{query}" * bool(query))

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
