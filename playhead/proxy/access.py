"""Checks the token that a client gives, and slows down one that guesses.

Finds out who is at the other end of a loopback connection. TCP does not say, but the system knows.

Who may call. A browser will send a page's requests to loopback, and a hostile DNS name can point there.
"""

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from cachetools import TTLCache
from msgspec import Struct

from playhead.client.shim.hosts import Host, running_replays
from playhead.proxy.asgi import Scope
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


if TYPE_CHECKING:
    import psutil

Address = tuple[str, int]

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port id
_QUESTION = struct.Struct("=BBxxI2s2s16s16sIII")  # family, protocol, states, two ports, two addresses, device, cookie
_ANSWER = struct.Struct("=xB62xII")  # state, user, inode
_ANY = 0xFFFFFFFF
_LISTENING = 10


class Peer:
    """The client of one connection."""

    def __init__(self, client: Address, server: Address) -> None:
        self._client = client
        self._server = server
        self._is_owner: bool | None = None
        self._has_sought_replay = False
        self._replay_url: str | None = None

    async def is_owner(self) -> bool:
        """Whether it runs as this process's user, or as root. False if that cannot be told."""
        if self._is_owner is None:
            self._is_owner = self._ask_linux()
        if self._is_owner is None:
            self._is_owner = await asyncio.to_thread(self._is_among_own_processes)
        return self._is_owner

    def look_up_owner(self) -> bool:
        """As `is_owner`, for a thread that may wait."""
        answer = self._ask_linux()
        return self._is_among_own_processes() if answer is None else answer

    async def replay_url(self) -> str | None:
        """The address of the replay whose command the client is, or is a part of."""
        if not self._has_sought_replay:
            replays = running_replays() if is_loopback(self._client[0]) else {}
            self._replay_url = await asyncio.to_thread(self._find_replay, replays) if replays else None
            self._has_sought_replay = True
        return self._replay_url

    def _find_replay(self, replays: Mapping[int, Host]) -> str | None:
        import psutil

        for pid, host in replays.items():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                # Under pytest, the replay's own process is the agent. A fork's makes the fork's live calls.
                itself = [process] if host.is_offline else []
                if self._is_among([*itself, *process.children(recursive=True)]):
                    return host.url
        return None

    def _is_among(self, processes: Iterable["psutil.Process"]) -> bool:
        """It takes a millisecond or more for each process."""
        import psutil

        for process in processes:
            with contextlib.suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    if self._is_ours(connection.laddr, connection.raddr):
                        return True
        return False

    def _is_ours(self, local: Address | tuple[()], remote: Address | tuple[()]) -> bool:
        if not (local and remote):
            return False
        return (local[0].removeprefix("::ffff:"), local[1]) == self._client and remote[1] == self._server[1]

    def _ask_linux(self) -> bool | None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return _user_of_socket(self._client, self._server) in (os.geteuid(), 0)
        return None

    def _is_among_own_processes(self) -> bool:
        import psutil

        user = psutil.Process().username()
        own = [process for process in psutil.process_iter(["username"]) if process.info["username"] == user]
        return self._is_among(reversed(own))  # the newest first, since a client is mostly young


def _user_of_socket(local: Address, remote: Address) -> int | None:
    """Asks Linux who owns a TCP socket. None if it has been closed. Raises OSError if Linux gives no answer."""
    assert sys.platform == "linux"
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = (port.to_bytes(2, "big") for _, port in (local, remote))
    addresses = (socket.inet_pton(family, host) for host, _ in (local, remote))
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *addresses, 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + question)
        reply = link.recv(8192, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the socket was not found")
    state, user, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed is reported as root's, with no inode.
    return int(user) if inode and state != _LISTENING else None


TOO_MANY_GUESSES = "too many wrong tokens have come from this address. Wait a few seconds, and try again."

_FREE_FAILURES = 10
_SECONDS_PER_GUESS = 0.5
_LONGEST_WAIT_SECONDS = 5.0
_FORGET_SECONDS = 900
_MOST_ADDRESSES = 10_000
_UNGUESSABLE_LENGTH = 32


class TooManyGuessesError(Exception):
    pass


@dataclass
class _Failures:
    count: int = 0
    last_guess: int = 0  # its hash
    busy_until: float = 0.0


class TokenChecker:
    """After a few failures, an address gets two guesses a second, however many it sends at once."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._failures: TTLCache[str, _Failures] = TTLCache(_MOST_ADDRESSES, _FORGET_SECONDS)

    async def accepts(self, given: bytes, scope: Scope) -> bool:
        """Raises TooManyGuessesError."""
        is_right = self._access.takes(given)
        if not (self._access.token and given):
            return is_right
        if is_right and len(self._access.token) >= _UNGUESSABLE_LENGTH:
            return True
        address = scope["client"][0] if scope.get("client") else ""
        failures, now = self._failures.get(address) or _Failures(), time.monotonic()
        # A right token waits too, or a quick answer would give it away.
        wait = max(0.0, failures.busy_until - now)
        if wait > _LONGEST_WAIT_SECONDS:
            raise TooManyGuessesError
        if not is_right:
            wait += self._count(failures, hash(given), now + wait)
            self._failures[address] = failures
        if wait:
            await asyncio.sleep(wait)
        return is_right

    def _count(self, failures: _Failures, guess: int, turn: float) -> float:
        """Returns how much longer this failure waits. A client that repeats one stale token holds up nobody else."""
        failures.count += 1
        is_new, failures.last_guess = guess != failures.last_guess, guess
        if failures.count <= _FREE_FAILURES:
            return 0.0
        if is_new:
            failures.busy_until = turn + _SECONDS_PER_GUESS
        return _SECONDS_PER_GUESS
