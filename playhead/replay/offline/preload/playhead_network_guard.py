"""Blocks a Python process's connections to anything but loopback, and notes each attempt in a file.

This module runs in the agent's Python, which may be as old as 3.8 and may not have Playhead installed.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import functools
import importlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_SEND_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKUP_EVENTS = ("socket.getaddrinfo", "socket.gethostbyname")
_INHERITED_VARIABLES = ("PLAYHEAD_OFFLINE", "JAVA_TOOL_OPTIONS", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_THIS_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 - importing pathlib would slow every start

_thread_state = threading.local()


class NetworkPolicy:
    """Says which hosts an offline replay may reach. It travels to other processes as JSON.

    `allowed` has glob patterns for hosts, each with a port, or None for any port. `closed_ports` are the ports of real
    services on loopback. `log` is the file in which every guard notes what it blocks.
    """

    def __init__(self, allowed: list[tuple[str, int | None]], closed_ports: list[int], log: str) -> None:
        self.allowed = allowed
        self.closed_ports = closed_ports
        self.log = log

    @classmethod
    def from_json(cls, text: str) -> NetworkPolicy | None:
        """Parse the value of `PLAYHEAD_OFFLINE`. An empty value means no policy."""
        return cls(**json.loads(text)) if text else None

    def as_json(self) -> str:
        return json.dumps(vars(self))

    def allows(self, host: str, port: int | None) -> bool:
        """Return whether a connection may be made. With no port, return whether any port of the host is allowed."""
        host = _normalize_host(host)
        for pattern, allowed_port in self.allowed:
            port_fits = port is None or allowed_port in (None, port)
            if port_fits and _host_fits(host, pattern):
                return True
        return is_loopback(host) and port not in self.closed_ports

    def block(self, host: str, port: int | None) -> OSError:
        """Note a blocked attempt in the log, and return the error to raise for it."""
        address = _normalize_host(host)
        if ":" in address:
            address = f"[{address}]"
        if port:
            address += f":{port}"
        with contextlib.suppress(OSError), open(self.log, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(f"{address}\n")
        return ConnectionRefusedError(errno.ECONNREFUSED, f"playhead: this offline replay blocks {address}")


def is_loopback(host: str) -> bool:
    """Return whether a name or an address means this machine's loopback interface."""
    if host in ("", "localhost") or host.endswith(".localhost"):
        return True
    address = _parse_ip(host)
    return address is not None and (address.is_loopback or address.is_unspecified)


def _host_fits(host: str, pattern: str) -> bool:
    if is_loopback(host) and is_loopback(pattern):
        return True
    return fnmatch.fnmatchcase(host, pattern)


def _parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _normalize_host(host: object) -> str:
    if isinstance(host, (bytes, bytearray)):
        host = host.decode("ascii", "replace")
    return str(host or "").lower().strip("[]").rstrip(".")


