"""Decides from a request's head whether the proxy accepts it."""

import contextlib
import logging
import re
import secrets
from collections.abc import Iterator
from typing import Self
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.formats.files import temporary_private_file
from playhead.journal import credentials
from playhead.proxy import asgi
from playhead.proxy.access import (
    CROSS_SITE_MESSAGE,
    HOW_TO_SHARE,
    TOO_MANY_GUESSES,
    Access,
    TokenChecker,
    TooManyGuessesError,
    is_loopback,
    origin_host,
)
from playhead.proxy.addressing import OWN_PATH_SEGMENT, BadTargetError, RequestTarget, parse_target
from playhead.proxy.keys import UNKNOWN_KEY, KeyRing, find_key_in_api_key
from playhead.proxy.server import HEAD_LIMIT_MESSAGE, MAX_HEAD_BYTES
from playhead.proxy.settings import Settings
from playhead.schemas import headers as own_headers
from playhead.schemas.callers import Permission
from playhead.schemas.exchange import Request
from playhead.schemas.keys import KEY_PREFIX, Key
from playhead.schemas.projects import DEFAULT_PROJECT
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)

HEALTH = f"/{OWN_PATH_SEGMENT}/healthz"
"""The path for a load balancer's health check, which needs no token."""

_TRACES = "/v1/traces"
_TRACES_PATH = re.compile(rb"(?:/r/[^/]*)?/v1/traces")
_RECORDED_HEADER = "x-playhead-recorded"
NO_WEBSOCKET = "websocket_not_supported"
"""The error code for a WebSocket upgrade."""

_TOKEN_HEADER = own_headers.TOKEN.encode()
_OWN_HEADER_PREFIX = own_headers.PREFIX.encode()
_GUEST_HEADER = (own_headers.GUEST.encode(), b"1")


class RefusedError(Exception):
    """The request is neither relayed nor recorded."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status = status
        self.code = code
        self.message = message


class LocalServer(msgspec.Struct, frozen=True):
    """The `serve` that is running on a home, as it describes itself in the home's `proxy.json`.

    In a shell that has exported the base URLs of `serve`, the proxy of `playhead run` has `serve` as its upstream. It
    then sends `secret` with each call, and `serve` relays the call without recording it a second time.
    """

    port: int
    secret: str

    @classmethod
    def find(cls, home: Home) -> Self | None:
        try:
            return msgspec.json.decode(home.proxy_file.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return None

    @classmethod
    @contextlib.contextmanager
    def announce(cls, home: Home, port: int) -> Iterator[Self]:
        """Keep `proxy.json` in the home for as long as the context lasts."""
        server = cls(port, secrets.token_urlsafe(16))
        with temporary_private_file(home.proxy_file, msgspec.json.encode(server)):
            yield server

    def headers_for(self, url: str) -> list[tuple[str, str]]:
        """Return the header that marks a call as recorded, if `url` is this server's."""
        parts = urlsplit(url)
        if parts.port == self.port and is_loopback(parts.netloc):
            return [(_RECORDED_HEADER, self.secret)]
        return []


