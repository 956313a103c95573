"""Decides from its head alone whether a request is taken, and what it is for."""

import logging

from playhead.journal import credentials
from playhead.proxy import asgi
from playhead.proxy.access import (
    FOREIGN,
    SHARE_IT,
    TOO_MANY_GUESSES,
    Access,
    TokenChecker,
    TooManyGuessesError,
    is_loopback,
    place_of,
)
from playhead.proxy.addressing import OWN_ROUTES, BadTargetError, RequestTarget, parse_target
from playhead.proxy.local_server import RECORDED_HEADER, LocalServer
from playhead.proxy.server import HEAD_LIMIT, LONGEST_HEAD
from playhead.proxy.settings import Settings
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Request
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)

HEALTH = f"/{OWN_ROUTES}/healthz"  # for a load balancer, which has no token
_TOKEN = own_headers.TOKEN.encode()
_GUEST = (own_headers.GUEST.encode(), b"1")


class RefusedError(Exception):
    """The call is neither relayed nor recorded."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message


class Admission:
    def __init__(self, access: Access, announced: LocalServer | None) -> None:
        self._access = access
        self._tokens = TokenChecker(access)
        self._mark = announced and (RECORDED_HEADER.encode(), announced.secret.encode())

    def is_recorded(self, scope: asgi.Scope) -> bool:
        """By a private proxy of the same home. Whoever can read that home needs no token."""
        return self._mark in scope["headers"]

    async def is_guest(self, scope: asgi.Scope) -> bool:
        """Whether another OS user made the call, here or at a private proxy on the way."""
        if _GUEST in scope["headers"]:
            return True
        return self._access.is_for_owner and not await scope[asgi.PEER].is_owner()

    async def _check_token(self, scope: asgi.Scope, given: bytes | None) -> None:
        try:
            if self.is_recorded(scope) or await self._tokens.accepts(given or b"", scope):
                return
        except TooManyGuessesError:
            raise RefusedError(429, "too_many_guesses", TOO_MANY_GUESSES) from None
        what = "is missing" if given is None else "is not this server's token"
        advice = "Send the value of PLAYHEAD_TOKEN in it, as with the SDK's default_headers."
        raise RefusedError(401, "unauthorized", f"the header {own_headers.TOKEN} {what}. {advice}")

    async def admit(self, scope: asgi.Scope, config: Config) -> RequestTarget:
        headers = dict(scope["headers"])
        host, origin = (headers[name].decode("latin-1") if name in headers else None for name in (b"host", b"origin"))
        if why := self._access.host_problem(host):
            raise RefusedError(403, "forbidden", why)
        # An <img> has no Origin. A page on loopback is a developer's own, with an SDK in the browser.
        if headers.get(b"sec-fetch-site") == b"cross-site" if origin is None else not is_loopback(place_of(origin)):
            raise RefusedError(403, "forbidden", FOREIGN)
        if self._access.token:
            await self._check_token(scope, headers.get(_TOKEN))
        if scope.get(asgi.CROWD, 0) > (most := config.proxy.max_connections):
            advice = "Try again, or raise max_connections under [proxy] in playhead.toml."
            raise RefusedError(503, "too_many_connections", f"the proxy has its {most:,} connections open. {advice}")
        if len(scope["raw_path"]) + sum([len(name) + len(value) for name, value in scope["headers"]]) > LONGEST_HEAD:
            raise RefusedError(431, "headers_too_large", HEAD_LIMIT)
        if b"websocket" in headers.get(b"upgrade", b"").lower():
            raise RefusedError(426, "websocket_not_supported", "WebSockets are not relayed. Use HTTP.")
        ours = asgi.decoded([pair for pair in headers.items() if pair[0].startswith(b"x-playhead-")])
        try:
            target = parse_target(asgi.text_of(scope["raw_path"]), asgi.text_of(scope["query_string"]), ours)
        except BadTargetError as error:
            raise RefusedError(400, "bad_request", str(error)) from None
        if target.upstream not in config.upstreams and target.upstream != OWN_ROUTES:
            urls = ", ".join(f"http://{host}/{name}" for name in config.upstreams)
            advice = f"The base URLs are {urls}. Add another with --upstream NAME=URL."
            raise RefusedError(404, "unknown_upstream", f"no upstream is named '{target.upstream[:40]}'. {advice}")
        if int(headers.get(b"content-length", 0)) > config.proxy.max_body_bytes and target.upstream != OWN_ROUTES:
            raise too_large(config)
        return target


def check_guest(settings: Settings, upstream: str, request: Request) -> None:
    """Refuses another OS user's call if only this proxy's own credentials could carry it."""
    needs_our_key = upstream in settings.keys and not credentials.key_in(request)
    if needs_our_key or upstream in settings.with_credentials_in_url:
        message = f"this proxy belongs to another user, and its key for '{upstream}' is only for that user. {SHARE_IT}"
        raise RefusedError(403, "forbidden", message)


def too_large(config: Config) -> RefusedError:
    message = (
        f"the request is over the limit of {config.proxy.max_body_mb} MB. "
        "Raise max_body_mb under [proxy] in playhead.toml."
    )
    log.warning("refused a call: %s", message)
    return RefusedError(413, "request_too_large", message)
