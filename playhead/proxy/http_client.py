"""How Playhead reaches other hosts: through which HTTP proxy, and trusting which certificates.

The relay uses aiohttp, and everything off the request path uses httpx. Both take these rules from here, so that
`playhead doctor` and the webhook connect just as a relayed call does.
"""

import logging
import os
import socket
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import certifi

from playhead.proxy.access import is_loopback

if TYPE_CHECKING:
    import httpx2

# Why a connection failed. An error's own text is never shown, since it may quote a key in a URL or a proxy's password.
UNTRUSTED_CERTIFICATE = "its TLS certificate is not trusted; SSL_CERT_FILE names the authorities to trust"
TLS_FAILED = "the TLS handshake failed; it may speak plain http"
PROXY_REFUSED = "the proxy in HTTPS_PROXY or HTTP_PROXY did not let the call through"
SOCKS_PROXY = "the environment names a SOCKS proxy, and HTTPS_PROXY must be an http:// one"


def find_http_proxy(proxies: Mapping[str, str], url: str) -> str | None:
    """Choose the HTTP proxy for a URL among those that the environment names. Loopback is always reached directly."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    if is_loopback(host) or urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def is_socks_proxy(proxy: str | None) -> bool:
    return proxy is not None and proxy.lower().startswith("socks")


def create_ssl_context() -> ssl.SSLContext:
    """Trust the system's and certifi's certificate authorities, unless `SSL_CERT_FILE` or `SSL_CERT_DIR` is set.

    Without certifi, Python finds no certificates in a slim container, or when it comes from python.org's macOS
    installer.
    """
    context = ssl.create_default_context()
    if not os.environ.get("SSL_CERT_FILE") and not os.environ.get("SSL_CERT_DIR"):
        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context


def open_http_client(url: str) -> "httpx2.AsyncClient":
    """Return an httpx client for requests to `url`. It follows no redirects, and leaves timeouts to its caller."""
    import httpx2  # The relay imports this module too, and should start without httpx.

    logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each URL, and a webhook's URL is a secret.
    proxy = find_http_proxy(urllib.request.getproxies_environment(), url)
    if is_socks_proxy(proxy):
        raise httpx2.UnsupportedProtocol(SOCKS_PROXY)
    return httpx2.AsyncClient(proxy=proxy, verify=create_ssl_context(), trust_env=False, timeout=None)


def describe_http_error(error: Exception) -> str:
    """Say why an httpx request failed, without quoting any part of its URL."""
    import httpx2

    for cause in _causes(error):
        match cause:
            case httpx2.UnsupportedProtocol():
                return SOCKS_PROXY
            case httpx2.ProxyError():
                return PROXY_REFUSED
            case httpx2.RemoteProtocolError():
                return "it gave no HTTP response"
            case ssl.SSLCertVerificationError():
                return UNTRUSTED_CERTIFICATE
            case ssl.SSLError():
                return TLS_FAILED
            case socket.gaierror():
                return "its name could not be resolved"
            case OSError(errno=int(number)):
                return os.strerror(number).lower()
    return type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and the errors that led to it, outermost first."""
    while error:
        yield error
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            error = error.__cause__ or error.__context__
