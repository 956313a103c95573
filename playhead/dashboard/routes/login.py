"""Logging in and out."""

import logging
import re

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from playhead.dashboard import auth as sessions
from playhead.dashboard.routes.parameters import Form
from playhead.dashboard.routing import RouteRegistry
from playhead.proxy.access import Access, TokenChecker, TooManyGuessesError
from playhead.schemas.exchange import now

log = logging.getLogger(__name__)

_OWN_PAGE = re.compile(r"/(?![/\\]|log(?:in|out)\b)[!-~]*")


def add_login(site: RouteRegistry, access: Access, tokens: TokenChecker) -> None:
    @site.router.get("/login", include_in_schema=False)
    async def page() -> Response:
        return site.templates.login(200, "/") if access.token else RedirectResponse("/", 303)

    @site.router.post("/login", include_in_schema=False)
    async def log_in(request: Request, form: Form) -> Response:
        destination = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else "/"
        try:
            is_right = await tokens.accepts(form.get("token", "").encode(), request.scope)
        except TooManyGuessesError:
            return site.templates.login(429, destination, "Too many wrong tokens. Wait a few seconds, and try again.")
        if not is_right:
            log.warning("a login from %s had a wrong token", request.client.host if request.client else "somewhere")
            return site.templates.login(401, destination, "That is not this server's token.")
        response = RedirectResponse(destination, 303)
        if access.token:
            session, seconds = sessions.new_session(access.token, now()), int(sessions.LIFETIME.total_seconds())
            is_secure = request.headers.get("origin", "").startswith("https:")
            response.set_cookie(sessions.COOKIE, session, seconds, secure=is_secure, httponly=True, samesite="lax")
        return response

    @site.router.post("/logout", include_in_schema=False)
    async def log_out() -> Response:
        response = RedirectResponse("/login", 303)
        response.delete_cookie(sessions.COOKIE)
        return response
