"""Decides from its head alone whether a request is taken, and what it is for."""

import logging

from playhead.proxy import asgi
from playhead.proxy.guard import FOREIGN, Access, is_loopback, place_of
from playhead.proxy.neighbour import RECORDED_HEADER, Neighbour
from playhead.proxy.protocol import HEAD_LIMIT, LONGEST_HEAD
from playhead.proxy.targets import OWN_ROUTES, BadTargetError, Target, parse_target
from playhead.schemas import own_headers
from playhead.schemas.config import Config

log = logging.getLogger(__name__)

HEALTH = f"/{OWN_ROUTES}/healthz"  # for a load balancer, which has no token
_TOKEN = own_headers.TOKEN.encode()


class RefusedError(Exception):
    """The call is neither relayed nor recorded."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message


class Admission:
    def __init__(self, access: Access, announced: Neighbour | None) -> None:
        self._access = access
        self._mark = announced and (RECORDED_HEADER.encode(), announced.secret.encode())

    def is_recorded(self, scope: asgi.Scope) -> bool:
        """By a private proxy of the same home. Whoever can read that home needs no token."""
        return self._mark in scope["headers"]

    def admit(self, scope: asgi.Scope, config: Config) -> Target:
        headers = dict(scope["headers"])
        host, origin = (headers[name].decode("latin-1") if name in headers else None for name in (b"host", b"origin"))
        if why := self._access.host_problem(host):
            raise RefusedError(403, "forbidden", why)
        # An <img> has no Origin. A page on loopback is a developer's own, with an SDK in the browser.
        if headers.get(b"sec-fetch-site") == b"cross-site" if origin is None else not is_loopback(place_of(origin)):
            raise RefusedError(403, "forbidden", FOREIGN)
        if not (self._access.takes(headers.get(_TOKEN, b"")) or self.is_recorded(scope)):
            what = "is not this server's token" if _TOKEN in headers else "is missing"
            advice = "Send the value of PLAYHEAD_TOKEN in it, as with the SDK's default_headers."
            raise RefusedError(401, "unauthorized", f"the header {own_headers.TOKEN} {what}. {advice}")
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


def too_large(config: Config) -> RefusedError:
    message = (
        f"the request is over the limit of {config.proxy.max_body_mb} MB. "
        "Raise max_body_mb under [proxy] in playhead.toml."
    )
    log.warning("refused a call: %s", message)
    return RefusedError(413, "request_too_large", message)