class Admission:
    """Checks who is calling and what for, before the body is read.

    Only `serve` has `keys`. The proxy of `playhead run` checks none, since they are meant for the server behind it.
    """

    def __init__(self, access: Access, local_server: LocalServer | None, keys: KeyRing | None = None) -> None:
        self._access = access
        self._keys = keys
        self._tokens = TokenChecker(access)
        self._recorded_header = None
        if local_server:
            self._recorded_header = (_RECORDED_HEADER.encode(), local_server.secret.encode())

    async def admit(self, scope: asgi.Scope, config: Config) -> RequestTarget:
        """Return what the request is for. Raises `RefusedError`."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host = _header_text(headers, b"host")
        host_problem = self._access.host_problem(host)
        if host_problem:
            raise RefusedError(403, "forbidden", host_problem)
        if _is_from_another_site(headers):
            raise RefusedError(403, "forbidden", CROSS_SITE_MESSAGE)
        api_key = find_key_in_api_key(headers, scope["query_string"])
        key = await self._identify(scope, headers.get(_TOKEN_HEADER), api_key)
        _check_capacity(scope, config)
        if b"websocket" in headers.get(b"upgrade", b"").lower():
            raise RefusedError(426, NO_WEBSOCKET, "WebSockets are not relayed. Use HTTP.")

        target = _parse_target(scope, headers, key)
        _check_role(target)
        if self._keys and api_key:
            target = replace(target, has_secret_as_api_key=True)
        if target.upstream == OWN_PATH_SEGMENT:
            return target
        if target.upstream not in config.upstreams:
            urls = ", ".join(f"http://{host}/{name}" for name in config.upstreams)
            advice = f"The base URLs are {urls}. Add another under [upstreams], or with --upstream NAME=URL."
            raise RefusedError(404, "unknown_upstream", f"no upstream is named '{target.upstream[:40]}'. {advice}")
        if int(headers.get(b"content-length", 0)) > config.proxy.max_body_bytes:
            raise _too_large(config)
        return target

    def is_recorded_elsewhere(self, scope: asgi.Scope) -> bool:
        """Whether another proxy of the same home has recorded the call. See `LocalServer`."""
        return self._recorded_header in scope["headers"]

    async def is_guest(self, scope: asgi.Scope, target: RequestTarget) -> bool:
        """Whether another OS user made the call without a key, either here or at another proxy on the way."""
        if target.key:
            return False
        if _GUEST_HEADER in scope["headers"]:
            return True
        return self._access.is_for_owner and not await scope[asgi.PEER].is_owner()

    async def _identify(self, scope: asgi.Scope, token: bytes | None, api_key: str | None) -> Key | None:
        """Return the caller's key, or None for a caller who may go on without one. Raises `RefusedError`.

        `token` is the value of Playhead's own header, and `api_key` a Playhead key in the SDK's API key setting. The
        header comes first, but a server without a token has no use for it unless it holds a key.
        """
        in_header = (token or b"").decode("latin-1").strip()
        if self._keys and in_header.startswith(KEY_PREFIX):
            return _check_key(self._keys, in_header)
        offers_token = self._access.token and in_header
        if self._keys and api_key and not offers_token:
            return _check_key(self._keys, api_key)
        if self._access.token:
            await self._check_token(scope, token)
        return None

    async def _check_token(self, scope: asgi.Scope, token: bytes | None) -> None:
        if self.is_recorded_elsewhere(scope):  # Whoever can read the home needs no token.
            return
        try:
            if await self._tokens.accepts(token or b"", scope):
                return
        except TooManyGuessesError:
            raise RefusedError(429, "too_many_guesses", TOO_MANY_GUESSES) from None
        problem = "is missing" if token is None else "is not this server's token"
        advice = (
            "Send a Playhead key or the value of PLAYHEAD_TOKEN in it, as with the SDK's default_headers. "
            "A Playhead key can also be the SDK's API key."
        )
        raise RefusedError(401, "unauthorized", f"the header {own_headers.TOKEN} {problem}. {advice}")


def _check_key(keys: KeyRing, secret: str) -> Key:
    """Return the key with this secret. Raises `RefusedError`."""
    key = keys.find(secret)
    if key is None:
        keys.refresh()  # The key may be only a moment old.
        key = keys.find(secret)
    if key is None:
        raise RefusedError(401, "unauthorized", UNKNOWN_KEY)
    return key


def _check_role(target: RequestTarget) -> None:
    """Refuse a key that may not use this path. Every path but that for scores takes a key that may send."""
    caller = target.caller
    permission = Permission.SEND
    if (target.upstream, target.path) == (OWN_PATH_SEGMENT, "/scores"):
        permission = Permission.SCORE
    if not caller.may(permission):
        problem = f"the key '{caller.name}' has the role {caller.role}, so it may not {permission.value}."
        raise RefusedError(403, "forbidden", f"{problem} Use a key with the role send.")


def is_for_spans(scope: asgi.Scope) -> bool:
    """Whether a request is for OTLP's path, with or without a run's label before it."""
    return scope["path"].endswith(_TRACES) and bool(_TRACES_PATH.fullmatch(scope["raw_path"]))


def check_guest(settings: Settings, upstream: str, request: Request) -> None:
    """Refuse another OS user's call if it would be sent with this proxy's own credentials."""
    needs_our_key = upstream in settings.keys and not credentials.find_api_key(request)
    if needs_our_key or upstream in settings.upstreams_with_url_credentials:
        message = f"this proxy belongs to another user, and its key for '{upstream}' is only for that user."
        raise RefusedError(403, "forbidden", f"{message} {HOW_TO_SHARE}")


def check_upstream_has_key(settings: Settings, upstream: str) -> None:
    """Refuse a call whose API key is Playhead's own, unless this proxy has a key to send in its place."""
    if upstream in settings.keys:
        return
    remedy = f"Set api_key_env under [upstreams.{upstream}] on the server."
    if upstream in settings.keyless:
        remedy = f"Start the server with {settings.config.upstreams[upstream].api_key_env} set."
    raise RefusedError(
        400,
        "no_upstream_key",
        f"nothing was sent: a Playhead key is never forwarded, and this server has no key for '{upstream}'. {remedy} "
        f"Or give the SDK the provider's key, and send the Playhead key in the header {own_headers.TOKEN}.",
    )


