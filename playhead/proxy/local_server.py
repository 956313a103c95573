"""Keeps a call from being recorded twice when a private proxy's upstream is the same home's `serve`.

That is so in any shell where the base URLs that `serve` prints were exported.
"""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Self
from urllib.parse import urlsplit

import msgspec

from playhead.config.home import Home
from playhead.formats.files import posted
from playhead.proxy.access import is_loopback

RECORDED_HEADER = "x-playhead-recorded"


class LocalServer(msgspec.Struct, frozen=True):
    """A running `serve`. It relays, and does not record, a call that has its secret in RECORDED_HEADER."""

    port: int
    secret: str

    @classmethod
    def find(cls, home: Home) -> Self | None:
        try:
            return msgspec.json.decode(home.proxy_file.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return None

    def headers_for(self, url: str) -> list[tuple[str, str]]:
        parts = urlsplit(url)
        return [(RECORDED_HEADER, self.secret)] if parts.port == self.port and is_loopback(parts.netloc) else []


@contextlib.contextmanager
def announced(home: Home, port: int) -> Iterator[LocalServer]:
    neighbour = LocalServer(port, secrets.token_urlsafe(16))
    with posted(home.proxy_file, msgspec.json.encode(neighbour)):
        yield neighbour
