"""Decides who may use the proxy and the dashboard.

Listening on loopback is not enough to keep others out. A browser will send any page's requests to loopback, and a
hostile DNS name can point there. So without a token, the `Host` header must name this machine.
"""

import asyncio
import functools
import hmac
import ipaddress
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from cachetools import TTLCache
from msgspec import Struct

from playhead.proxy.asgi import Scope
from playhead.schemas.errors import PlayheadError
from playhead.schemas.keys import KEY_PREFIX

MAKE_A_TOKEN = "export PLAYHEAD_TOKEN=$(openssl rand -hex 24)"
HOW_TO_SHARE = f"To share it, start it with a token: {MAKE_A_TOKEN}"
CROSS_SITE_MESSAGE = "this request comes from another site's page. Playhead answers only programs and its own pages."
TOO_MANY_GUESSES = "too many wrong tokens have come from this address. Wait a few seconds, and try again."

_FREE_FAILURES = 10
_SECONDS_PER_GUESS = 0.5
_MAX_WAIT_SECONDS = 5.0
_FORGET_AFTER_SECONDS = 900
_MAX_ADDRESSES = 10_000
_UNGUESSABLE_LENGTH = 32


class Access(Struct, frozen=True):
    """Who may call a server. By default that is the OS user who started it, and nobody else."""

    token: str | None = None
    is_open: bool = False
    """Whether anyone who can reach the port may call."""
    hosts: tuple[str, ...] = ()
    """Additional host names that the server accepts."""

    @classmethod
    def for_server(cls, environment: Mapping[str, str], host: str, no_auth: bool, hosts: Sequence[str]) -> Self:
        """Build the rules for a server that is to listen on `host`. Raises `PlayheadError` if they are unsafe."""
        token = read_token(environment)
        if token and token.startswith(KEY_PREFIX):  # As a token, it would have every role and could not be revoked.
            raise PlayheadError(
                "PLAYHEAD_TOKEN holds a key, which is for calling a server and not for starting one. "
                f"Unset it, or give this server a token of its own: {MAKE_A_TOKEN}"
            )
        if token and no_auth:
            raise PlayheadError("--no-auth was given, and PLAYHEAD_TOKEN is set. Drop one of them.")
        if not (token or no_auth or is_loopback(host)):
            raise PlayheadError(
                f"--host {host} is not loopback, and Playhead holds every prompt. Give it a token: {MAKE_A_TOKEN}\n"
                "If something in front of it keeps others out, add --no-auth."
            )
        for name in hosts:
            if not host_name(name) or re.search(r"[/*\s,]", name):
                raise PlayheadError(f"--allow-host takes one name, such as playhead.example.com, and got '{name}'.")
        return cls(token, no_auth, tuple(map(host_name, hosts)))

    @property
    def is_for_owner(self) -> bool:
        """Whether callers are told apart by their OS user."""
        return not self.token and not self.is_open

    def accepts_token(self, token: bytes) -> bool:
        return not self.token or hmac.compare_digest(token.strip(), self.token.encode())

    def host_problem(self, host: str | None) -> str | None:
        """Return why a request with this `Host` header is refused, or None if it is not."""
        if self.token or host is None or self._is_own_host(host):
            return None
        return "the Host header is not loopback. Use 127.0.0.1 or localhost, or name it with --allow-host."

    def _is_own_host(self, host: str) -> bool:
        name = host_name(host)
        if not name:
            return False
        if is_loopback(host) or name in self.hosts:
            return True
        # A hostile site cannot use DNS to take over an IP address, or a name without a dot.
        return self.is_open and ("." not in name or _parse_address(name) is not None)


def read_token(environment: Mapping[str, str]) -> str | None:
    token = environment.get("PLAYHEAD_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise PlayheadError(f"PLAYHEAD_TOKEN has a character that no header can carry. Make another: {MAKE_A_TOKEN}")
    return token or None


@functools.lru_cache(256)
def host_name(host: str) -> str:
    """Return the name or address in a `Host` header, without its port. It is empty if the header is not valid."""
    if "@" in host:
        return ""
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    if is_bare_ipv6:
        return host.lower()
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


@functools.lru_cache(256)
def is_loopback(host: str) -> bool:
    """Whether a host is this machine. It may come with a port, and with the user and password of a URL."""
    name = host_name(host.rpartition("@")[2])
    address = _parse_address(name)
    if address:
        return address.is_loopback
    return name == "localhost" or name.endswith(".localhost")


def origin_host(origin: str) -> str:
    """Return the host and port in an `Origin` header. It is empty for `null` and other origins with no host."""
    scheme, _, host = origin.partition("://")
    if scheme in ("http", "https") and host_name(host):
        return host.lower()
    return ""


def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class TooManyGuessesError(Exception):
    """An address has so many wrong guesses queued that its next token is refused unchecked."""


@dataclass
class _FailedGuesses:
    """The wrong tokens that one address has sent."""

    count: int = 0
    last_guess_hash: int = 0
    busy_until: float = 0.0

    def add(self, guess: bytes, checked_at: float) -> float:
        """Count a wrong token, and return how many more seconds its sender must wait."""
        self.count += 1
        is_new_guess = hash(guess) != self.last_guess_hash
        self.last_guess_hash = hash(guess)
        if self.count <= _FREE_FAILURES:
            return 0.0
        if is_new_guess:  # Repeating one stale token must not delay other clients at the same address.
            self.busy_until = checked_at + _SECONDS_PER_GUESS
        return _SECONDS_PER_GUESS


class TokenChecker:
    """Checks tokens, and slows down guessing.

    After ten wrong tokens, an address gets two guesses a second, however many it sends at once.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._failures: TTLCache[str, _FailedGuesses] = TTLCache(_MAX_ADDRESSES, _FORGET_AFTER_SECONDS)

    async def accepts(self, token: bytes, scope: Scope) -> bool:
        """Return whether the token is right. Raises `TooManyGuessesError`."""
        is_right = self._access.accepts_token(token)
        if not self._access.token or not token:
            return is_right
        if is_right and len(self._access.token) >= _UNGUESSABLE_LENGTH:
            return True

        address, _ = scope.get("client") or ("", 0)
        failures = self._failures.get(address, _FailedGuesses())
        now = time.monotonic()
        # A right token waits too, or else a quick answer would give it away.
        wait = max(0.0, failures.busy_until - now)
        if wait > _MAX_WAIT_SECONDS:
            raise TooManyGuessesError
        if not is_right:
            wait += failures.add(token, now + wait)
            self._failures[address] = failures
        if wait:
            await asyncio.sleep(wait)
        return is_right
