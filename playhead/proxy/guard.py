"""Who may call. A browser will send a page's requests to loopback, and a hostile DNS name can point there."""

import functools
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from playhead.schemas.errors import PlayheadError

MAKE_A_TOKEN = "export PLAYHEAD_TOKEN=$(openssl rand -hex 24)"
FOREIGN = "this request comes from another site's page. Playhead answers only programs and its own pages."
SHARE_IT = f"To share it, start it with a token: {MAKE_A_TOKEN}"


@functools.lru_cache(256)
def name_in(host: str) -> str:
    """Without the port of a Host header. Empty if it is no host."""
    try:
        is_bare = host.count(":") > 1 and not host.startswith("[")
        return "" if "@" in host else host.lower() if is_bare else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


@functools.lru_cache(256)
def is_loopback(host: str) -> bool:
    """`host` may have a port, and the userinfo of a URL."""
    address = _address(name := name_in(host.rpartition("@")[2]))
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def place_of(origin: str) -> str:
    """An Origin's host and port. Empty for `null` and the like."""
    scheme, _, place = origin.partition("://")
    return place.lower() if scheme in ("http", "https") and name_in(place) else ""


def token_in(environment: Mapping[str, str]) -> str | None:
    token = environment.get("PLAYHEAD_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise PlayheadError(f"PLAYHEAD_TOKEN has a character that no header can carry. Make another: {MAKE_A_TOKEN}")
    return token or None


class Access(Struct, frozen=True):
    """By default, this machine's user who started it, and nobody else."""

    token: str | None = None
    is_open: bool = False  # to anyone who can reach the port
    hosts: tuple[str, ...] = ()  # more names that it goes by

    @classmethod
    def of(cls, environment: Mapping[str, str], host: str, no_auth: bool, hosts: Sequence[str]) -> Self:
        """For a server that is to listen on `host`."""
        token = token_in(environment)
        if token and no_auth:
            raise PlayheadError("--no-auth was given, and PLAYHEAD_TOKEN is set. Drop one of them.")
        if not (token or no_auth or is_loopback(host)):
            raise PlayheadError(
                f"--host {host} is not loopback, and Playhead holds every prompt. Give it a token: {MAKE_A_TOKEN}\n"
                "If something in front of it keeps others out, add --no-auth."
            )
        for name in hosts:
            if not name_in(name) or re.search(r"[/*\s,]", name):
                raise PlayheadError(f"--allow-host takes one name, such as playhead.example.com, and got '{name}'.")
        return cls(token, no_auth, tuple(map(name_in, hosts)))

    @property
    def is_for_owner(self) -> bool:
        """Whether callers are told apart by their OS user."""
        return not (self.token or self.is_open)

    def takes(self, token: bytes) -> bool:
        return not self.token or hmac.compare_digest(token.strip(), self.token.encode())

    def host_problem(self, host: str | None) -> str | None:
        """No other site can come to own an address, or a name without a dot."""
        if self.token or host is None:
            return None
        if (name := name_in(host)) and (is_loopback(host) or name in self.hosts):
            return None
        if name and self.is_open and ("." not in name or _address(name)):
            return None
        return "the Host header is not loopback. Use 127.0.0.1 or localhost, or name it with --allow-host."
