"""Checks the URLs that users give, and makes them safe to show."""

import re
from urllib.parse import urlsplit


def without_userinfo(url: str) -> str:
    """Remove the `user:password@` part of a URL."""
    if "@" not in url:
        return url
    return re.sub(r"^(\w+://)[^/]*@", r"\1", url)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises if the port is not a valid number.
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and not re.search(r"\s", url)
