"""The innermost transport: sends a call to the real upstream with aiohttp.

Everything in aiohttp that would alter a call is turned off: decompression, cookies, redirects, default headers and
retries. That takes two private attributes, which `tests/proxy/test_private_apis.py` checks.
"""

import base64
import functools
import os
import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import aiohttp
from msgspec.structs import replace
from yarl import URL

from playhead.proxy import http_client
from playhead.proxy.access import read_token
from playhead.proxy.addressing import join_url
from playhead.proxy.admission import LocalServer
from playhead.proxy.asgi import NO_RETRY, RawHeaders, json_headers
from playhead.proxy.aws import SigningError
from playhead.proxy.keys import has_playhead_key
from playhead.proxy.transports.base import (
    BufferedResponse,
    PreparedCall,
    ResponseStream,
    TruncatedError,
    UnreachableError,
    UpstreamRequest,
)
from playhead.proxy.transports.signing import BedrockSigner, ProxyAudience
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import get_header
from playhead.schemas.keys import KEY_PREFIX
from playhead.schemas.settings import BEDROCK_IN_ANY_REGION
from playhead.wire.providers.registry import detect_api, get_provider

_CONNECT_SECONDS = 30
_MAX_HEADER_BYTES = 2**16
_KEY_ADVICE = "If that is your team's Playhead, set PLAYHEAD_URL to its address. If not, send the provider's own key."


class UpstreamResponse:
    """An aiohttp response as a `ResponseStream`."""

    def __init__(self, response: aiohttp.ClientResponse, usage_added: bool) -> None:
        self.status = response.status
        self.headers: RawHeaders = response.raw_headers
        self.usage_added = usage_added
        self.step: str | None = None
        self._response = response

    async def read(self) -> tuple[bytes, bool]:
        content = self._response.content
        try:
            return await content.readany(), content.at_eof()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp raises at once, although it still holds bytes from before the break. The client must get those.
            buffered = content._read_nowait(-1)
            if buffered:
                return buffered, False
            raise TruncatedError(f"the upstream broke off in mid-response ({type(error).__name__})") from None

    def close(self) -> None:
        self._response.release()  # This keeps the connection for reuse only if the response was read to its end.