async def read_limited_body(receive: asgi.Receive, config: Config) -> bytes | None:
    """Return the request's body, or None if the client left. Raises `RefusedError` past `max_body_mb`."""
    try:
        return await asgi.read_body(receive, config.proxy.max_body_bytes)
    except asgi.TooLargeError:
        raise _too_large(config) from None


def _is_from_another_site(headers: dict[bytes, bytes]) -> bool:
    """Whether a web page made the request. A page on loopback is allowed: it is a developer's own."""
    origin = _header_text(headers, b"origin")
    if origin is None:  # A browser sends no Origin for an <img>.
        return headers.get(b"sec-fetch-site") == b"cross-site"
    return not is_loopback(origin_host(origin))


def _check_capacity(scope: asgi.Scope, config: Config) -> None:
    max_connections = config.proxy.max_connections
    if scope.get(asgi.OPEN_CONNECTIONS, 0) > max_connections:
        message = f"the proxy has its {max_connections:,} connections open."
        advice = "Try again, or raise max_connections under [proxy] in playhead.toml."
        raise RefusedError(503, "too_many_connections", f"{message} {advice}")
    header_bytes = sum([len(name) + len(value) for name, value in scope["headers"]])
    if len(scope["raw_path"]) + header_bytes > MAX_HEAD_BYTES:
        raise RefusedError(431, "headers_too_large", HEAD_LIMIT_MESSAGE)


def _parse_target(scope: asgi.Scope, headers: dict[bytes, bytes], key: Key | None) -> RequestTarget:
    label_headers = [pair for pair in headers.items() if pair[0].startswith(_OWN_HEADER_PREFIX)]
    path = asgi.decode_text(scope["raw_path"])
    if is_for_spans(scope):  # OTLP fixes this path, and from here on it is like the proxy's other routes.
        path = f"{path.removesuffix(_TRACES)}/{OWN_PATH_SEGMENT}/traces"
    query = asgi.decode_text(scope["query_string"])
    project = key.project if key else DEFAULT_PROJECT
    try:
        target = parse_target(path, query, asgi.decode_headers(label_headers), project)
    except BadTargetError as error:
        raise RefusedError(400, "bad_request", str(error)) from None
    if key is None:
        return target
    return replace(target, key=key, labels=replace(target.labels, key=key.name))


def _header_text(headers: dict[bytes, bytes], name: bytes) -> str | None:
    if name not in headers:
        return None
    return headers[name].decode("latin-1")


def _too_large(config: Config) -> RefusedError:
    message = (
        f"the request is over the limit of {config.proxy.max_body_mb} MB. "
        "Raise max_body_mb under [proxy] in playhead.toml."
    )
    log.warning("refused a call: %s", message)
    return RefusedError(413, "request_too_large", message)
