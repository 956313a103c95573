"""Keeps web pages out. A browser will send a page's requests to loopback, and a hostile DNS name can point there."""

import functools
import ipaddress
from urllib.parse import urlsplit


@functools.lru_cache(256)
def is_loopback(host: str) -> bool:
    """`host` may have a port, as in a Host header."""
    try:
        name = host if host == "::1" else urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def refusal(host: str | None, origin: str | None) -> str | None:
    """Why a request with these headers gets a 403, if it does."""
    if host is not None and ("@" in host or not is_loopback(host)):
        return "the Host header is not loopback. Use 127.0.0.1 or localhost."
    if origin is not None:
        scheme, _, place = origin.partition("://")
        if scheme not in ("http", "https") or "@" in place or not is_loopback(place):
            return "this request comes from another site's page. Playhead answers only programs and pages on loopback."
    return None