class UpstreamTransport:
    """Sends calls over the network. `local_server` is the `serve` of the same home, if one is running.

    `environment` and `callers` decide which AWS credentials sign a call to Bedrock, and for whom.
    """

    def __init__(
        self,
        local_server: LocalServer | None = None,
        environment: Mapping[str, str] | None = None,
        callers: ProxyAudience = ProxyAudience.COMMAND,
    ) -> None:
        if environment is None:
            environment = dict(os.environ)
        self._signer = BedrockSigner(environment, callers)
        self._local_server = local_server
        self._session: aiohttp.ClientSession | None = None
        # aiohttp's own `trust_env` would look the proxy up in a thread, on every call.
        # The variables are read now, since under pytest a test in this process may change them.
        proxies = urllib.request.getproxies_environment()
        self._find_http_proxy = functools.cache(functools.partial(http_client.find_http_proxy, proxies))
        self._team_server_url = os.environ.get("PLAYHEAD_URL", "").strip()
        self._team_token = read_token(os.environ)

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        """Put the region that a call to Bedrock will go to on its record."""
        if call.exchange.url != BEDROCK_IN_ANY_REGION:
            return call
        try:
            url = await self._signer.find_url(call)
        except SigningError:
            return call  # `send` reports it, unless a route takes the call elsewhere.
        return replace(call, exchange=replace(call.exchange, url=url))

    async def send(self, call: PreparedCall) -> ResponseStream:
        try:
            outgoing = await self._signer.finish(call)
        except SigningError as error:
            return _refuse(call, 403, "not_signed", f"{error}.")
        request = outgoing.request
        if has_playhead_key(request) and not self._takes_playhead_keys(call):
            problem = f"the request has a Playhead key, which is never forwarded to the upstream '{outgoing.upstream}'."
            return _refuse(call, 400, "no_upstream_key", f"{problem} {_KEY_ADVICE}")
        proxy = self._find_http_proxy(outgoing.url)
        if http_client.is_socks_proxy(proxy):
            raise UnreachableError(http_client.SOCKS_PROXY)
        try:
            self._session = self._session or _open_session()
            response = await self._session.request(
                request.method,
                URL(join_url(outgoing.url, request.path), encoded=True),
                headers=self._headers_for(outgoing),
                data=request.body or None,
                allow_redirects=False,
                proxy=proxy,
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise UnreachableError(_describe_error(error)) from None
        return UpstreamResponse(response, outgoing.usage_added)

    async def close(self) -> None:
        self._signer.close()
        if self._session:
            await self._session.close()

    def _headers_for(self, outgoing: UpstreamRequest) -> list[tuple[str, str]]:
        headers = [pair for pair in outgoing.request.headers if not pair[0].startswith(own_headers.PREFIX)]
        return [*headers, *_basic_auth_header(outgoing), *self._headers_for_another_playhead(outgoing)]

    def _headers_for_another_playhead(self, outgoing: UpstreamRequest) -> list[tuple[str, str]]:
        """Return the extra headers for a call whose upstream is this home's `serve`, or the team's server."""
        headers = []
        if self._local_server:
            headers = self._local_server.headers_for(outgoing.url)
        is_team_server = self._is_team_server(outgoing.url)
        if not headers and not is_team_server:
            return []

        if get_header(outgoing.request.headers, own_headers.GUEST):
            headers.append((own_headers.GUEST, "1"))
        elif is_team_server and self._team_token:
            headers.append((own_headers.TOKEN, self._team_token))
        return headers

    def _takes_playhead_keys(self, call: PreparedCall) -> bool:
        """Whether the upstream is known to be another Playhead."""
        outgoing = call.outgoing
        if call.settings.is_passed_to_replay or call.settings.keys.get(outgoing.upstream, "").startswith(KEY_PREFIX):
            return True
        if self._local_server and self._local_server.headers_for(outgoing.url):
            return True
        return self._is_team_server(outgoing.url)

    def _is_team_server(self, url: str) -> bool:
        if not self._team_server_url:
            return False
        upstream = urlsplit(url)
        server = urlsplit(self._team_server_url)
        return (upstream.scheme, upstream.netloc) == (server.scheme, server.netloc)


def _refuse(call: PreparedCall, status: int, code: str, reason: str) -> BufferedResponse:
    """Answer in the upstream's place. Unlike an exception, a response lets a route go on to its next candidate."""
    body = get_provider(detect_api(call.request)).error_body(status, code, f"nothing was sent: {reason}")
    return BufferedResponse(status, [*json_headers(body), NO_RETRY], body)


def _open_session() -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=http_client.create_ssl_context()),
        # The client decides how long a response may take: when it leaves, the call ends.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )
    # aiohttp would send a GET, PUT or DELETE again when its connection drops. It has no public switch for that.
    session._retry_connection = False
    return session


def _basic_auth_header(outgoing: UpstreamRequest) -> list[tuple[str, str]]:
    """Turn the user and password in the upstream's URL into a header, unless the caller has sent `Authorization`."""
    if "@" not in outgoing.url or get_header(outgoing.request.headers, "authorization"):
        return []
    parts = urlsplit(outgoing.url)
    if parts.username is None:
        return []
    userinfo = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return [("authorization", f"Basic {base64.b64encode(userinfo.encode()).decode()}")]


def _describe_error(error: Exception) -> str:
    """Say why a request failed. The error's own text is not used, since it may quote a key or a proxy's password."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return http_client.UNTRUSTED_CERTIFICATE
        case aiohttp.ClientSSLError():
            return http_client.TLS_FAILED
        case aiohttp.ClientConnectorDNSError():
            return f"the name {error.host} could not be resolved"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return http_client.PROXY_REFUSED
        case TimeoutError():
            return f"no connection within {_CONNECT_SECONDS} s"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without a response"
        case OSError() if error.errno:
            return os.strerror(error.errno).lower()
        case aiohttp.ClientResponseError():
            return "its response was not HTTP"
    return type(error).__name__
