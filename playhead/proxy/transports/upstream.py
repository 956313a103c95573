"""The real upstreams, through aiohttp with everything that would alter a call turned off."""

import base64
import os
import ssl
import urllib.request
from urllib.parse import unquote, urlsplit

import aiohttp
import certifi
from yarl import URL

from playhead.proxy.access import is_loopback, token_in
from playhead.proxy.addressing import upstream_url
from playhead.proxy.local_server import LocalServer
from playhead.proxy.transports.base import RawHeaders, TruncatedError, UnreachableError, UpstreamRequest
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Exchange, header

_CONNECT_SECONDS = 30
_LONGEST_HEADER = 2**16


class UpstreamResponse:
    def __init__(self, response: aiohttp.ClientResponse, usage_added: bool) -> None:
        self._response = response
        self.status = response.status
        self.headers: RawHeaders = response.raw_headers
        self.usage_added = usage_added
        self.step: str | None = None

    async def read(self) -> tuple[bytes, bool]:
        content = self._response.content
        try:
            return await content.readany(), content.at_eof()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp raises at once, ahead of the bytes that came before the break. The client is owed those.
            if arrived := content._read_nowait(-1):
                return arrived, False
            raise TruncatedError(f"the upstream broke off in mid-reply ({type(error).__name__})") from None

    def close(self) -> None:
        self._response.release()  # keeps the connection only if the reply was read to its end


class UpstreamTransport:
    is_replay = False

    def __init__(self, neighbour: LocalServer | None = None) -> None:
        self._neighbour = neighbour
        self._session: aiohttp.ClientSession | None = None
        self._proxies = urllib.request.getproxies_environment()
        self._proxy_of: dict[str, str | None] = {}
        self._team_server, self._token = os.environ.get("PLAYHEAD_URL", "").strip(), token_in(os.environ)

    def cue(self, exchange: Exchange) -> None:
        return None

    async def answer(self, call: UpstreamRequest) -> UpstreamResponse:
        request, proxy = call.request, self._proxy(call.url)
        if proxy and proxy.lower().startswith("socks"):
            raise UnreachableError("the environment names a SOCKS proxy, and HTTPS_PROXY must be an http:// one")
        try:
            theirs = [pair for pair in request.headers if not pair[0].startswith(own_headers.PREFIX)]
            response = await (self._session or self._open()).request(
                request.method,
                URL(upstream_url(call.url, request.path), encoded=True),
                headers=[*theirs, *_credentials_in_url(call), *self._for_another_playhead(call)],
                data=request.body or None,
                allow_redirects=False,
                proxy=proxy,
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise UnreachableError(_reason(error)) from None
        return UpstreamResponse(response, call.usage_added)

    def _for_another_playhead(self, call: UpstreamRequest) -> list[tuple[str, str]]:
        """The headers for a call whose upstream is this home's `serve`, or the team's."""
        headers = self._neighbour.headers_for(call.url) if self._neighbour else []
        is_team_server = bool(self._team_server) and urlsplit(call.url)[:2] == urlsplit(self._team_server)[:2]
        if header(call.request.headers, own_headers.GUEST):
            return [*headers, (own_headers.GUEST, "1")] if headers or is_team_server else []
        if self._token and is_team_server:
            headers.append((own_headers.TOKEN, self._token))
        return headers

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_trusted_authorities()),
            # How long a reply may take is the client's decision: when it leaves, the call ends.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=_LONGEST_HEADER,
            max_field_size=_LONGEST_HEADER,
        )
        # aiohttp would send a GET, PUT or DELETE again when its connection drops. It has no public switch for that.
        self._session._retry_connection = False
        return self._session

    def _proxy(self, url: str) -> str | None:
        """Worked out once per upstream: aiohttp's own `trust_env` would do it in a thread on every call."""
        if url not in self._proxy_of:
            parts = urlsplit(url)
            host = parts.netloc.rpartition("@")[2]
            direct = is_loopback(host) or urllib.request.proxy_bypass_environment(host, self._proxies)  # type: ignore[attr-defined]
            proxy = None if direct else self._proxies.get(parts.scheme) or self._proxies.get("all")
            self._proxy_of[url] = proxy if not proxy or "://" in proxy else f"http://{proxy}"
        return self._proxy_of[url]


def _trusted_authorities() -> ssl.SSLContext:
    """Python finds none of its own in a slim container or from python.org's macOS installer, where SDKs still work."""
    context = ssl.create_default_context()
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context


def _credentials_in_url(call: UpstreamRequest) -> list[tuple[str, str]]:
    if "@" not in call.url or header(call.request.headers, "authorization"):
        return []
    parts = urlsplit(call.url)
    if parts.username is None:
        return []
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return [("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")]


def _reason(error: Exception) -> str:
    """Not the error's own text, which may quote a URL with a key in it, or a proxy's password."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted; SSL_CERT_FILE names the authorities to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; it may speak plain http"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the name {error.host} could not be resolved"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "the proxy in HTTPS_PROXY or HTTP_PROXY did not let the call through"
    if isinstance(error, TimeoutError):
        return f"no connection within {_CONNECT_SECONDS} s"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection without a reply"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "its reply was not HTTP" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