def with_preloads(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with the settings that make Python and Node.js load their guards."""
    node_guard = json.dumps(_THIS_FOLDER + os.sep + "playhead_network_guard.cjs", ensure_ascii=False)
    result = {**environment, "PLAYHEAD_PRELOAD": _THIS_FOLDER}
    _prepend(result, "PYTHONPATH", _THIS_FOLDER, os.pathsep)
    _prepend(result, "NODE_OPTIONS", f"--require {node_guard}", " ")
    return result


def _prepend(environment: dict[str, str], name: str, entry: str, separator: str) -> None:
    """Put an entry at the start of a variable's list, unless the list has it already."""
    value = os.fsdecode(environment.get(name, ""))
    if not value:
        environment[name] = entry
    elif entry not in value:
        environment[name] = entry + separator + value


def enforce(policy: NetworkPolicy | None) -> None:
    """Put a policy in force for this process, or lift it with None."""
    _process_guard().policy = policy


@functools.lru_cache(None)
def check_open_connections() -> None:
    """Also check connections that were opened before the policy came into force, as under pytest."""
    _process_guard().patch_sends()


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Lift the policy for the calling thread, which checks its connections itself."""
    _thread_state.is_unguarded = True
    try:
        yield
    finally:
        _thread_state.is_unguarded = False


@functools.lru_cache(None)
def _process_guard() -> _Guard:
    """Return the process's only guard. An audit hook cannot be removed, so a second one must never be made."""
    return _Guard()


class _Guard:
    """Applies a policy to this process, through an audit hook and through patches for what that would miss."""

    def __init__(self) -> None:
        self.policy: NetworkPolicy | None = None
        self._names_by_address: dict[str, set[str]] = {}  # the allowed names that have resolved to each address
        self._has_seen_uvloop = False
        sys.addaudithook(self._audit)
        self._patch_lookups()
        self._patch_connects()
        self._patch_subprocess()
        if "uvloop" in sys.modules:
            self._patch_uvloop()

    def _active_policy(self) -> NetworkPolicy | None:
        if getattr(_thread_state, "is_unguarded", False):
            return None
        return self.policy

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SEND_EVENTS:
            self._check_socket_address(arguments[0], arguments[1])
        elif event in _LOOKUP_EVENTS:
            self._check_lookup(*arguments[:2])
        elif event == "import" and arguments[0] == "uvloop" and not self._has_seen_uvloop:
            self._patch_uvloop()

    def _check_socket_address(self, sock: Any, address: Any) -> None:
        if isinstance(address, tuple) and sock.family in (socket.AF_INET, socket.AF_INET6):
            self._check_connection(address[0], address[1])

    def _check_connection(self, host: object, port: int | None) -> None:
        policy = self._active_policy()
        if not policy:
            return
        name = _normalize_host(host)
        known_names = [name, *self._names_by_address.get(name, ())]
        if not any(policy.allows(known_name, port) for known_name in known_names):
            raise policy.block(name, port)

    def _check_lookup(self, host: object, port: object = None) -> None:
        """Check a host name at lookup, while the name is still known. An IP address is checked at connection time."""
        policy = self._active_policy()
        name = _normalize_host(host)
        if not policy or _parse_ip(name) or name == socket.gethostname().lower():
            return
        if not policy.allows(name, None):
            raise policy.block(name, port if isinstance(port, int) else None)

    def _check_peer(self, sock: socket.socket) -> None:
        policy = self._active_policy()
        if not policy:
            return
        try:
            peer = sock.getpeername()
        except OSError:
            return
        if isinstance(peer, tuple) and not is_loopback(str(peer[0])) and peer[0] not in self._names_by_address:
            # One of the allowed names may have led to this peer. Looking them up records their addresses.
            for host, _ in policy.allowed:
                with contextlib.suppress(OSError, UnicodeError):
                    socket.getaddrinfo(host, None)
        self._check_socket_address(sock, peer)

    def _remember_addresses(self, host: object, addresses: list[str]) -> None:
        """Note what a name resolved to, since a connection shows only the address."""
        name = _normalize_host(host)
        if not self.policy or not self.policy.allowed or is_loopback(name):
            return
        for address in addresses:
            # This makes a new set, since another thread may be reading the old one.
            self._names_by_address[address] = {*self._names_by_address.get(address, ()), name}

    def _patch_lookups(self) -> None:
        real_getaddrinfo = socket.getaddrinfo
        real_gethostbyname = socket.gethostbyname

        @functools.wraps(real_getaddrinfo)
        def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
            results = real_getaddrinfo(host, *args, **kwargs)
            self._remember_addresses(host, _addresses_in(results))
            return results

        @functools.wraps(real_gethostbyname)
        def gethostbyname(host: str) -> str:
            address = real_gethostbyname(host)
            self._remember_addresses(host, [address])
            return address

        socket.getaddrinfo = getaddrinfo
        socket.gethostbyname = gethostbyname

    def _patch_connects(self) -> None:
        """Check the address before `connect` runs, since `connect` resolves a host name before its audit event."""
        _check_before(socket.socket, "connect", self._check_socket_address)
        _check_before(socket.socket, "connect_ex", self._check_socket_address)

    def patch_sends(self) -> None:
        """Check the peer at every send, since a connection may be older than the policy."""

        def check(sock: socket.socket, *args: Any, **kwargs: Any) -> None:
            self._check_peer(sock)

        _check_before(socket.socket, "send", check)
        _check_before(socket.socket, "sendall", check)
        _check_before(importlib.import_module("ssl").SSLSocket, "send", check)

    def _patch_subprocess(self) -> None:
        """Pass the guards on to a child that gets an environment of its own, as an MCP server does."""
        real_init = subprocess.Popen.__init__

        @functools.wraps(real_init)
        def init(process: Any, *args: Any, **kwargs: Any) -> None:
            if self._active_policy() and kwargs.get("env") is not None:
                inherited = {name: value for name, value in os.environ.items() if name.upper() in _INHERITED_VARIABLES}
                kwargs["env"] = with_preloads({**inherited, **kwargs["env"]})
            real_init(process, *args, **kwargs)

        subprocess.Popen.__init__ = init  # type: ignore[method-assign, assignment]

    def _patch_uvloop(self) -> None:
        """Check uvloop's connections. It makes them through libuv, which raises no audit event."""
        self._has_seen_uvloop = True
        try:
            loop_class = importlib.import_module("uvloop").Loop
        except ImportError:
            return
        real_create_connection = loop_class.create_connection
        real_getaddrinfo = loop_class.getaddrinfo

        async def create_connection(loop: Any, factory: Any, host: Any = None, port: Any = None, **kwargs: Any) -> Any:
            if host is not None:
                self._check_connection(host, int(port) if str(port).isdecimal() else None)
            return await real_create_connection(loop, factory, host, port, **kwargs)

        async def getaddrinfo(loop: Any, host: Any, port: Any, **kwargs: Any) -> Any:
            self._check_lookup(host, port)
            results = await real_getaddrinfo(loop, host, port, **kwargs)
            self._remember_addresses(host, _addresses_in(results))
            return results

        loop_class.create_connection = create_connection
        loop_class.getaddrinfo = getaddrinfo


def _check_before(cls: type, method_name: str, check: Callable[..., None]) -> None:
    """Make a method first call `check` with the same arguments."""
    method = getattr(cls, method_name)

    @functools.wraps(method)
    def checked_method(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(cls, method_name, checked_method)


def _addresses_in(getaddrinfo_results: Any) -> list[str]:
    return [str(socket_address[0]) for *_, socket_address in getaddrinfo_results]
